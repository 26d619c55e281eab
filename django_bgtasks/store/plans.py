"""What a plan decides of a new task: its columns, and who is woken for it."""

from datetime import datetime, timedelta
from functools import cache
from time import time
from typing import Any

from django_bgtasks.conf import settings
from django_bgtasks.db import clock, notify
from django_bgtasks.models import Task
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store import rows
from django_bgtasks.store.calls import EnqueueOptions

# Even with `keep=0`, a row stays long enough for `join` and `depends_on` to find it.
SHORTEST_KEEP = 60.0


def columns_of(options: EnqueueOptions) -> dict[str, Any]:
    """Return the columns that `plan` decides, leaving out those that keep their default."""
    if "columns" in options.__dict__:
        return options.__dict__["columns"]  # type: ignore[no-any-return]
    status, waiting_for = Status.READY, None
    if options.depends_on:
        status, waiting_for = Status.WAITING, WaitingFor.TASKS.value
    elif _seconds_until(options.run_after) > 0:
        status = Status.SCHEDULED
    elif options.is_limited:
        status, waiting_for = Status.WAITING, WaitingFor.LIMIT.value
    columns = {
        "created_at": 0.0,
        "run_after": options.run_after or 0.0,
        "expires_at": options.expires,
        "keep": max(options.keep, SHORTEST_KEEP),
        "priority": options.priority,
        "claim_order": -options.priority,
        "never_prefetch": options.is_limited or options.stored.fail_on_crash,
        "status": status.value,
        "waiting_for": waiting_for,
        "name": options.name,
        "queue_name": options.queue_name,
        "terms": options.stored.encode(),
        "title": options.title,
        "description": options.description,
        "ref": options.ref,
        "schedule_id": options.schedule_id,
    }
    blank = blank_row()
    columns = options.__dict__["columns"] = {k: v for k, v in columns.items() if v != blank[k]}
    return columns


def characters_of(options: EnqueueOptions) -> int:
    """Return how much text `plan` puts in each row."""
    if "characters" not in options.__dict__:
        texts = (value for value in columns_of(options).values() if type(value) is str)
        options.__dict__["characters"] = sum(map(len, texts))
    return options.__dict__["characters"]  # type: ignore[no-any-return]


def _seconds_until(moment: datetime | float | None) -> float:
    return moment.timestamp() - time() if isinstance(moment, datetime) else moment or 0.0


def topics_of(options: EnqueueOptions) -> tuple[str, ...]:
    status = columns_of(options)["status"]
    if status == "ready":
        return (options.queue_name,)
    # Housekeeping finds a distant start by itself, long before it is due.
    is_soon = _seconds_until(options.run_after) < 2 * settings.MAX_IDLE_SLEEP
    return (notify.HOUSEKEEPING,) if is_soon else ()


def instant(now: datetime, moment: datetime | float) -> datetime:
    return now + timedelta(seconds=moment) if isinstance(moment, float) else clock.aware(moment)


def with_instants(now: datetime, columns: dict[str, Any]) -> dict[str, Any]:
    return columns | {n: instant(now, columns[n]) for n in rows.INSTANTS if n in columns}


@cache
def blank_row() -> dict[str, Any]:
    return {
        field.attname: field.db_default if field.has_db_default() else None
        for field in Task._meta.concrete_fields
    }
