"""Makes the changes that time brings: a scheduled task becomes due, or a waiting task expires."""

from django_bgtasks.db.transactions import transactional
from django_bgtasks.status import Status
from django_bgtasks.store import transitions
from django_bgtasks.store.blocking import unique
from django_bgtasks.store.complete import EXPIRED


@transactional
def release_due() -> int:
    """Advance a batch of the scheduled tasks whose time has come. Return how many."""
    tasks = transitions.lock_overdue("run_after", "status = 'scheduled'", index="bgtasks_scheduled")
    transitions.advance(tasks, is_due=True)
    return len(tasks)


@transactional
def cancel_expired() -> int:
    """Cancel a batch of the tasks that have waited past their expiry. Return how many."""
    is_pending = "finished_at IS NULL AND claim IS NULL"
    tasks = transitions.lock_overdue("expires_at", is_pending, index="bgtasks_expiring")
    skipped = unique.with_locked_keys([task.id for task in tasks])
    tasks = [task for task in tasks if task.id not in skipped]
    transitions.add_errors({task.id: EXPIRED for task in tasks})
    transitions.end(tasks, Status.CANCELLED)
    return len(tasks)
