"""Lets a test run the tasks that it has enqueued."""

from collections.abc import Iterable

from asgiref.sync import sync_to_async

MAX_ATTEMPTS = 1000


def run_tasks(
    *,
    queues: str | Iterable[str] | None = None,
    delayed: bool = False,
    raise_failures: bool = False,
    max_attempts: int = MAX_ATTEMPTS,
) -> int:
    """Run tasks, one at a time, until none is due. Return how many attempts that took.

    `delayed` skips the waits for delays, retries, rates, sleeps and timeouts of `wait_for()`.
    `raise_failures` raises the exception of the first task that fails for good. `max_attempts` is
    how many are allowed beyond one for each task that is already there.
    """
    # Imported here, so that a conftest.py can import this package before Django is set up.
    from django_bgtasks.testing.inline_worker import drain

    return drain(queues, delayed, raise_failures, max_attempts)


async def arun_tasks(
    *,
    queues: str | Iterable[str] | None = None,
    delayed: bool = False,
    raise_failures: bool = False,
    max_attempts: int = MAX_ATTEMPTS,
) -> int:
    """Do what `run_tasks` does, from an async test."""
    return await sync_to_async(run_tasks)(
        queues=queues, delayed=delayed, raise_failures=raise_failures, max_attempts=max_attempts
    )
