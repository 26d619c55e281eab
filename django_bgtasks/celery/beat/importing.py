"""Copies django-celery-beat's periodic tasks into schedules. It changes none of their rows."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery import Celery
from django.core.exceptions import ValidationError
from django.utils import timezone
from django_celery_beat.models import PeriodicTask
from kombu.utils.json import loads

from django_bgtasks.celery.beat import sending, times
from django_bgtasks.celery.beat.declarations import schedule_name
from django_bgtasks.db import clock
from django_bgtasks.models import Schedule
from django_bgtasks.status import ScheduleStatus


class Outcome(NamedTuple):
    """Says what became of one periodic task."""

    name: str
    is_new: bool = False
    problem: str | None = None


def import_all(app: Celery) -> Iterator[Outcome]:
    """Make a schedule for each periodic task that has none of its name yet."""
    for row in PeriodicTask.objects.order_by("name"):
        try:
            yield Outcome(row.name, is_new=_import(app, row))
        except ValidationError as error:
            yield Outcome(row.name, problem=" ".join(error.messages))
        except (TypeError, ValueError) as error:
            yield Outcome(row.name, problem=str(error))


def _import(app: Celery, row: PeriodicTask) -> bool:
    is_on = row.enabled and not (row.one_off and row.total_run_count)
    if existing := Schedule.objects.filter(name=schedule_name(row.name)).first():
        if existing.task_name == sending.send_entry.name:
            # It is in `beat_schedule` too, where nothing says that an operator switched it off.
            if not is_on:
                existing.disable()
        elif existing.task_name != sending.send_task.name:
            raise ValueError("Another schedule has this name.")
        return False
    call = _call(row)
    schedule = Schedule(
        name=schedule_name(row.name),
        task_name=sending.send_task.name,
        args=[row.name],
        kwargs=call,
        status=ScheduleStatus.ON if is_on else ScheduleStatus.OFF,
        max_runs=1 if row.one_off else None,
        end_at=row.expires,
        **_times(app, row),
        **sending.schedule_fields(app, sending.read_entry(app, row.name, call)),
    ).preview()
    if is_on and not row.clocked:
        schedule.next_run_at = _next_run(row, schedule)
    schedule.save()
    return True


def _call(row: PeriodicTask) -> dict[str, Any]:
    names = ("queue", "exchange", "routing_key", "priority")
    options = {name: value for name in names if (value := getattr(row, name)) not in (None, "")}
    if expires := row.expires or row.expire_seconds:
        options["expires"] = expires
    options["headers"] = {**loads(row.headers or "{}"), "periodic_task_name": row.name}
    args, kwargs = loads(row.args or "[]"), loads(row.kwargs or "{}")
    return {"task": row.task, "args": args, "kwargs": kwargs, "options": options}


def _times(app: Celery, row: PeriodicTask) -> dict[str, object]:
    if row.clocked:
        return {"at": max(filter(None, [row.clocked.clocked_time, row.start_time]))}
    # After a first run, an interval counts from its last run and no longer from its start.
    has_begun = row.last_run_at and row.start_time and row.start_time <= row.last_run_at
    start = {"start_at": None if has_begun else row.start_time}
    if row.interval:
        return start | {"every": row.interval.schedule.run_every}
    if not row.crontab:
        raise ValueError("No schedule can follow a 'solar'.")
    when = row.crontab.schedule
    when.app = app
    return start | {"cron": times.crontab_rule(when), "timezone": str(when.tz)}


def _next_run(row: PeriodicTask, schedule: Schedule) -> datetime | None:
    """Return the tick that Beat owes next, which is in the past if it has missed one."""
    if last := row.last_run_at:
        # Without USE_TZ, django-celery-beat keeps this one time in UTC.
        since = last if timezone.is_aware(last) else last.replace(tzinfo=UTC)
    elif row.start_time:
        since = clock.aware(row.start_time) - datetime.resolution
    else:
        since = clock.aware(row.date_changed)
    return schedule.timetable.next_after(since)
