"""Deleting rows without waiting for the locks on other rows."""

from collections.abc import Collection
from typing import Any

from django.db.models import QuerySet

from django_bgtasks.store import tables
from django_bgtasks.store.sql import among, id_list

# Given `IN (...)` for much of a table, MySQL scans it, FORCE INDEX or not, and a DELETE waits for
# each row that it passes. A join in this order looks each one up.
_ON_MYSQL = """
    DELETE {table} FROM JSON_TABLE(%s, '$[*]' COLUMNS (id BIGINT PATH '$')) AS given
    STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {table}.{key} = given.id"""


def where_in(rows: "QuerySet[Any]", column: str, ids: Collection[int]) -> int:
    """Delete from a whole table, with no signal or cascade. Return how many rows went."""
    db = tables.connection()
    matching = rows.filter(**{f"{column}__in": among(ids)})
    if db.vendor != "mysql":
        return matching._raw_delete(db.alias)
    table, key = rows.model._meta.db_table, rows.model._meta.pk.column
    if not (keys := ids if column == key else list(matching.values_list(key, flat=True))):
        return 0
    with db.cursor() as cursor:
        cursor.execute(_ON_MYSQL.format(table=table, key=key), [f"[{id_list(keys)}]"])
        return int(cursor.rowcount)
