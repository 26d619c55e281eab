"""Runs and builds the SQL that the ORM either lacks or builds too slowly."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from itertools import islice
from typing import Any, TypeVar

from django.db.models import Field, Model, QuerySet, Value
from django.db.models.expressions import Combinable, RawSQL

from django_bgtasks.db import postgres, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import Parameters
from django_bgtasks.db.transactions import BATCH, transaction

T = TypeVar("T")

# How many queries to join with UNION. SQLite allows 500.
LONGEST_UNION = 200


def execute(sql: str, params: Parameters = ()) -> int:
    """Run a statement on the queue's database, and return how many rows it changed."""
    with queue_connection().cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.rowcount)


def fetch(sql: str, params: Parameters = ()) -> list[tuple[Any, ...]]:
    """Run a query on the queue's database, and return its rows."""
    with queue_connection().cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def fetch_by_index(
    sql: str,
    params: Parameters = (),
    tuning: postgres.Tuning | None = None,
    *,
    ends_transaction: bool = False,
) -> list[Any]:
    """Like `fetch`, but PostgreSQL is made to use its indexes, and gets the settings in `tuning`.

    Settings last until the transaction ends. So inside a caller's transaction they are left out,
    unless this is its last statement.
    """
    db = queue_connection()
    is_tuned = postgres.is_tuned(db)
    is_inside = db.in_atomic_block and not ends_transaction
    if db.vendor != "postgresql" or is_inside or (is_tuned and not tuning):
        return fetch(sql, params)
    statements = [*([] if is_tuned else postgres.USE_INDEXES), *postgres.set_local(tuning or {})]
    must_begin = not is_tuned and db.get_autocommit()
    with transaction() if must_begin else nullcontext(), db.cursor() as cursor:
        postgres.execute_together(cursor, [*statements, sql], params)
        return list(cursor.fetchall())


def delete_by_id(table: str, ids: Collection[int], key: str = "id") -> int:
    """Delete rows by primary key, with no signal or cascade. Return how many there were."""
    return execute(queue_dialect().delete_sql(table, key, id_list(ids))) if ids else 0


def delete_where_in(rows: "QuerySet[Model]", column: str, ids: Collection[int]) -> int:
    """Like `delete_by_id`, for the rows of a whole table whose `column` is among `ids`."""
    table, key = rows.model._meta.db_table, rows.model._meta.pk.attname
    if ids and column != key and queue_dialect().locks_index_entries:
        # Only a delete by primary key keeps clear of other rows' locks.
        found = fetch(f"SELECT {key} FROM {table} WHERE {column} IN ({id_list(ids)})")
        return delete_by_id(table, [pk for (pk,) in found], key)
    return delete_by_id(table, ids, column)


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def id_list(ids: Iterable[int]) -> str:
    return ",".join(map(str, ids))


def has_id(ids: Iterable[int]) -> str:
    """Return SQL for `id IN (...)`, in a form that is quick to plan for thousands of ids."""
    if queue_dialect().has_arrays:
        # The subquery hides the ids from the planner, which would estimate each of them.
        return f"id = ANY((SELECT '{{{id_list(ids)}}}'::bigint[])::bigint[])"
    return f"id IN ({id_list(ids)})"


def marks(values: Sized) -> str:
    """Return a placeholder for each of `values`."""
    return ", ".join(["%s"] * len(values))


def tasks_by(index: str) -> str:
    """Return the task table for a FROM clause, held to `index` where a scan would lock rows."""
    return queue_dialect().table_by_index_sql("bgtasks_task", index)


def among(ids: Iterable[int]) -> RawSQL:
    """Return the right side of `pk__in`, without the time that the ORM spends on each value."""
    return RawSQL(id_list(ids) or "NULL", ())


def by_id(values: Mapping[int, object], field: "Field[Any, Any]") -> Combinable:
    """Return an expression that gives each row its own value, so that one UPDATE serves a batch."""
    if len(distinct := set(values.values())) == 1:
        return Value(distinct.pop(), field)
    db = queue_connection()
    cases = " ".join(f"WHEN {row_id:d} THEN %s" for row_id in values)
    params = [field.get_db_prep_value(value, db) for value in values.values()]
    return RawSQL(f"CASE id {cases} END", params, field)


def distinct_sql(column: str, condition: str) -> str:
    """Return a query for the distinct values of an index's first column, named `value`."""
    rows = f"FROM bgtasks_task WHERE {condition}"
    if queue_dialect().has_loose_index_scan:
        return f"SELECT {column} AS value {rows} GROUP BY {column}"
    # Jump from each value to the next, so as not to read all the rows in between.
    least = f"ORDER BY {column} LIMIT 1"
    return f"""
        WITH RECURSIVE hop(value) AS (
            SELECT (SELECT {column} {rows} {least})
            UNION ALL
            SELECT (SELECT {column} {rows} AND {column} > hop.value {least})
            FROM hop WHERE value IS NOT NULL
        )
        SELECT value FROM hop WHERE value IS NOT NULL"""
