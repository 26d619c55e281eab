"""Declares a schedule for each entry of `beat_schedule`, so that no `celery beat` is needed."""

import logging
from collections.abc import Mapping
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry, Scheduler
from django.core.exceptions import ValidationError
from django.db import close_old_connections

from django_bgtasks import codec, registry, validators
from django_bgtasks.celery.beat import sending, times
from django_bgtasks.models import Schedule
from django_bgtasks.scheduling import timetable

logger = logging.getLogger(__name__)

# Why each entry that has no schedule has none, by its name.
left_out: dict[str, str] = {}


def declare(app: Celery) -> None:
    """Add the app's entries to the registry, once its tasks have been imported."""
    for name, given in sending.entries(app).items():
        try:
            registry.schedules.setdefault(schedule_name(name), _declaration(app, name, given))
        except ValidationError as error:
            left_out[name] = " ".join(error.messages)
        except (AttributeError, TypeError, ValueError) as error:
            left_out[name] = str(error)


def schedule_name(name: str) -> str:
    """Return a name that fits. `add_periodic_task` names an entry after its whole signature."""
    try:
        return validators.task_name(name, "name")
    except ValueError:
        return f"{name!a:.160} {codec.fingerprint(name)}"


def _declaration(app: Celery, name: str, given: Mapping[str, Any]) -> dict[str, object]:
    entry = sending.read_entry(app, name, given)
    if not (isinstance(entry.task, str) and entry.schedule is not None):
        raise ValueError('It needs a "schedule", and a name as its "task".')
    fields = times.fields_for(entry.schedule) | sending.schedule_fields(app, entry)
    fields["task_name"] = sending.send_entry.name
    timetable.clean(fields | {"name": schedule_name(name)})
    return fields | {"args": [name]}


def skip_scheduled_entries(scheduler: Scheduler) -> None:
    """Keep a `celery beat` that starts from sending the entries which the workers send."""
    send = scheduler.apply_async
    senders = [sending.send_entry.name, sending.send_task.name]
    schedules = Schedule.rows.filter(task_name__in=senders, is_dormant=False)

    def send_unless_scheduled(
        entry: ScheduleEntry, producer: object = None, advance: bool = True, **options: object
    ) -> object:
        close_old_connections()
        if not schedules.filter(name=schedule_name(entry.name)).exists():
            return send(entry, producer=producer, advance=advance, **options)
        logger.info("Not sending %r, as run_bgtasks has a schedule for it.", entry.name)
        if advance:
            scheduler.reserve(entry)
        return None

    # The project chooses the scheduler's class, so there is none to override this in.
    scheduler.apply_async = send_unless_scheduled
    logger.warning("celery beat sends only the entries for which run_bgtasks has no schedule.")
