"""Fires the schedules that are due.

A tick happens exactly once, as its task is enqueued in the transaction that locks and advances
the schedule's row.
"""

import logging
from collections.abc import Iterator
from datetime import datetime

from django.db import InterfaceError, OperationalError
from django.db.models import Max, QuerySet
from django.db.models.functions import Length
from django.db.transaction import atomic

from django_bgtasks.db import clock
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.sql import among, batches
from django_bgtasks.db.transactions import locking, skip_blocked, transactional
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.models import Schedule, Task
from django_bgtasks.status import ENDED
from django_bgtasks.store import enqueue
from django_bgtasks.store.calls import Call
from django_bgtasks.store.schedules import editing, validation

logger = logging.getLogger(__name__)

_COUNTERS = ("run_count", "last_run_at", "last_task_id", "skip_count", "last_skipped_at")
# Payloads are read in batches of at most this many characters.
_CHARACTERS_AT_ONCE = 8_000_000
_BLOCKED_DELAY = 0.25

# When to try again each schedule whose unique task has a duplicate in a caller's open
# transaction. The schedule stays due meanwhile, as the caller may roll back.
_blocked_until: dict[int, float] = {}


@transactional
def fire_due() -> int:
    """Fire a batch of the schedules whose time has come. Return how many advanced."""
    now, began = clock.now(), real_monotonic()
    for pk, until in _blocked_until.copy().items():
        if until <= began:
            _blocked_until.pop(pk, None)
    due = Schedule.rows.filter(next_run_at__lte=now).order_by("next_run_at")
    if _blocked_until:
        due = due.exclude(pk__in=among(_blocked_until.copy()))
    ids = list(locking(due).values_list("pk", flat=True)[: editing.BATCH])
    blocked = skip_blocked(lambda part: _fire_or_set_aside(part, now), ids)
    # However many are blocked, trying them again takes a tenth of the time at most.
    delay = max(_BLOCKED_DELAY, 10 * (real_monotonic() - began))
    _blocked_until.update(dict.fromkeys(blocked, real_monotonic() + delay))
    return len(ids) - len(blocked)


def _fire_or_set_aside(ids: list[int], now: datetime) -> None:
    """Fire a batch. If that fails, halve it until the broken schedules are found."""
    rows = Schedule.rows.filter(pk__in=among(ids))
    try:
        with atomic(queue_alias()):
            _fire(rows, now)
    except (InterfaceError, OperationalError):
        raise
    except Exception as error:
        if len(ids) == 1:
            editing.set_aside(rows, f"It cannot be fired. {type(error).__name__}: {error!s:.500}")
            return
        _fire_or_set_aside(ids[: len(ids) // 2], now)
        _fire_or_set_aside(ids[len(ids) // 2 :], now)


def _fire(due: QuerySet[Schedule], now: datetime) -> None:
    rows = list(due.defer("payload", "options").order_by("next_run_at", "pk"))
    unfinished = _unfinished([row.last_task_id for row in rows if row.last_task_id])
    firing = []
    for row in rows:
        assert row.next_run_at is not None
        tick, times = clock.aware(row.next_run_at), row.timetable
        if not times.covers(now - validation.GRACE):
            _skip(row, now, "its end has passed")
        # A schedule with `at` is never skipped, as it has no later tick.
        elif row.last_task_id in unfinished and not (row.overlap or row.at):
            _skip(row, now, f"its last run, task #{row.last_task_id}, has not ended")
        else:
            row.run_count, row.last_run_at = row.run_count + 1, now
            firing.append(row)
        # The next tick counts from now, so one run makes up for all that were missed.
        validation.set_next_tick(row, times.next_after(now, tick))
    for row, task_id in zip(firing, enqueue.enqueue_many(_calls(firing)), strict=True):
        row.last_task_id = task_id
    editing.write(rows, (*validation.STATE_FIELDS, *_COUNTERS))


def _unfinished(task_ids: list[int]) -> set[int]:
    statuses = Task.rows.filter(pk__in=among(task_ids)).values_list("pk", "status")
    return {task_id for task_id, status in statuses if status not in ENDED}


def _skip(row: Schedule, now: datetime, reason: str) -> None:
    """Count a skipped tick. Only the first skip after each run is a warning."""
    skipped, ran = row.last_skipped_at, row.last_run_at
    is_repeat = skipped is not None and ran is not None and skipped > ran
    level = logging.DEBUG if is_repeat else logging.WARNING
    logger.log(level, "The schedule %r skips a tick, as %s.", row.name, reason)
    row.skip_count, row.last_skipped_at = row.skip_count + 1, now


def _calls(rows: list[Schedule]) -> Iterator[Call]:
    firing = Schedule.rows.filter(pk__in=among(row.pk for row in rows))
    longest = firing.aggregate(longest=Max(Length("payload")))["longest"] or 1
    for batch in batches(rows, max(1, _CHARACTERS_AT_ONCE // longest)):
        stored = Schedule.rows.filter(pk__in=among(row.pk for row in batch))
        payloads = dict(stored.values_list("pk", "payload"))
        yield from (validation.prepared_call(row, payloads[row.pk]) for row in batch)
