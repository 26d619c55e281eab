"""Hands prepared calls to the store, which is imported late as it needs the models."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from django_bgtasks.store.calls import Call

if TYPE_CHECKING:
    from django_bgtasks.models import Task


def enqueue_one(call: Call) -> "Task":
    from django_bgtasks.store import enqueue

    return enqueue.enqueue(call)


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    from django_bgtasks.store import enqueue

    return enqueue.enqueue_many(calls)
