"""Writing what running tasks report of their progress."""

from collections.abc import Mapping
from typing import Any

from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Progress
from django_bgtasks.store import transitions
from django_bgtasks.store.attempt import LONGEST_MESSAGE, Attempt, storable

Reading = tuple[float, float | None, str]


@transactional
def write(readings: Mapping[Attempt, Reading]) -> list[Attempt]:
    """Write the progress of each attempt whose claim still holds, and return those attempts."""
    claims = {(row.id, row.claim) for row in transitions.lock([attempt.id for attempt in readings])}
    # An atomic task has given up its claim by succeeding.
    held = [j for j in readings if (j.id, None if j.is_recorded else j.claim.token) in claims]
    rows = [_as_row(attempt, *readings[attempt]) for attempt in held]
    has_target = queue_connection().features.supports_update_conflicts_with_target
    Progress.objects.bulk_create(
        rows,
        update_conflicts=True,
        update_fields=["done", "total", "message", "updated_at"],
        unique_fields=["task"] if has_target else None,
    )
    return held


def _as_row(attempt: Attempt, done: float, total: float | None, message: str) -> Any:
    return Progress(
        task_id=attempt.id,
        done=done,
        total=total,
        message=storable(message, LONGEST_MESSAGE),
        updated_at=Now(),
    )
