"""Decides which status a task gets next. Nothing here touches the database."""

from django_bgtasks.conf import settings
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.attempt import ISOLATE_AFTER, Outcome, Verdict


def before_start(
    *, has_parents: bool = False, is_due: bool, is_limited: bool
) -> tuple[Status, WaitingFor | None]:
    """Return the status of a task that has yet to run, and what blocks it.

    A task waits for the tasks that it depends on, then for its time, then for its limits.
    """
    if has_parents:
        return Status.WAITING, WaitingFor.TASKS
    if not is_due:
        return Status.SCHEDULED, None
    if is_limited:
        return Status.WAITING, WaitingFor.LIMIT
    return Status.READY, None


def after_attempt(
    outcome: Outcome,
    *,
    cancel_requested: bool,
    fail_on_crash: bool,
    earlier_crashes: int,
    seconds_unknown: float,
) -> Status:
    """Return the status that an attempt's outcome leads to.

    The worker has already chosen between a retry and a failure, from the task's retry options.
    A task that this makes ready still has to pass its limits: see `before_start`.
    """
    match outcome.verdict:
        case Verdict.SUCCEEDED:
            return Status.SUCCEEDED
        case _ if cancel_requested:
            return Status.CANCELLED
        case Verdict.SNOOZED if outcome.wait is not None:
            return Status.WAITING
        case Verdict.EXPIRED:
            return Status.CANCELLED
        case Verdict.FAILED:
            return Status.FAILED
        case Verdict.INTERRUPTED | Verdict.CRASHED if fail_on_crash:
            return Status.FAILED
        case Verdict.CRASHED if earlier_crashes >= ISOLATE_AFTER:
            return Status.FAILED
        case Verdict.UNKNOWN:
            # This worker has no task of that name, but one with newer code may have.
            return Status.FAILED if seconds_unknown >= settings.UNKNOWN_AFTER else Status.SCHEDULED
        case _:
            # A retry, a snooze, or an attempt that was cut short or never began.
            return Status.SCHEDULED if outcome.delay else Status.READY
