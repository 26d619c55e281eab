"""Decides which status a task gets next. Nothing here touches the database."""

from django_bgtasks.status import Status, WaitingFor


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
