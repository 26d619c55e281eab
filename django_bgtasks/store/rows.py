"""Writing new task rows, in the quickest way that each database has."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache, lru_cache
from itertools import chain, repeat, starmap
from typing import Any

import msgspec

from django_bgtasks.store import clock, overlap, tables
from django_bgtasks.store.sql import marks

# A column's value. In a time column, a number is seconds from now on the database's clock.
Columns = Mapping[str, Any]
INSTANTS = ("created_at", "run_after", "expires_at")

_ON_TWIN = "ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL"
# A clash only locks the row that is there, so that no worker starts it before the caller commits.
_KEEP_TWIN = {
    "mysql": "ON DUPLICATE KEY UPDATE id = id",
    "other": f"{_ON_TWIN} DO UPDATE SET attempts = bgtasks_task.attempts",
}


class TwinExists(Exception):
    """A row has this `unique_key` already, so none was inserted."""


def insert_one(db: Any, columns: Columns) -> tuple[int, datetime]:
    """Insert a row with one statement. Return its id and the database's time."""
    vendor, can_return = db.vendor, db.features.can_return_columns_from_insert
    params, kinds = dict(columns), []
    for name in INSTANTS:
        if isinstance(moment := params.get(name), datetime):
            params[name] = clock.to_database(moment, vendor)
        kinds.append("now" if moment == 0 else "later" if type(moment) is float else "given")
    sql = _insert_one_sql(vendor, can_return, tuple(columns), tuple(kinds))
    with db.cursor() as cursor:
        cursor.execute(sql, params)
        if not can_return and cursor.rowcount:
            # MySQL has no RETURNING, and nor had SQLite before 3.35.
            sql = "SELECT id, created_at FROM bgtasks_task WHERE id = %s"
            cursor.execute(sql, [cursor.lastrowid])
        inserted = cursor.fetchall()
    if not inserted:
        raise TwinExists
    [(task_id, created_at)] = inserted
    return task_id, clock.from_database(created_at)


@lru_cache(maxsize=256)
def _insert_one_sql(
    vendor: str, can_return: bool, names: tuple[str, ...], kinds: tuple[str, ...]
) -> str:
    values = {name: f"%({name})s" for name in names}
    for name, kind in zip(INSTANTS, kinds, strict=True):
        if kind != "given":
            values[name] = clock.now_sql(vendor, values[name] if kind == "later" else None)
    returning = f"RETURNING id, {clock.utc_sql(vendor, 'created_at')}" if can_return else ""
    on_twin = f"{_ON_TWIN} DO NOTHING" if "unique_key" in names else ""
    row = ", ".join(values.values())
    return f"INSERT INTO bgtasks_task ({', '.join(names)}) VALUES ({row}) {on_twin} {returning}"


def insert_many(
    shared: Columns,
    varying: Mapping[str, Sequence[Any]],
    *,
    keep_twins: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> Sequence[int]:
    """Insert a row for each item of the `varying` columns. Times are datetimes here.

    Return the ids in order, unless `keep_twins` lets rows with a taken `unique_key` be dropped.
    `meanwhile` is called if there is a way to do that while the server works.
    """
    db = tables.connection()
    head = f"INSERT INTO bgtasks_task ({', '.join([*shared, *varying])})"
    tail = _KEEP_TWIN.get(db.vendor, _KEEP_TWIN["other"]) if keep_twins else ""
    constants = [_adapt(value, db.vendor) for value in shared.values()]
    if db.vendor == "postgresql":
        sql = f"""
            WITH inserted AS ({head} {_select_sql(shared, varying)} {tail} RETURNING id)
            SELECT array_to_json(array_agg(id))::text FROM inserted"""
        params = [*constants, *starmap(_joined, varying.items())]
        with db.cursor() as cursor:
            if meanwhile is None:
                cursor.execute(sql, params)
            else:
                overlap.execute_while(cursor, sql, params, meanwhile)
            [ids] = cursor.fetchone()
        return sorted(msgspec.json.decode(ids))
    columns = [
        [_adapt(value, db.vendor) for value in values] if name in INSTANTS else values
        for name, values in varying.items()
    ]
    rows = zip(*map(repeat, constants), *columns, strict=False)
    row = f"({marks([*shared, *varying])})"
    count = len(columns[0])
    with db.cursor() as cursor:
        if db.vendor == "sqlite":
            cursor.executemany(f"{head} VALUES {row} {tail}", list(rows))
            cursor.execute("SELECT last_insert_rowid() - %s + 1, 1", [count])
        else:
            # One statement with a known number of rows takes its ids in one run.
            values = ", ".join([row] * count)
            cursor.execute(f"{head} VALUES {values} {tail}", list(chain.from_iterable(rows)))
            cursor.execute("SELECT LAST_INSERT_ID(), @@auto_increment_increment")
        first, step = cursor.fetchone()
    return range(first, first + count * step, step)


def _select_sql(shared: Iterable[str], varying: Collection[str]) -> str:
    """One parameter a column, split by the server, costs Python next to nothing for each row."""
    sources = ", ".join(
        "string_to_table(%s, chr(10))" if name == "payload" else "json_array_elements_text(%s)"
        for name in varying
    )
    selected = [f"%s::{_cast(name)}" for name in shared]
    selected += [f"{name}::{_cast(name)}" for name in varying]
    return f"SELECT {', '.join(selected)} FROM ROWS FROM ({sources}) AS given({', '.join(varying)})"


def _joined(column: str, values: Sequence[Any]) -> str:
    # An encoded payload has no line break.
    return "\n".join(values) if column == "payload" else msgspec.json.encode(values).decode()


@cache
def _cast(column: str) -> str:
    field = tables.model("Task")._meta.get_field(column)
    return str(field.db_type(tables.connection())).partition("(")[0]


def _adapt(value: Any, vendor: str) -> Any:
    return clock.to_database(value, vendor) if isinstance(value, datetime) else value
