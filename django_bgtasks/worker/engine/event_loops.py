"""Unmarks an event loop that a task has left marked as running on its thread.

Playwright's sync API leaves one until it is stopped, and Django then refuses every query there.
"""

import asyncio
from functools import partial
from typing import Any

# asyncio exports `_get_running_loop` and `_set_running_loop` for those who run loops of their
# own. It has no other way to unmark one.
running = asyncio._get_running_loop


def restore(usual: asyncio.AbstractEventLoop | None) -> None:
    """Mark `usual` as this thread's loop, until the one that is marked now is used again."""
    left: Any = running()
    if left is not None:
        # A later task may use the same browser. Each of Playwright's calls begins with this.
        left.create_task = partial(_mark_and_create_task, left)
    asyncio._set_running_loop(usual)


def _mark_and_create_task(loop: asyncio.AbstractEventLoop, *args: Any, **kwargs: Any) -> object:
    del loop.create_task
    asyncio._set_running_loop(loop)
    return loop.create_task(*args, **kwargs)
