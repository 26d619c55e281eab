"""Creates and changes schedules. Each change is validated, and made under the row's lock."""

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
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store import enqueue
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.schedules import validation
from django_bgtasks.store.schedules.validation import PREPARED_FIELDS, STATE_FIELDS, unambiguous

logger = logging.getLogger(__name__)

BATCH = 500
_EDITED_FIELDS = {*timetable.RULES, *STATE_FIELDS, *PREPARED_FIELDS, "run_count", "declaration"}


@contextmanager
def creating(schedules: Sequence[Schedule]) -> Iterator[None]:
    """Validate the new schedules that the block inserts, and afterwards tell the workers."""
    now = clock.now()
    for schedule in schedules:
        validation.validate_new(schedule, now)
    yield
    for schedule in schedules:
        schedule.mark_saved()
    notify.wake([notify.HOUSEKEEPING])


@transactional
def save(schedule: Schedule, update_fields: Collection[str] | None = None, **options: Any) -> None:
    """Insert a new schedule, or apply an instance's changes to the current state of its row."""
    if _is_new(schedule):
        with creating([schedule]):
            Row.save(schedule, **options)
        return
    changes = schedule.changes()
    wanted = {k: v for k, v in changes.items() if update_fields is None or k in update_fields}
    row = _current_row(schedule, locking(Schedule.rows.all(), skip_locked=False))
    validation.apply_edit(row, wanted, clock.now())
    Row.save(row, **options)
    schedule.refresh_from_db()
    # The changes that `update_fields` left out stay on the instance, unsaved.
    for name in changes.keys() - wanted.keys():
        setattr(schedule, name, changes[name])
    notify.wake([notify.HOUSEKEEPING])


def preview(schedule: Schedule) -> Schedule:
    """Return a copy of `schedule` as `save` would leave it. This writes nothing."""
    if _is_new(schedule):
        row = copy(schedule)
        validation.validate_new(row, clock.now())
    else:
        row = _current_row(schedule, Schedule.rows.all())
        validation.apply_edit(row, schedule.changes(), clock.now())
    return row


def preview_timing(schedule: Schedule, changes: Mapping[str, object]) -> Schedule:
    """Return a copy with the status and next tick that these clean `changes` would give it.

    Unlike `preview`, this ignores the call, which a half-filled form may not have yet.
    """
    row = copy(schedule)
    validation.reschedule(row, validation.assign(row, changes), clock.now())
    return row


def run_at_once_if_enabled(rows: QuerySet[Schedule]) -> list[Schedule]:
    """Return the one-offs among `rows` that are off, and whose time has passed without a run."""
    past = rows.filter(status=ScheduleStatus.OFF, at__lte=clock.now())
    return [row for row in past if preview_timing(row, {"status": ScheduleStatus.ON}).is_due]


@transactional
def update(rows: QuerySet[Schedule], changes: Mapping[str, object]) -> int:
    """Change all of `rows` or none, and return their number. A value may be an expression."""
    expressions = {f"new_{k}": v for k, v in changes.items() if hasattr(v, "resolve_expression")}
    count = 0
    for batch in _locked_batches(rows, **expressions):
        now = clock.now()
        for row in batch:
            values = {k: getattr(row, f"new_{k}", v) for k, v in changes.items()}
            validation.apply_edit(row, values, now)
        write(batch)
        count += len(batch)
    return count


@transactional
def run_now(rows: QuerySet[Schedule]) -> list[int]:
    """Enqueue an extra run of each, whatever its status. Return the ids of the tasks."""
    task_ids = []
    for batch in _locked_batches(rows):
        for row in batch:
            validation.prepare_call(row)
        ids = enqueue.enqueue_many(validation.prepared_call(row, row.payload) for row in batch)
        for row, task_id in zip(batch, ids, strict=True):
            row.last_task_id = task_id
        write(batch, ["last_task_id"])
        task_ids += ids
    return task_ids


def set_aside(rows: QuerySet[Schedule], problem: str) -> None:
    """Stop firing broken schedules until someone edits them, or a worker finds that they work."""
    names = list(rows.values_list("name", flat=True)[:10])
    if names and (count := suspend(rows, problem=storable(problem, 2000), prepared_for="")):
        logger.error("%d schedule(s) set aside, such as %r. %s", count, names, problem)


def suspend(rows: QuerySet[Schedule], **reason: object) -> int:
    """Move the next tick to `owed_at`, where it waits unfired until the schedule resumes."""
    # `owed_at` comes first, as MySQL lets an assignment see those before it.
    return rows.update(owed_at=Coalesce("next_run_at", "owed_at"), next_run_at=None, **reason)


def write(rows: Sequence[Schedule], names: Collection[str] = _EDITED_FIELDS) -> None:
    """Write the named fields of locked rows in one statement, leaving out unchanged columns."""
    columns = {}
    for field in Schedule._meta.concrete_fields:
        if (name := field.name) not in names:
            continue
        values = {row.pk: unambiguous(getattr(row, name)) for row in rows}
        if all(values[row.pk] == unambiguous(row._loaded[name]) for row in rows):
            continue
        if name == "options":
            # `by_id` cannot take JSON.
            for pk, value in values.items():
                Schedule.rows.filter(pk=pk).update(options=value)
        else:
            columns[name] = by_id(values, field)
    if columns:
        Schedule.rows.filter(pk__in=among(row.pk for row in rows)).update(**columns)
    if "next_run_at" in columns:
        notify.wake([notify.HOUSEKEEPING])


def _is_new(schedule: Schedule) -> bool:
    return schedule._state.adding or schedule.pk is None


def _current_row(schedule: Schedule, rows: QuerySet[Schedule]) -> Schedule:
    if (row := rows.filter(pk=schedule.pk).first()) is None:
        raise ValidationError(f"The schedule {schedule.name!r} has been deleted meanwhile.")
    return row


def _locked_batches(rows: QuerySet[Schedule], **annotations: Any) -> Iterator[list[Schedule]]:
    for ids in batches(sorted(set(rows.values_list("pk", flat=True))), BATCH):
        batch = Schedule.rows.filter(pk__in=among(ids)).annotate(**annotations)
        yield list(locking(batch.order_by("pk"), skip_locked=False))
