"""Hands prepared calls to the store, which is imported late as it needs the models."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from django_bgtasks.conf import settings
from django_bgtasks.store import eager
from django_bgtasks.store.calls import Call

if TYPE_CHECKING:
    from django_bgtasks.models import Task


def enqueue_one(call: Call) -> "Task":
    from django_bgtasks.store import enqueue

    task = enqueue.enqueue(call)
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
