"""Small pieces of SQL that the ORM either lacks or builds too slowly."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from itertools import islice
from typing import Any, TypeVar

from django.db.models import Field, Value
from django.db.models.expressions import Combinable, RawSQL

from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.transactions import BATCH, transaction
from django_bgtasks.db.tuning import (
    ON_BEGIN,
    USE_INDEXES,
    Parameters,
    Tuning,
    execute_together,
    set_local,
)

T = TypeVar("T")


def execute(sql: str, params: Sequence[Any] = ()) -> None:
    with queue_connection().cursor() as cursor:
        cursor.execute(sql, params)


def fetch(sql: str, params: Parameters = ()) -> list[tuple[Any, ...]]:
    with queue_connection().cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def fetch_by_index(
    sql: str,
    params: Parameters = (),
    tuning: Tuning | None = None,
    *,
    ends_transaction: bool = False,
) -> list[Any]:
    """Like `fetch`. PostgreSQL also gets `tuning`, and is held to its indexes.

    Inside a caller's transaction that would outlast the statement, unless it is the last one.
    """
    db = queue_connection()
    if db.vendor != "postgresql" or (db.in_atomic_block and not ends_transaction):
        return fetch(sql, params)
    # All that a worker's own connection sends is tuned already.
    is_tuned = ON_BEGIN in db.settings_dict
    statements = [*([] if is_tuned else USE_INDEXES), *set_local(tuning or {}), sql]
    must_begin = not is_tuned and db.get_autocommit()
    with transaction() if must_begin else nullcontext(), db.cursor() as cursor:
        execute_together(cursor, statements, params)
        return list(cursor.fetchall())


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def id_list(ids: Iterable[int]) -> str:
    return ",".join(map(str, ids))


def marks(values: Sized) -> str:
    return ", ".join(["%s"] * len(values))


def for_update(*, skip_locked: bool = False) -> str:
    """The clause that `transactions.locking` adds to a queryset."""
    db = queue_connection()
    if not db.features.has_select_for_update:
        return ""
    no_key = db.features.has_select_for_no_key_update
    return db.ops.for_update_sql(skip_locked=skip_locked, no_key=no_key)


def tasks_by(index: str) -> str:
    """The table of tasks. MySQL is held to `index`, as it would lock all that it scans."""
    is_mysql = queue_connection().vendor == "mysql"
    return f"bgtasks_task FORCE INDEX ({index})" if is_mysql else "bgtasks_task"


def among(ids: Iterable[int]) -> RawSQL:
    """The right side of `pk__in`, without the microseconds that the ORM spends on each value."""
    return RawSQL(id_list(ids) or "NULL", ())


def by_id(values: Mapping[int, Any], field: "Field[Any, Any]") -> Combinable:
    """An expression that gives each row its own value, so that one UPDATE serves a batch."""
    if len(distinct := set(values.values())) == 1:
        return Value(distinct.pop(), field)
    db = queue_connection()
    cases = " ".join(f"WHEN {row_id:d} THEN %s" for row_id in values)
    params = [field.get_db_prep_value(value, db) for value in values.values()]
    return RawSQL(f"CASE id {cases} END", params, field)


def distinct_sql(column: str, condition: str) -> str:
    """Select the distinct values of an index's first column, one probe each, as `value`."""
    rows = f"FROM bgtasks_task WHERE {condition}"
    if queue_connection().vendor == "mysql":
        # MySQL hops through an index by itself.
        return f"SELECT {column} AS value {rows} GROUP BY {column}"
    least = f"ORDER BY {column} LIMIT 1"
    return f"""
        WITH RECURSIVE hop(value) AS (
            SELECT (SELECT {column} {rows} {least})
            UNION ALL
            SELECT (SELECT {column} {rows} AND {column} > hop.value {least})
            FROM hop WHERE value IS NOT NULL
        )
        SELECT value FROM hop WHERE value IS NOT NULL"""
