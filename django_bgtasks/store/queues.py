"""Pauses and resumes queues. Every claim checks that its queue is not paused."""

from django_bgtasks import validators
from django_bgtasks.db import notify
from django_bgtasks.db.sql import batches
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Queue, Task
from django_bgtasks.status import Status
from django_bgtasks.store import transitions
from django_bgtasks.store.blocking import limits


def set_paused(name: str, paused: bool) -> bool:
    """Pause or resume a queue. Return whether that changed anything."""
    name = validators.queue_name(name, "The queue's name")
    changed = _pause(name) if paused else _resume(name)
    notify.wake([notify.ANY_QUEUE])
    return changed


def _pause(name: str) -> bool:
    Queue.objects.bulk_create([Queue(name=name)], ignore_conflicts=True)
    changed = Queue.objects.filter(name=name, paused=False).update(paused=True)
    admitted = Task.rows.filter(queue_name=name, status=Status.READY, limit_key__isnull=False)
    for ids in batches(admitted.values_list("pk", flat=True)):
        free_slots(ids)
    return bool(changed)


@transactional
def free_slots(ids: list[int]) -> None:
    """Block admitted tasks again if their queue is paused, so that others can have their slots."""
    paused = set(Queue.objects.filter(paused=True).values_list("name", flat=True))
    ready = [task for task in transitions.lock(ids) if task.status == Status.READY]
    transitions.advance([task for task in ready if task.queue_name in paused], is_due=True)


@transactional
def _resume(name: str) -> bool:
    changed = Queue.objects.filter(name=name, paused=True).update(paused=False)
    if changed:
        limits.request_for_blocked(queue_name=name)
    return bool(changed)
