"""Turns calls into rows of the task table, and inserts them one at a time or in chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, lru_cache
from itertools import islice
from operator import itemgetter
from time import time
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.base import ModelState

from django_bgtasks.conf import settings
from django_bgtasks.db import clock, notify, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import BulkInsert, Dialect
from django_bgtasks.db.procedures import Procedure
from django_bgtasks.db.travel import moved_time
from django_bgtasks.models import Task
from django_bgtasks.store import next_status
from django_bgtasks.store.blocking import limits, turns
from django_bgtasks.store.calls import Call, EnqueueOptions

# An aware datetime, or seconds from now on the database's clock.
Moment = datetime | float

# Even with `keep=0`, a row stays long enough for `join` and `depends_on` to find it.
SHORTEST_KEEP = 60.0
_FIRST_CHUNK_ROWS = 1000
_CHUNK_ROWS = 5000
# Escaped, and at four bytes a character, this still fits MariaDB's default packet of 16 MB.
_CHUNK_CHARACTERS = 2_000_000
# Each further argument would slow down every call.
_PROCEDURE_COLUMNS = {
    "name": "text",
    "queue_name": "text",
    "payload": "text",
    "keep": "float8",
    "priority": "smallint",
    "claim_order": "smallint",
    "terms": "text",
    "ref": "text",
}


class RowTemplate:
    """The part of a new row that is the same for every call with one set of options."""

    def __init__(self, options: EnqueueOptions) -> None:
        status, waiting_for = next_status.before_start(
            has_parents=bool(options.depends_on),
            is_due=_seconds_until(options.run_after) <= 0,
            is_limited=options.is_limited,
        )
        # Every column that the options decide, apart from times.
        self.all_columns: dict[str, object] = {
            "keep": max(options.keep, SHORTEST_KEEP),
            "priority": options.priority,
            "claim_order": turns.claim_order(options.priority, is_fair=options.is_fair),
            "never_prefetch": options.rate is not None or options.stored.fail_on_crash,
            "status": status.value,
            "waiting_for": waiting_for and waiting_for.value,
            "name": options.name,
            "queue_name": options.queue_name,
            "terms": options.stored.encode(),
            "title": options.title,
            "description": options.description,
            "ref": options.ref,
            "schedule_id": options.schedule_id,
        }
        defaults = _defaults()
        self.columns: dict[str, object] = {
            name: value for name, value in self.all_columns.items() if value != defaults[name]
        }
        self.characters = sum([len(text) for text in self.columns.values() if type(text) is str])
        self.moments: dict[str, Moment] = {"created_at": 0.0, "run_after": options.run_after or 0.0}
        if options.expires is not None:
            self.moments["expires_at"] = options.expires

    def columns_at(self, now: datetime, db: BaseDatabaseWrapper) -> dict[str, object]:
        """Return the columns of a task that is enqueued at `now`, as query parameters."""
        columns = self.columns | dict.fromkeys(self.moments, clock.to_database(now, db))
        for name, moment in self.moments.items():
            if moment:
                columns[name] = clock.to_database(instant(now, moment), db)
        return columns

    def topics(self) -> tuple[str, ...]:
        """Return the topics to notify once such a row is committed."""
        if self.columns["status"] == "ready":
            return (str(self.columns["queue_name"]),)
        # Housekeeping finds a distant start by itself, long before it is due.
        is_soon = _seconds_until(self.moments["run_after"]) < 2 * settings.MAX_IDLE_SLEEP
        return (notify.HOUSEKEEPING,) if is_soon else ()


def template_of(options: EnqueueOptions) -> RowTemplate:
    """Return the template for `options`, which keep it for their next call."""
    template: RowTemplate | None = options.__dict__.get("row_template")
    # A start that had passed may lie ahead again, once a test has turned the clock back.
    if template is None or (isinstance(options.run_after, datetime) and moved_time()):
        template = options.__dict__["row_template"] = RowTemplate(options)
    return template


def keys_of(call: Call) -> dict[str, str | None]:
    """Return the columns that depend on the arguments of `call`, apart from its payload."""
    return {
        "unique_key": call.unique_key,
        "limit_key": _limit_key_of(call),
        "fair_key": turns.key_of(call),
    }


def _limit_key_of(call: Call) -> str | None:
    return limits.key_of(call) if call.options.is_limited else None


def as_task(values: dict[str, Any], db: BaseDatabaseWrapper) -> Task:
    """Build an instance from all its fields as unpickling does, ten times as fast as `Task()`."""
    task: Task = object.__new__(Task)
    task.__dict__ = values.copy()
    task._loaded, task._state = values, ModelState()
    task._state.db, task._state.adding = db.alias, False
    return task


def instant(now: datetime, moment: Moment) -> datetime:
    """Return the time that `moment` stands for at `now`."""
    return clock.aware(moment) if isinstance(moment, datetime) else now + timedelta(seconds=moment)


def _seconds_until(moment: Moment | None) -> float:
    return moment.timestamp() - time() if isinstance(moment, datetime) else moment or 0.0


@cache
def _defaults() -> dict[str, object]:
    return {
        field.attname: field.db_default if field.has_db_default() else None
        for field in Task._meta.concrete_fields
    }


@lru_cache(maxsize=2)
def procedure(dialect: Dialect) -> Procedure:
    """Return the procedure that inserts a task which is ready at once, and has few options."""
    values = {name: f"%({name})s" for name in _PROCEDURE_COLUMNS}
    values |= {"status": "'ready'"} | dict.fromkeys(["created_at", "run_after"], dialect.now_sql())
    sql = f"{_insert_sql(values)} {_returning_sql(dialect)}"
    return Procedure("insert_task", sql, _PROCEDURE_COLUMNS, ("bigint", "timestamp"))


def _insert_sql(values: Mapping[str, str]) -> str:
    return f"INSERT INTO bgtasks_task ({', '.join(values)}) VALUES ({', '.join(values.values())})"


def _returning_sql(dialect: Dialect) -> str:
    return f"RETURNING id, {dialect.utc_sql('created_at')}"


class SingleInsert:
    """The INSERT of one row, with all that is the same for each call worked out beforehand.

    `keys` names the columns that each call gives beside its payload.
    """

    def __init__(self, options: EnqueueOptions, dialect: Dialect, *keys: str) -> None:
        db = queue_connection()
        self.template = template = template_of(options)
        self._row = _defaults() | template.columns
        self._later = {name: moment for name, moment in template.moments.items() if moment}
        self._can_return = db.features.can_return_columns_from_insert

        values: dict[str, str] = {}
        self._times: list[datetime | str | float] = []
        for name, moment in template.moments.items():
            if isinstance(moment, datetime):
                values[name] = "%s"
                self._times.append(clock.to_database(moment, db))
            else:
                values[name] = dialect.now_sql("%s" if moment else None)
                self._times += [moment] if moment else []
        # With the defaults written out, PostgreSQL need not look up and parse each of them.
        columns = {name: _value_sql(v) for name, v in self._row.items() if v is not None}
        columns |= dict.fromkeys(["payload", *keys], "%s") | {"status": f"'{self._row['status']}'"}
        sql = _insert_sql(values | columns)
        if "unique_key" in keys:
            sql += f" {dialect.on_duplicate_sql('NOTHING')}"
        if self._can_return:
            sql += f" {_returning_sql(dialect)}"
        self._insert = self._call = sql, _placeholders(columns)

        self._procedure = None
        # Any other status than "ready" comes with a time, or with the column `waiting_for`.
        is_usual = {*template.columns, *keys, *self._later} <= {*_PROCEDURE_COLUMNS, "status"}
        if is_usual and dialect.has_batch_statements:
            self._procedure = procedure(dialect)
            arguments = {name: columns.get(name, "NULL") for name in _PROCEDURE_COLUMNS}
            self._call = self._procedure.call_sql(arguments), _placeholders(arguments)

    def run(
        self, db: BaseDatabaseWrapper, payload: str, keys: Mapping[str, str | None]
    ) -> Task | None:
        """Insert the row and return its task, or None if its `unique_key` is taken."""
        values = {**self._row, **keys, "payload": payload}
        with db.cursor() as cursor:
            is_called = self._procedure is not None and self._procedure.is_worth_calling(db)
            sql, params_from = self._call if is_called else self._insert
            cursor.execute(sql, [*self._times, *params_from(values)])
            if not self._can_return and cursor.rowcount:
                # MySQL has no RETURNING, and nor had SQLite before 3.35.
                sql = "SELECT id, created_at FROM bgtasks_task WHERE id = %s"
                cursor.execute(sql, [cursor.lastrowid])
            inserted = cursor.fetchall()
        if not inserted:
            return None
        [(values["id"], created_at)] = inserted
        now = clock.from_database(created_at)
        values["created_at"] = values["run_after"] = clock.as_shown(now)
        for name, moment in self._later.items():
            values[name] = clock.as_shown(instant(now, moment))
        return as_task(values, db)


def _value_sql(value: object) -> str:
    # In quotes a number is read as the column's type, with no cast to plan. Adding makes True 1.
    return f"'{value + 0}'" if isinstance(value, int | float) else "%s"


def _placeholders(values: Mapping[str, str]) -> Callable[[Mapping[str, Any]], Sequence[Any]]:
    """Return a function that picks from a row the parameters for the SQL in `values`."""
    return itemgetter(*[name for name, sql in values.items() if sql == "%s"])


single_insert = lru_cache(maxsize=256)(SingleInsert)


class Chunks:
    """Splits calls into lists that fit one statement. The first is short, to start early."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = iter(calls)
        self._rows = _FIRST_CHUNK_ROWS
        self._next: list[Call] = []
        self.may_have_more = True

    def __iter__(self) -> Iterator[list[Call]]:
        while self.may_have_more or self._next:
            self.read_ahead()
            chunk, self._next = self._next, []
            if chunk:
                yield chunk

    def read_ahead(self) -> None:
        """Read the next chunk now, unless it has been read already."""
        if self._next or not self.may_have_more:
            return
        add, characters, options, shared_characters = self._next.append, 0, None, 0
        for call in islice(self._calls, self._rows):
            if type(call) is not Call:
                raise TypeError(
                    f"enqueue_many() takes what `some_task.prepare()` returns, not {call!r:.100}."
                )
            add(call)
            if call.options is not options:
                options, shared_characters = call.options, template_of(call.options).characters
            characters += len(call.payload) + shared_characters
            if characters > _CHUNK_CHARACTERS:
                return
        self.may_have_more = len(self._next) == self._rows
        # Preparing a call takes about a quarter as long as storing it.
        self._rows = min(4 * self._rows, _CHUNK_ROWS)


