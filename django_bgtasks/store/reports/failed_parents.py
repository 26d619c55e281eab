"""Finds out whether a waiting task is held up by a failure, for its progress bar."""

from django_bgtasks.db.sql import among
from django_bgtasks.models import Dependency
from django_bgtasks.status import DependencyState, Status
from django_bgtasks.store.calls import StoredOptions

# A bar asks again and again, so a huge workflow is searched only in part.
_GENERATIONS = 20
_EDGES_PER_GENERATION = 1000


def waits_for_failed_task(task_id: int) -> bool:
    """Return whether the task needs, however indirectly, the success of one that has failed."""
    unmet = Dependency.objects.filter(
        state__in=[DependencyState.PENDING, DependencyState.UNCHECKED]
    )
    waiting = {task_id}
    for _ in range(_GENERATIONS):
        edges = unmet.filter(task_id__in=among(waiting))
        found = edges.values_list("parent_id", "parent__status", "task__terms")
        waiting = set()
        for parent_id, status, stored in found[:_EDGES_PER_GENERATION]:
            if status == Status.FAILED and not StoredOptions.decode(stored).even_if_failed:
                return True
            if status == Status.WAITING:
                waiting.add(parent_id)
        if not waiting:
            break
    return False
