"""This module writes many new task rows, in the quickest way that each database has."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import chain, repeat, starmap
from typing import Any

import msgspec

from django_bgtasks.db import clock, overlap
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import marks
from django_bgtasks.models import Task

Columns = Mapping[str, Any]
# In a plan's value for one of these, a number is seconds from now on the database's clock.
INSTANTS = ("created_at", "run_after", "expires_at")

ON_TWIN = "ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL"
# A clash only locks the row that is there, so that no worker starts it before the caller commits.
_KEEP_TWIN = {
    "mysql": "ON DUPLICATE KEY UPDATE id = id",
    "other": f"{ON_TWIN} DO UPDATE SET attempts = bgtasks_task.attempts",
}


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
    db = queue_connection()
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
    field = Task._meta.get_field(column)
    return str(field.db_type(queue_connection())).partition("(")[0]


def _adapt(value: Any, vendor: str) -> Any:
    return clock.to_database(value, vendor) if isinstance(value, datetime) else value
