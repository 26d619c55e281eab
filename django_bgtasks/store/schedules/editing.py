"""Making and editing schedules. Each change is checked, and made under the row's lock."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.db.models.functions import Coalesce

from django_bgtasks.db import clock, notify
from django_bgtasks.db.sql import among, batches, by_id
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.models import Schedule
from django_bgtasks.models.base import Row
from django_bgtasks.scheduling import timetable
from django_bgtasks.store import enqueue
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.schedules import revising

logger = logging.getLogger(__name__)

BATCH = 500
_WRITTEN = {*timetable.RULES, *revising.SETTLED, *revising.PREPARED, "run_count", "declaration"}


@contextmanager
def creating(schedules: Sequence[Schedule]) -> Iterator[None]:
    """Validate new schedules for the block to insert, and afterwards tell the workers."""
    now = clock.now()
    for schedule in schedules:
        revising.validate_new(schedule, now)
    yield
    for schedule in schedules:
        schedule.mark_saved()
    notify.wake([notify.HOUSEKEEPING])


@transactional
def save(schedule: Schedule, update_fields: Collection[str] | None = None, **options: Any) -> None:
    """Insert a new schedule, or apply an instance's changes to its row as that is now."""
    if _is_new(schedule):
        with creating([schedule]):
            Row.save(schedule, **options)
        return
    changes = schedule.changes()
    wanted = {k: v for k, v in changes.items() if update_fields is None or k in update_fields}
    Row.save(_edited(schedule, wanted, locking(Schedule.rows.all(), skip_locked=False)), **options)
    schedule.refresh_from_db()
    for name in changes.keys() - wanted.keys():
        setattr(schedule, name, changes[name])
    notify.wake([notify.HOUSEKEEPING])


def preview(schedule: Schedule) -> Schedule:
    """Return a copy of `schedule` as `save` would leave it. This writes nothing."""
    if not _is_new(schedule):
        return _edited(schedule, schedule.changes(), Schedule.rows.all())
    revising.validate_new(duplicate := copy(schedule), clock.now())
    return duplicate


def _is_new(schedule: Schedule) -> bool:
    return schedule._state.adding or schedule.pk is None


def _edited(
    schedule: Schedule, changes: Mapping[str, object], rows: QuerySet[Schedule]
) -> Schedule:
    """Read the schedule's row from `rows`, and return it with `changes` applied."""
    if (row := rows.filter(pk=schedule.pk).first()) is None:
        raise ValidationError(f"The schedule {schedule.name!r} has been deleted meanwhile.")
    revising.apply(row, changes, clock.now())
    return row


@transactional
def update(rows: "QuerySet[Schedule]", changes: Mapping[str, Any]) -> int:
    """Change all of `rows` or none. A value may be an expression. Return how many there were."""
    formulas = {f"new_{k}": v for k, v in changes.items() if hasattr(v, "resolve_expression")}
    count = 0
    for batch in locked_batches(rows, **formulas):
        now = clock.now()
        for row in batch:
            revising.apply(row, {k: getattr(row, f"new_{k}", v) for k, v in changes.items()}, now)
        write(batch)
        count += len(batch)
    return count


@transactional
def run_now(rows: "QuerySet[Schedule]") -> list[int]:
    """Enqueue an extra run of each, whatever its status. Return the ids of the tasks."""
    task_ids = []
    for batch in locked_batches(rows):
        for row in batch:
            revising.prepare(row)
        ids = enqueue.enqueue_many(revising.call_of(row, row.payload) for row in batch)
        for row, task_id in zip(batch, ids, strict=True):
            row.last_task_id = task_id
        write(batch, ["last_task_id"])
        task_ids += ids
    return task_ids


def set_aside(rows: "QuerySet[Schedule]", problem: str) -> None:
    """Fire these no more until they are edited, or a worker finds that they work again."""
    names = list(rows.values_list("name", flat=True)[:10])
    if names and (count := hold(rows, problem=storable(problem, 2000), prepared_for="")):
        logger.error("%d schedule(s) set aside, such as %r. %s", count, names, problem)


def hold(rows: "QuerySet[Schedule]", **reason: Any) -> int:
    """Keep the next tick where no worker sees it, so that it is made up for afterwards."""
    # In this order, as MySQL lets an assignment see those before it.
    return rows.update(owed_at=Coalesce("next_run_at", "owed_at"), next_run_at=None, **reason)


def lock_free(rows: "QuerySet[Schedule]") -> tuple["QuerySet[Schedule]", bool]:
    """Lock those of `rows` that nobody else holds. Return them, and whether they are all."""
    wanted = set(rows.values_list("pk", flat=True))
    free = set(locking(rows.filter(pk__in=among(wanted))).values_list("pk", flat=True))
    return Schedule.rows.filter(pk__in=among(free)), free == wanted


def locked_batches(rows: "QuerySet[Schedule]", **annotations: Any) -> Iterator[list["Schedule"]]:
    for ids in batches(sorted(set(rows.values_list("pk", flat=True))), BATCH):
        batch = Schedule.rows.filter(pk__in=among(ids)).annotate(**annotations)
        yield list(locking(batch.order_by("pk"), skip_locked=False))


def write(rows: Sequence["Schedule"], names: Collection[str] = _WRITTEN) -> None:
    """Write these fields of locked rows with one statement, leaving out what has not changed."""
    columns = {}
    for name in names:
        field = Schedule._meta.get_field(name)
        values = {row.pk: revising.exact(getattr(row, name)) for row in rows}
        if all(values[row.pk] == revising.exact(row._loaded[name]) for row in rows):
            continue
        if name != "options":
            columns[name] = by_id(values, field)
            continue
        for pk, value in values.items():
            Schedule.rows.filter(pk=pk).update(options=value)
    if columns:
        Schedule.rows.filter(pk__in=among(row.pk for row in rows)).update(**columns)
    if "next_run_at" in columns:
        notify.wake([notify.HOUSEKEEPING])
