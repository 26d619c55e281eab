"""Defines the exceptions that tasks raise to steer the queue, and that the queue raises."""

from datetime import timedelta

from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.scheduling.waits import WaitRequest


class Retry(Exception):
    """Raise this to spend a retry, whatever `retry_on` says."""

    def __init__(self, delay: float | timedelta | None = None) -> None:
        self.delay = None if delay is None else to_seconds(delay, "Retry's delay")
        super().__init__(delay)

    def __str__(self) -> str:
        return "The task asked to be retried."


class Fail(Exception):
    """Raise this to fail the task for good. It is logged without a traceback."""


class Unresumable(Fail):
    """A checkpoint, step or loop was used in a way that a later attempt could not resume from."""


class Snooze(Exception):
    """Raise this to run the task again after `delay`, without spending a retry."""

    def __init__(self, delay: float | timedelta) -> None:
        self.delay = to_seconds(delay, "Snooze's delay")
        super().__init__(delay)


class Interruption(BaseException):
    """Ends a running task from outside. `except Exception` does not swallow it."""


class TaskTimeout(Interruption):
    """The attempt outlasted its `timeout`."""


class TaskCancelled(Interruption):
    """Someone called `cancel()` on the running task."""


class WorkerStopped(Interruption):
    """The worker's grace period ended. The task is requeued without spending a retry."""


class ClaimLost(Interruption):
    """The task is no longer this worker's, so this attempt can write nothing to it."""


class AmbiguousLoop(Interruption):
    """A loop may have skipped items, so the task starts again without spending a retry."""


class Suspended(Interruption):
    """The task sleeps or waits for a value, so this attempt ends. It spends no retry."""

    def __init__(self, wait: WaitRequest) -> None:
        super().__init__(wait)
        self.wait = wait

    def __str__(self) -> str:
        return f"The task {self.wait.activity}."


class Unstorable(TypeError, ValueError):
    """A value cannot be stored so that it comes back unchanged."""

    argument: int | str | None = None


class Undecodable(ValueError):
    """A stored value cannot be rebuilt, for example because its model instance was deleted."""


class InvalidOption(TypeError, ValueError):
    """An option's name, type or value is wrong."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class UnknownTask(LookupError):
    """No function is registered under a name."""
