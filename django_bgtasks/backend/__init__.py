"""Provides `Backend`, which runs the tasks of Django's own `@task` on this queue."""

from django_bgtasks.backend.contract import Backend

__all__ = ["Backend"]
