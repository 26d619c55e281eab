"""Gives each Celery task a `Definition`, so that the rest of the queue sees an ordinary task."""

import inspect
import math
import sys
from collections.abc import Mapping
from functools import wraps
from typing import Any

import celery
from celery.utils.time import rate as per_second

from django_bgtasks import registry
from django_bgtasks.celery import attempts, messages
from django_bgtasks.scheduling.durations import Rate
from django_bgtasks.store.calls import EnqueueOptions, StoredOptions
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask


class CeleryDefinition(Definition):
    """Describes a Celery task. Its options come from the task and its app, never from `BGTASKS`."""

    def __init__(self, task: celery.Task) -> None:
        self.celery_task = task
        conf, run = task.app.conf, task.run
        caller = attempts.Caller(task, self)

        @wraps(run, updated=())
        def body(*args: object, **kwargs: object) -> object:
            return caller.call(args, kwargs)

        def stand_in(*args: object, **kwargs: object) -> None:
            """Has the task's name and signature, for Celery takes callables that we would not."""

        stand_in.__module__, stand_in.__qualname__ = type(task).__module__, type(task).__name__
        stand_in.__doc__ = task.__doc__
        vars(stand_in)["__signature__"] = inspect.signature(run)
        given = {
            "name": task.name,
            "queue_name": getattr(task, "queue", None) or conf.task_default_queue,
            "priority": 0,
            "retries": 0,
            "retry_on_false": False,
            "timeout": task.time_limit or conf.task_time_limit or None,
            "on_crash": "retry" if task.acks_late else "fail",
        }
        given["queue_name"] = getattr(given["queue_name"], "name", given["queue_name"])
        super().__init__(stand_in, given, body)
        if not conf.worker_disable_rate_limits and (rate := per_second(task.rate_limit)):
            # Celery spreads the starts out, so "100/m" allows no burst of a hundred.
            starts = math.ceil(rate)
            self.declared["rate"], self.is_rated = (Rate(starts, starts / rate),), True
            self.forget_resolved()
        self.task = BackgroundTask(self, {})

    def enqueue_options(
        self, using: Mapping[str, Any], hook_of: tuple[str, ...] = ()
    ) -> EnqueueOptions:
        """Mark the calls that come from a schedule, the admin or the API as Celery's too."""
        return super().enqueue_options(using, hook_of).with_stored(message=messages.NO_MESSAGE)

    def retries_for(self, stored: StoredOptions) -> int:
        """Allow a retry only when the task has asked Celery for one, as Celery counts them."""
        run = attempts.current()
        return sys.maxsize if run is not None and run.is_retrying else 0


def declare(task: celery.Task) -> Definition:
    """Register a Celery task, unless that is done. Return its definition."""
    known = registry.by_name.get(task.name)
    if isinstance(known, CeleryDefinition):
        if known.celery_task is task:
            return known
        # In Celery too, the last task of a name is the one that runs.
        del registry.by_name[task.name]
    registry.register(definition := CeleryDefinition(task))
    return definition
