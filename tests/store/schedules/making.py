from datetime import timedelta

from django_bgtasks.db import clock
from django_bgtasks.models import Schedule
from django_bgtasks.store.schedules import ticks
from tests.testapp.tasks.basics import echo


def make(name="s", task=echo, **fields):
    if not {"cron", "every", "at"} & fields.keys():
        fields["every"] = 3600
    return Schedule.objects.create(name=name, task_name=task.name, **fields)


def make_due(schedule, seconds_ago=0.01):
    due = clock.now() - timedelta(seconds=seconds_ago)
    Schedule.objects.filter(pk=schedule.pk).update(next_run_at=due)
    return due


def fire(schedule):
    """Bring the next tick forward, fire it, and return the schedule refreshed."""
    make_due(schedule)
    ticks.fire_due()
    return fresh(schedule)


def fresh(schedule):
    schedule.refresh_from_db()
    return schedule
