"""Deleting rows without waiting for the locks on other rows."""

from collections.abc import Collection
from typing import Any

from django.db.models import QuerySet

from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import among, id_list

# Given `IN (...)` for much of a table, MySQL scans it, FORCE INDEX or not, and a DELETE waits for
# each row that it passes. A join in this order looks each one up.
_ON_MYSQL = """
    DELETE {table} FROM JSON_TABLE(%s, '$[*]' COLUMNS (id BIGINT PATH '$')) AS given
    STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {table}.{key} = given.id"""


def by_id(table: str, ids: Collection[int], key: str = "id") -> int:
    """Delete by primary key, with no signal or cascade. Return how many rows went."""
    if not ids:
        return 0
    db = queue_connection()
    with db.cursor() as cursor:
        if db.vendor == "mysql":
            cursor.execute(_ON_MYSQL.format(table=table, key=key), [f"[{id_list(ids)}]"])
        else:
            cursor.execute(f"DELETE FROM {table} WHERE {key} IN ({id_list(ids)})")
        return int(cursor.rowcount)


def where_in(rows: "QuerySet[Any]", column: str, ids: Collection[int]) -> int:
    """Like `by_id`, for the rows of a whole table whose `column` is among `ids`."""
    db, meta = queue_connection(), rows.model._meta
    if column == meta.pk.column:
        return by_id(meta.db_table, ids, column)
    matching = rows.filter(**{f"{column}__in": among(ids)})
    if db.vendor != "mysql":
        return matching._raw_delete(db.alias)
    return by_id(meta.db_table, list(matching.values_list("pk", flat=True)), meta.pk.column)
