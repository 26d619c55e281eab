"""Defines the tasks that a tick enqueues, which send a Celery task as Celery Beat would.

They go through Celery's own scheduler. So each run has a fresh id, and meets the routes, signals
and `apply_async` overrides that it met under Beat.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry, Scheduler

from django_bgtasks import background_task, validators
from django_bgtasks.celery import apps
from django_bgtasks.options import DecoratorOptions


def _options(name: str) -> DecoratorOptions:
    # A send is atomic, so it is safe to retry, as when an old worker lacks a deploy's new entry.
    return DecoratorOptions(
        name=name, atomic=True, priority=100, retries=5, backoff=5, keep=timedelta(days=1)
    )


class _Sender(Scheduler):  # type: ignore[misc]
    """Sends one entry, and raises the error that Celery's scheduler would only log."""

    def send(self, entry: ScheduleEntry) -> str | None:
        self._outcome: object = None
        # Sentry's cron monitors hook into this method.
        self.apply_entry(entry)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return getattr(self._outcome, "id", None)

    def apply_async(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._outcome = super().apply_async(*args, **kwargs)
        except Exception as error:
            self._outcome = error


@background_task(**_options("celery.beat.send_entry"))
def send_entry(name: str) -> str | None:
    """Send an entry of `beat_schedule`. Return the id of its Celery task."""
    for app in apps.on_this_broker():
        if given := entries(app).get(name):
            return _Sender(app, lazy=True).send(read_entry(app, name, given))
    raise LookupError(f"This worker's beat_schedule has no entry {name!r}.")


@background_task(**_options("celery.beat.send_task"))
def send_task(name: str, **call: Any) -> str | None:
    """Send an imported call: a `task` with its `args`, `kwargs` and `options`. Return its id."""
    app = apps.main()
    return _Sender(app, lazy=True).send(read_entry(app, name, call))


def entries(app: Celery) -> dict[str, Mapping[str, Any]]:
    """Return `beat_schedule`, with the entry that Beat adds to clean up the result back end."""
    defaults = Scheduler(app, lazy=True)
    defaults.install_default_entries({})
    added = {name: dict(each) for name, each in defaults.schedule.items()}
    return {**added, **app.conf.beat_schedule}


def read_entry(app: Celery, name: str, given: Mapping[str, Any]) -> ScheduleEntry:
    entry = ScheduleEntry(**{**given, "name": name, "app": app})
    # Sending adds to the options and their headers, which belong to the project's settings.
    entry.options = {**entry.options, "headers": dict(entry.options.get("headers") or {})}
    # This is django-celery-beat's name for it.
    if seconds := entry.options.pop("expire_seconds", None):
        entry.options.setdefault("expires", seconds)
    return entry


def schedule_fields(app: Celery, entry: ScheduleEntry) -> dict[str, object]:
    """Return the fields, other than its times and its call, of the schedule for `entry`."""
    options = {"queue_name": _queue(app, entry), "title": entry.task[: validators.NAME_LENGTH]}
    # Or else the ticks that pile up while a queue is not served would all be sent afresh.
    if isinstance(expires := entry.options.get("expires"), int | float) and expires > 0:
        options["expires"] = expires
    # Beat sends on every tick, whatever became of the last one.
    return {"options": options, "overlap": True}


def _queue(app: Celery, entry: ScheduleEntry) -> str:
    """Return the queue that the task goes to, as that is one which some worker serves."""
    task = app.tasks.get(entry.task)
    options = {"queue": getattr(task, "queue", None), **entry.options}
    # A router that fails now fails again as the task is sent, where its traceback is kept.
    with suppress(Exception):
        route = app.amqp.router.route(options, entry.task, entry.args, entry.kwargs, task)
        return str(route["queue"].name)
    return str(app.conf.task_default_queue)
