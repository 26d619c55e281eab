"""Hands prepared calls to the store, which is imported late as it needs the models."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from django.core.exceptions import AppRegistryNotReady

from django_bgtasks.conf import settings
from django_bgtasks.store.calls import Call

if TYPE_CHECKING:
    from django_bgtasks.models import Task


def run_eagerly(ids: list[int]) -> None:
    """Run new tasks. That takes the worker's code, a layer above, so `testing` replaces this."""
    raise AppRegistryNotReady("With EAGER, a task can be enqueued only once the apps are ready.")


def enqueue_one(call: Call) -> "Task":
    from django_bgtasks.store import enqueue

    task = enqueue.enqueue(call)
    if settings.EAGER:
        run_eagerly([task.pk])
        task.refresh_from_db()
    return task


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    from django_bgtasks.store import enqueue

    ids = enqueue.enqueue_many(calls)
    if settings.EAGER and ids:
        run_eagerly(ids)
    return ids
