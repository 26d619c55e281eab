"""Stops the tasks that were revoked while they had no waiting row that could be cancelled."""

from django.db import Error

from django_bgtasks import tracing
from django_bgtasks.exceptions import Snooze, TaskCancelled
from django_bgtasks.models import Task
from django_bgtasks.store import actions
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.celery import records

REVOKED = "The task was revoked before it began."

# The token of the latest claim, and the digests of the ids that were revoked by then.
_latest: tuple[int | None, set[str]] = None, set()


def check(attempt: Attempt, celery_id: str) -> None:
    """Cancel the attempt's task and raise, if it has been revoked. It reads once for a claim."""
    global _latest
    token, digests = _latest
    if token != attempt.claim.token:
        digests = _read_digests()
        _latest = attempt.claim.token, digests
    if digests and records.digest(celery_id) in digests:
        actions.cancel(Task.rows.filter(pk=attempt.id))
        raise TaskCancelled(REVOKED)


def _read_digests() -> set[str]:
    try:
        with tracing.untraced():
            return records.revoked_digests()
    except Error:
        # The task has not begun, so it can wait for the database.
        raise Snooze(1) from None
