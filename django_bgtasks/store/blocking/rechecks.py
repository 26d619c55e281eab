"""Has the dependencies on a task checked again, now that the task has ended.

That means setting their state back to unchecked. A caller's transaction may have locked one, and
may yet roll back. No worker waits for that: the task gets a reminder, and housekeeping tries again.
"""

from collections.abc import Collection

from django_bgtasks.db import notify
from django_bgtasks.db.sql import among, delete_by_id, fetch
from django_bgtasks.db.transactions import for_update, locking
from django_bgtasks.models import Dependency
from django_bgtasks.status import DependencyState

# A reminder is a `Dependency` row whose dependant has this id, which no task has. It is inserted
# unchecked, which wakes housekeeping, but is found by this id alone: during a rolling deploy, an
# older worker may take it for a real dependency and change its state.
REMINDER = -1


def request(parent_ids: Collection[int]) -> None:
    """Have the pending dependencies on these tasks checked again."""
    if parent_ids:
        add_reminders(_uncheck(parent_ids))
        notify.wake([notify.HOUSEKEEPING])


def add_reminders(parent_ids: Collection[int]) -> None:
    """Leave it to housekeeping to find the pending dependencies on these tasks."""
    Dependency.objects.bulk_create(Dependency(task_id=REMINDER, parent_id=pk) for pk in parent_ids)


def follow_reminders() -> int:
    """Act on the reminders, and delete those that are done with. Return how many were."""
    # There is rarely one, and the ORM would take longer to build this query than it takes to run.
    sql = f"SELECT id, parent_id FROM bgtasks_dependency WHERE task_id = {REMINDER}"
    if not (parents := dict(fetch(f"{sql} {for_update(skip_locked=True)}"))):
        return 0
    still_locked = _uncheck(set(parents.values()))
    done = [pk for pk, parent_id in parents.items() if parent_id not in still_locked]
    return delete_by_id("bgtasks_dependency", done)


def _uncheck(parent_ids: Collection[int]) -> set[int]:
    """Set the pending dependencies on these tasks to unchecked. Return the tasks with any left."""
    pending = Dependency.objects.filter(
        parent_id__in=among(parent_ids), state=DependencyState.PENDING
    )
    if free := list(locking(pending).values_list("pk", flat=True)):
        Dependency.objects.filter(pk__in=among(free)).update(state=DependencyState.UNCHECKED)
    return set(pending.values_list("parent_id", flat=True).distinct())