def insert_chunk(
    calls: list[Call],
    now: datetime,
    topics: set[str],
    *,
    skips_duplicates: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> Sequence[int]:
    """Insert `calls` with one statement and return their ids. Add to `topics` those to notify.

    See `BulkInsert` for the last two arguments.
    """
    db = queue_connection()
    templates = {options: template_of(options) for options in {call.options for call in calls}}
    rows = {options: template.columns_at(now, db) for options, template in templates.items()}
    shared: dict[str, object] = {}
    varying: dict[str, Sequence[object]] = {"payload": [call.payload for call in calls]}
    for name in {name: None for row in rows.values() for name in row}:
        default = _defaults()[name]
        if len(values := {row.get(name, default) for row in rows.values()}) == 1:
            shared[name] = values.pop()
        else:
            varying[name] = [rows[call.options].get(name, default) for call in calls]
    if skips_duplicates:
        varying["unique_key"] = [call.unique_key for call in calls]
    if any(options.is_limited for options in templates):
        varying["limit_key"] = list(map(_limit_key_of, calls))
    if any(options.is_fair for options in templates):
        varying["fair_key"] = list(map(turns.key_of, calls))
    topics.update(*(template.topics() for template in templates.values()))
    with db.cursor() as cursor:
        insert = BulkInsert(Task, shared, varying, skips_duplicates, meanwhile)
        return queue_dialect().insert_many(cursor, insert)


def insert_blank(options: EnqueueOptions, now: datetime, unique_key: str) -> Sequence[int]:
    """Insert a row that only takes up `unique_key`, and return its id. The caller deletes it."""
    db = queue_connection()
    columns = template_of(options).columns_at(now, db) | {"unique_key": unique_key}
    with db.cursor() as cursor:
        return queue_dialect().insert_many(cursor, BulkInsert(Task, columns, {"payload": [""]}))
