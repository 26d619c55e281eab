"""Writes the progress that running tasks report."""

from collections.abc import Mapping

from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Progress
from django_bgtasks.store import transitions
from django_bgtasks.store.attempt import LONGEST_MESSAGE, Attempt, storable

# How much is done, out of what total, and a message.
Reading = tuple[float, float | None, str]


@transactional
def write(readings: Mapping[Attempt, Reading]) -> list[Attempt]:
    """Write the progress of each attempt whose claim still holds, and return those attempts."""
    claims = {(task.id, task.claim) for task in transitions.lock([each.id for each in readings])}
    written = [
        attempt
        for attempt in readings
        # An atomic task has given up its claim by succeeding.
        if (attempt.id, None if attempt.is_recorded else attempt.claim.token) in claims
    ]
    has_target = queue_connection().features.supports_update_conflicts_with_target
    Progress.objects.bulk_create(
        [_as_row(attempt, *readings[attempt]) for attempt in written],
        update_conflicts=True,
        update_fields=["done", "total", "message", "updated_at"],
        unique_fields=["task"] if has_target else None,
    )
    return written


def _as_row(attempt: Attempt, done: float, total: float | None, message: str) -> Progress:
    return Progress(
        task_id=attempt.id,
        done=done,
        total=total,
        message=storable(message, LONGEST_MESSAGE),
        updated_at=Now(),
    )
