"""Changes that the passing of time brings: a wait ends, or a task expires."""

from django_bgtasks.status import Status
from django_bgtasks.store import flow, lock_waits, tables
from django_bgtasks.store.clock import Now
from django_bgtasks.store.outcomes import EXPIRED
from django_bgtasks.store.transactions import transactional


@transactional
def release_due() -> int:
    """Send on a batch of the scheduled tasks whose time has come. Return how many."""
    due = tables.tasks().filter(status=Status.SCHEDULED, run_after__lte=Now())
    rows = flow.lock_first(due.order_by("run_after"))
    flow.send_on(rows)
    return len(rows)


@transactional
def cancel_expired() -> int:
    """Cancel a batch of the tasks that have waited past their expiry. Return how many."""
    expired = tables.tasks().filter(expires_at__lte=Now(), finished_at=None, claim=None)
    rows = flow.lock_first(expired.order_by("expires_at"))
    # On MySQL, a caller's unique enqueue can lock the next key without the row that has it.
    return len(rows) - len(lock_waits.skip_blocked(_expire, rows))


def _expire(rows: list[flow.Locked]) -> None:
    flow.add_errors({row.id: EXPIRED for row in rows})
    flow.end(rows, Status.CANCELLED)
