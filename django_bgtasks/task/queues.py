"""Pausing and resuming a queue, for every worker at once."""

from asgiref.sync import sync_to_async


def pause_queue(name: str) -> bool:
    """Start no more of the queue's tasks. Return False if it was paused already."""
    from django_bgtasks.store import queues

    return queues.set_paused(name, True)


def resume_queue(name: str) -> bool:
    """Return False if the queue was not paused."""
    from django_bgtasks.store import queues

    return queues.set_paused(name, False)


async def apause_queue(name: str) -> bool:
    return await sync_to_async(pause_queue)(name)


async def aresume_queue(name: str) -> bool:
    return await sync_to_async(resume_queue)(name)
