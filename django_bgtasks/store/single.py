"""This module inserts one call with one statement, and builds its `Task` without reading it."""

from datetime import datetime
from functools import lru_cache
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.base import ModelState

from django_bgtasks.db import clock
from django_bgtasks.models import Task
from django_bgtasks.store.calls import Call, EnqueueOptions
from django_bgtasks.store.plans import blank_row, columns_of, instant
from django_bgtasks.store.rows import INSTANTS, ON_TWIN


class TwinExists(Exception):
    """A row has this `unique_key` already, so none was inserted."""


def insert(db: BaseDatabaseWrapper, call: Call, keys: dict[str, str | None]) -> "Task":
    """Insert `call`, with `keys` as further columns."""
    given = {"payload": call.payload, **keys}
    can_return = db.features.can_return_columns_from_insert
    statement = _statement(call.options, tuple(given), db.vendor, can_return)
    with db.cursor() as cursor:
        cursor.execute(statement.sql, [*statement.params, *given.values()])
        if not can_return and cursor.rowcount:
            # MySQL has no RETURNING, and nor had SQLite before 3.35.
            sql = "SELECT id, created_at FROM bgtasks_task WHERE id = %s"
            cursor.execute(sql, [cursor.lastrowid])
        inserted = cursor.fetchall()
    if not inserted:
        raise TwinExists
    [(task_id, created_at)] = inserted
    values = {**statement.row, **given, "id": task_id}
    now = clock.from_database(created_at)
    shown = clock.as_shown(now)
    for name, moment in statement.moments.items():
        values[name] = clock.as_shown(instant(now, moment)) if moment else shown
    return _as_task(values, db.alias)


class _Statement:
    """The INSERT for a plan, with all that is the same for each call worked out beforehand."""

    def __init__(
        self, options: EnqueueOptions, given: tuple[str, ...], vendor: str, can_return: bool
    ) -> None:
        # With the defaults written out, PostgreSQL need not look up and parse each of them.
        self.row = blank_row() | columns_of(options)
        self.moments = {name: self.row[name] for name in INSTANTS if self.row[name] is not None}
        self.params: list[Any] = []
        values = {
            name: self._value_sql(name, value, vendor)
            for name, value in self.row.items()
            if value is not None
        }
        values |= dict.fromkeys(given, "%s")
        clauses = [f"INSERT INTO bgtasks_task ({', '.join(values)})"]
        clauses.append(f"VALUES ({', '.join(values.values())})")
        if "unique_key" in given:
            clauses.append(f"{ON_TWIN} DO NOTHING")
        if can_return:
            clauses.append(f"RETURNING id, {clock.utc_sql(vendor, 'created_at')}")
        self.sql = " ".join(clauses)

    def _value_sql(self, name: str, value: object, vendor: str) -> str:
        if name in INSTANTS and value == 0:
            return clock.now_sql(vendor)
        if name not in INSTANTS and isinstance(value, int | float):
            # In quotes it is read as the column's type, with no cast to plan. Adding makes True 1.
            return f"'{value + 0}'"
        if isinstance(value, datetime):
            self.params.append(clock.to_database(value, vendor))
            return "%s"
        self.params.append(value)
        return clock.now_sql(vendor, "%s") if name in INSTANTS else "%s"


_statement = lru_cache(maxsize=256)(_Statement)


def _as_task(values: dict[str, object], alias: str) -> "Task":
    """Build the instance as unpickling does, in a tenth of the time of `Task(...)`."""
    state = ModelState()
    state.db, state.adding = alias, False
    task: Task = object.__new__(Task)
    task.__dict__.update(values, _state=state, _loaded=values)
    return task
