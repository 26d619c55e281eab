"""Changes that the passing of time brings: a wait ends, or a task expires."""

from django_bgtasks.db.fields import Now
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store import transitions
from django_bgtasks.store.blocking import unique
from django_bgtasks.store.complete import EXPIRED


@transactional
def release_due() -> int:
    """Send on a batch of the scheduled tasks whose time has come. Return how many."""
    due = Task.rows.filter(status=Status.SCHEDULED, run_after__lte=Now())
    rows = transitions.lock_first(due.order_by("run_after"))
    transitions.send_on(rows)
    return len(rows)


@transactional
def cancel_expired() -> int:
    """Cancel a batch of the tasks that have waited past their expiry. Return how many."""
    expired = Task.rows.filter(expires_at__lte=Now(), finished_at=None, claim=None)
    rows = transitions.lock_first(expired.order_by("expires_at"))
    contested = unique.with_locked_keys([row.id for row in rows])
    rows = [row for row in rows if row.id not in contested]
    transitions.add_errors({row.id: EXPIRED for row in rows})
    transitions.end(rows, Status.CANCELLED)
    return len(rows)
