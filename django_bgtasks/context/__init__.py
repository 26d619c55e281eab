"""Provides `current_task()`, through which a task reports progress and resumes after a retry."""

from typing import cast

from django_bgtasks.context.running import TaskContext
from django_bgtasks.store.attempt import Attempt, current_attempt

__all__ = ["TaskContext", "context_of", "current_task"]


def current_task() -> TaskContext:
    """Return the running task. In a plain call, return one that stores nothing."""
    attempt = current_attempt.get()
    return TaskContext(None) if attempt is None else context_of(attempt)


def context_of(attempt: Attempt) -> TaskContext:
    """Return an attempt's context, which is made on first use."""
    if attempt.context is None:
        attempt.context = TaskContext(attempt)
    return cast(TaskContext, attempt.context)
