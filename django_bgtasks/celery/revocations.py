"""Stops the tasks that were revoked while they had no waiting row that could be cancelled."""

import math
from typing import NamedTuple

from django.db import Error

from django_bgtasks import tracing
from django_bgtasks.celery.messages import Request
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.exceptions import Snooze, TaskCancelled
from django_bgtasks.models import Task
from django_bgtasks.store import actions
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.celery import records

REVOKED = "The task was revoked before it began."
_LONGEST_REUSE = 0.05


class Reading(NamedTuple):
    """Holds the digests of the revoked ids, as they were read for one claim."""

    digests: set[str]
    token: int | None = None
    at: float = -math.inf

    def serves(self, attempt: Attempt, request: Request) -> bool:
        if self.token == attempt.claim.token:
            return True
        # Only a real worker sets this. A test must not depend on how fast it runs.
        if attempt.begun_index is None or request["eta"]:
            return False
        # If the task was already waiting, a later revocation would have cancelled its row.
        return real_monotonic() - self.at < min(-attempt.due_in, _LONGEST_REUSE)


_latest = Reading(set())


def check(attempt: Attempt, request: Request) -> None:
    """Cancel the attempt's task and raise, if it has been revoked."""
    global _latest
    reading = _latest
    if not reading.serves(attempt, request):
        reading = _latest = _read(attempt)
    if reading.digests and records.digest(request["id"]) in reading.digests:
        actions.cancel(Task.rows.filter(pk=attempt.id))
        raise TaskCancelled(REVOKED)


def _read(attempt: Attempt) -> Reading:
    began = real_monotonic()
    try:
        with tracing.untraced():
            return Reading(records.revoked_digests(), attempt.claim.token, began)
    except Error:
        # The task has not begun, so it can wait for the database.
        raise Snooze(1) from None
