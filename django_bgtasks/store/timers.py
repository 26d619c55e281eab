"""Changes that the passing of time brings: a wait ends, or a task expires."""

from django_bgtasks.status import Status
from django_bgtasks.store import flow, tables, twins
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
    contested = twins.with_locked_keys([row.id for row in rows])
    rows = [row for row in rows if row.id not in contested]
    flow.add_errors({row.id: EXPIRED for row in rows})
    flow.end(rows, Status.CANCELLED)
    return len(rows)
