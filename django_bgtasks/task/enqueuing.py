"""Hands prepared calls to the store, which is imported late as it needs the models."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

from django_bgtasks.conf import settings
from django_bgtasks.store import eager
from django_bgtasks.store.calls import Call

if TYPE_CHECKING:
    from django_bgtasks.models import Task


@cache
def _load_enqueue() -> Callable[[Call], "Task"]:
    # An import statement in each call would take as long as encoding its arguments.
    from django_bgtasks.store import enqueue

    return enqueue.enqueue


def enqueue_one(call: Call) -> "Task":
    task = _load_enqueue()(call)
    if settings.EAGER:
        eager.run([task.pk])
        task.refresh_from_db()
    return task


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    from django_bgtasks.store import enqueue

    ids = enqueue.enqueue_many(calls)
    if settings.EAGER and ids:
        eager.run(ids)
    return ids
