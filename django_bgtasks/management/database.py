"""Explains to the user why the queue's database cannot be used."""

from contextlib import suppress

from django.db import Error as DatabaseError
from django.db.migrations.executor import MigrationExecutor

from django_bgtasks.db.alias import queue_connection


def missing_migrations() -> str | None:
    """Return a message that asks for `migrate`, or None if the tables are up to date."""
    db = queue_connection()
    executor = MigrationExecutor(db)
    if not executor.migration_plan(executor.loader.graph.leaf_nodes("django_bgtasks")):
        return None
    alias = "" if db.alias == "default" else f" --database {db.alias}"
    return f"The queue's tables are missing or out of date. Run `manage.py migrate{alias}`."


def describe_error(error: DatabaseError) -> str:
    """Return one line that says why the database failed, or that it needs migrating."""
    db = queue_connection()
    # Without a connection, checking the migrations would only wait for the same failure again.
    if db.connection is not None:
        with suppress(DatabaseError):
            if message := missing_migrations():
                return message
    return f"The database {db.alias!r} failed: {' '.join(str(error).split())}"
