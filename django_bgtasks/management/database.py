"""Checks that the queue's migrations have been applied."""

from django.db.migrations.executor import MigrationExecutor

from django_bgtasks.store import tables


def missing_migrations() -> str | None:
    """Return what to tell the operator, if the queue's database is behind."""
    db = tables.connection()
    executor = MigrationExecutor(db)
    if not executor.migration_plan(executor.loader.graph.leaf_nodes("django_bgtasks")):
        return None
    alias = "" if db.alias == "default" else f" --database {db.alias}"
    return f"The queue's tables are missing or out of date. Run `manage.py migrate{alias}`."
