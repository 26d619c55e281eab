"""Pauses and resumes a queue, for every worker at once."""

from asgiref.sync import sync_to_async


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


def _set_paused(name: str, paused: bool) -> bool:
    from django_bgtasks.store import queues  # It needs the models to be loaded.

    return queues.set_paused(name, paused)
