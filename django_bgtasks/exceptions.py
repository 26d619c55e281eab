"""What tasks raise to steer the queue, and what the queue raises at its callers."""

from datetime import timedelta

from django_bgtasks.scheduling.durations import to_seconds


class Retry(Exception):
    """A passing fault: spend a retry, whatever `retry_on` says."""

    def __init__(self, delay: float | timedelta | None = None) -> None:
        self.delay = None if delay is None else to_seconds(delay, "Retry's delay")
        super().__init__(delay)

    def __str__(self) -> str:
        return "The task asked to be retried."


class Fail(Exception):
    """An expected, final failure, logged without a traceback."""


class Unresumable(Fail):
    """A checkpoint, step or loop used in a way that a later attempt could not resume from."""


class Snooze(Exception):
    """Run again after `delay`, spending nothing."""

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
    """The worker's grace period ended. The task goes back, spending nothing."""


class ClaimLost(Interruption):
    """The task is no longer this worker's, so this attempt can write nothing to it."""


class Unstorable(TypeError, ValueError):
    """A value that cannot be stored and come back as it went in."""

    argument: int | str | None = None


class Undecodable(ValueError):
    """A stored value that cannot be rebuilt, such as a model instance that is gone."""


class InvalidOption(TypeError, ValueError):
    """An option whose name, type or value is wrong."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class UnknownTask(LookupError):
    """No function is registered under a name."""
