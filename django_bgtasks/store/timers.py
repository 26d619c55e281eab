"""Changes that the passing of time brings: a wait ends, or a task expires."""

from typing import Any

from django.db.models import QuerySet

from django_bgtasks.status import Status
from django_bgtasks.store import flow, tables
from django_bgtasks.store.clock import Now
from django_bgtasks.store.outcomes import EXPIRED
from django_bgtasks.store.transactions import BATCH, locking, transactional


@transactional
def release_due() -> int:
    """Send on a batch of the scheduled tasks whose time has come. Return how many."""
    due = tables.tasks().filter(status=Status.SCHEDULED, run_after__lte=Now())
    rows = _lock_first(due.order_by("run_after"))
    flow.send_on(rows)
    return len(rows)


@transactional
def cancel_expired() -> int:
    """Cancel a batch of the tasks that have waited past their expiry. Return how many."""
    expired = tables.tasks().filter(expires_at__lte=Now(), finished_at=None, claim=None)
    rows = _lock_first(expired.order_by("expires_at"))
    flow.add_errors({row.id: EXPIRED for row in rows})
    flow.end(rows, Status.CANCELLED)
    return len(rows)


def _lock_first(tasks: "QuerySet[Any]") -> list[flow.Locked]:
    return flow.lock(list(locking(tasks).values_list("pk", flat=True)[:BATCH]))
