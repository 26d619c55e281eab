"""Pausing and resuming queues."""

from django_bgtasks import options
from django_bgtasks.db import notify
from django_bgtasks.db.sql import batches
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Queue, Task
from django_bgtasks.status import Status
from django_bgtasks.store import transitions
from django_bgtasks.store.blocking import limits


def set_paused(name: str, paused: bool) -> bool:
    """Return whether that changed anything. Every claim checks the switch."""
    name = options.queue_name(name, "The queue's name")
    changed = _pause(name) if paused else _resume(name)
    notify.wake([notify.ANY_QUEUE])
    return changed


def _pause(name: str) -> bool:
    Queue.objects.bulk_create([Queue(name=name)], ignore_conflicts=True)
    changed = Queue.objects.filter(name=name, paused=False).update(paused=True)
    admitted = Task.rows.filter(queue_name=name, status=Status.READY, limit_key__isnull=False)
    for ids in batches(admitted.values_list("pk", flat=True)):
        _give_up_slots(ids)
    return bool(changed)


@transactional
def _give_up_slots(ids: list[int]) -> None:
    """Hold admitted tasks again, so that tasks of other queues can have their slots."""
    transitions.send_on([row for row in transitions.lock(ids) if row.status == Status.READY])


@transactional
def _resume(name: str) -> bool:
    changed = Queue.objects.filter(name=name, paused=True).update(paused=False)
    if changed:
        limits.nudge_held(queue_name=name)
    return bool(changed)
