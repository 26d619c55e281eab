"""Provides a background task queue that lives in the Django project's own database."""

from typing import TYPE_CHECKING

from django_bgtasks.codec import register_type
from django_bgtasks.context import current_task
from django_bgtasks.exceptions import Fail, Retry, Snooze, TaskCancelled, TaskTimeout
from django_bgtasks.status import Priority, Status
from django_bgtasks.task.decorator import aenqueue_many, background_task, enqueue_many, get_task
from django_bgtasks.task.queues import (
    ais_queue_served,
    apause_queue,
    aresume_queue,
    is_queue_served,
    pause_queue,
    resume_queue,
)
from django_bgtasks.task.wrapper import BackgroundTask

if TYPE_CHECKING:
    from django_bgtasks.worker.embedded import Worker
    from django_bgtasks.worker.pollers import poller

__all__ = [
    "BackgroundTask",
    "Fail",
    "Priority",
    "Retry",
    "Snooze",
    "Status",
    "TaskCancelled",
    "TaskTimeout",
    "Worker",
    "aenqueue_many",
    "ais_queue_served",
    "apause_queue",
    "aresume_queue",
    "background_task",
    "current_task",
    "enqueue_many",
    "get_task",
    "is_queue_served",
    "pause_queue",
    "poller",
    "register_type",
    "resume_queue",
]


def __getattr__(name: str) -> object:
    # Most processes only enqueue, and need not load the worker.
    if name == "Worker":
        from django_bgtasks.worker.embedded import Worker

        return Worker
    if name == "poller":
        from django_bgtasks.worker.pollers import poller

        return poller
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
