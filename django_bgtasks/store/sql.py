"""Small pieces of SQL that the ORM either lacks or builds too slowly."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any, TypeVar

from django.db.models import Field, Value
from django.db.models.expressions import Combinable, RawSQL

from django_bgtasks.store import prepared, sessions, tables
from django_bgtasks.store.sessions import Tuning
from django_bgtasks.store.transactions import BATCH

T = TypeVar("T")

# A queue's statistics are always stale, and a plan that scans its history would be ruinous.
_PLANNER: Tuning = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
# Under a server's stricter default isolation, workers would abort each other's claims.
USE_INDEXES: Tuning = {"transaction_isolation": "read committed", **_PLANNER}


def execute(sql: str, params: Sequence[Any] = ()) -> None:
    with tables.connection().cursor() as cursor:
        cursor.execute(sql, params)


def fetch(sql: str, params: prepared.Parameters = ()) -> list[tuple[Any, ...]]:
    with tables.connection().cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def fetch_by_index(
    sql: str,
    params: prepared.Parameters | None = None,
    tuning: Tuning | None = None,
    *,
    ends_transaction: bool = False,
) -> list[Any]:
    """Like `fetch`. PostgreSQL also gets `tuning`, and is held to its indexes.

    Inside a caller's transaction that would outlast the statement, unless it is the last one.
    """
    db: Any = tables.connection()
    if db.vendor != "postgresql" or (db.in_atomic_block and not ends_transaction):
        return fetch(sql, params or ())
    if not db.get_autocommit():
        usual = _PLANNER
    elif sessions.OWN_TUNING in db.settings_dict:
        usual = sessions.still_needed(db, USE_INDEXES)
    else:
        usual = USE_INDEXES
    return prepared.fetch(db, sql, params or {}, {**usual, **(tuning or {})})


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
    db = tables.connection()
    if not db.features.has_select_for_update:
        return ""
    no_key = db.features.has_select_for_no_key_update
    return db.ops.for_update_sql(skip_locked=skip_locked, no_key=no_key)


def tasks_by(index: str) -> str:
    """The table of tasks. MySQL is held to `index`, as it would lock all that it scans."""
    is_mysql = tables.connection().vendor == "mysql"
    return f"bgtasks_task FORCE INDEX ({index})" if is_mysql else "bgtasks_task"


def among(ids: Iterable[int]) -> RawSQL:
    """The right side of `pk__in`, without the microseconds that the ORM spends on each value."""
    return RawSQL(id_list(ids) or "NULL", ())


def by_id(values: Mapping[int, Any], field: "Field[Any, Any]") -> Combinable:
    """An expression that gives each row its own value, so that one UPDATE serves a batch."""
    if len(distinct := set(values.values())) == 1:
        return Value(distinct.pop(), field)
    db = tables.connection()
    cases = " ".join(f"WHEN {row_id:d} THEN %s" for row_id in values)
    params = [field.get_db_prep_value(value, db) for value in values.values()]
    return RawSQL(f"CASE id {cases} END", params, field)


def distinct_sql(column: str, condition: str) -> str:
    """Select the distinct values of an index's first column, one probe each, as `value`."""
    rows = f"FROM bgtasks_task WHERE {condition}"
    if tables.connection().vendor == "mysql":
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
