"""Stores what Celery's tasks need besides an ordinary row. Nothing here imports Celery."""
