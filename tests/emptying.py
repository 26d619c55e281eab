"""Empty a database between tests, in a fraction of the time that Django's `flush` takes."""

from django.core.management.color import no_style
from django.db import transaction

# No test changes these, and filling them again is most of what `flush` costs.
FILLED_BY_MIGRATE = {"auth_permission", "django_content_type"}


def empty(connection):
    tables = connection.introspection.django_table_names(only_existing=True, include_views=False)
    tables = sorted(set(tables) - FILLED_BY_MIGRATE)
    with transaction.atomic(connection.alias), connection.cursor() as cursor:
        if is_postgres := connection.vendor == "postgresql":
            tables = in_use(cursor, tables)
        for statement in connection.ops.sql_flush(no_style(), tables, allow_cascade=is_postgres):
            cursor.execute(statement)


def in_use(cursor, tables):
    """PostgreSQL makes new files for each table that it truncates, even one that has no page."""
    # The lock waits for the last transactions of workers that were killed.
    cursor.execute(f"LOCK TABLE {', '.join(tables)}")
    sql = "SELECT name FROM unnest(%s::text[]) AS name WHERE pg_relation_size(name::regclass) > 0"
    cursor.execute(sql, [tables])
    return [name for (name,) in cursor.fetchall()]
