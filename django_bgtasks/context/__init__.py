"""Provides `current_task()`, through which a task reports progress and resumes after a retry."""

from typing import TYPE_CHECKING

from django_bgtasks.store.attempt import Attempt, current_attempt

if TYPE_CHECKING:
    from django_bgtasks.context.running import TaskContext

__all__ = ["context_of", "current_task"]


def current_task() -> "TaskContext":
    """Return the running task. In a plain call, return one that stores nothing."""
    return context_of(current_attempt.get())


def context_of(attempt: Attempt | None) -> "TaskContext":
    """Return an attempt's context, which is made on first use."""
    known: TaskContext | None = None if attempt is None else attempt.context
    if known is not None:
        return known
    # The rest of this package imports the models, which importing django_bgtasks must not.
    from django_bgtasks.context import running

    context = running.TaskContext(attempt)
    if attempt is not None:
        attempt.context = context
    return context
