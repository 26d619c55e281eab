"""Pauses and resumes a queue, for every worker at once, and says whether any serves it."""

from asgiref.sync import sync_to_async

from django_bgtasks import validators


def pause_queue(name: str) -> bool:
    """Start no more of the queue's tasks. Return False if it was paused already."""
    return _set_paused(name, True)


def resume_queue(name: str) -> bool:
    """Let the queue's tasks start again. Return False if it was not paused."""
    return _set_paused(name, False)


async def apause_queue(name: str) -> bool:
    return await sync_to_async(pause_queue)(name)


async def aresume_queue(name: str) -> bool:
    return await sync_to_async(resume_queue)(name)


def is_queue_served(name: str) -> bool:
    """Return whether a live worker takes tasks from the queue, or would if it were not paused."""
    from django_bgtasks.store.reports import overview  # It needs the models to be loaded.

    name = validators.queue_name(name, "The queue's name")
    return any(each.serves(name) and not each.process.is_stalled for each in overview.processes())


async def ais_queue_served(name: str) -> bool:
    return await sync_to_async(is_queue_served)(name)


def _set_paused(name: str, paused: bool) -> bool:
    from django_bgtasks.store import queues  # It needs the models to be loaded.

    return queues.set_paused(name, paused)
