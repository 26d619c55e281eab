"""Checks that the queue's migrations have been applied."""

from django.db.migrations.executor import MigrationExecutor

from django_bgtasks.db.alias import queue_connection


def missing_migrations() -> str | None:
    """Return what to tell the operator, if the queue's database is behind."""
    db = queue_connection()
    executor = MigrationExecutor(db)
    if not executor.migration_plan(executor.loader.graph.leaf_nodes("django_bgtasks")):
        return None
    alias = "" if db.alias == "default" else f" --database {db.alias}"
    return f"The queue's tables are missing or out of date. Run `manage.py migrate{alias}`."
