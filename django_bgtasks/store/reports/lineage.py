"""Finds the part of the dependency graph around one task, for the task's page."""

from typing import NamedTuple

from django.db.models import QuerySet

from django_bgtasks.db.sql import among
from django_bgtasks.models import Dependency, Task
from django_bgtasks.status import DependencyState, Status
from django_bgtasks.store.reports.overview import Count

_STEPS = 2
_TASKS_PER_STEP = 5
_COUNT_CAP = 10_000
_UNMET_EXAMINED = 1000
_UNMET = (DependencyState.PENDING, DependencyState.UNCHECKED)


class Lineage(NamedTuple):
    """Holds a few of a task's ancestors and descendants, and counts its direct neighbours."""

    tasks: list[Task]
    # Pairs of a parent's id and its dependant's.
    edges: list[tuple[int, int]]
    parents: Count
    unmet: Count
    dependants: Count
    failed_parent_ids: list[int]

    @property
    def is_partial(self) -> bool:
        return max(self.parents.value, self.dependants.value) > _TASKS_PER_STEP


def around(task_id: int) -> Lineage | None:
    """Return the graph around a task, or None if it has neither dependencies nor dependants."""
    edges = _edges()
    own = edges.filter(task_id=task_id)
    parents, unmet, dependants = (
        Count(count := rows[:_COUNT_CAP].count(), count >= _COUNT_CAP)
        for rows in (own, own.filter(state__in=_UNMET), edges.filter(parent_id=task_id))
    )
    if not parents.value and not dependants.value:
        return None
    awaited = list(
        own.filter(state__in=_UNMET).values_list("parent_id", flat=True)[:_UNMET_EXAMINED]
    )
    statuses = dict(Task.rows.filter(pk__in=among(awaited)).values_list("id", "status"))
    failed = sorted(id for id in statuses if statuses[id] == Status.FAILED)[:_TASKS_PER_STEP]
    ids = {task_id}
    ids |= _walk(task_id, "task_id", "parent_id", first=[*failed, *awaited])
    ids |= _walk(task_id, "parent_id", "task_id", first=[])
    tasks = Task.rows.filter(pk__in=ids).only("name", "title", "status").order_by("id")
    between = edges.filter(task_id__in=ids, parent_id__in=ids).values_list("parent_id", "task_id")
    return Lineage(list(tasks), sorted(set(between)), parents, unmet, dependants, failed)


def _edges() -> QuerySet[Dependency]:
    # A row whose `task_id` is below 1 is a worker's reminder to itself, not a dependency.
    return Dependency.objects.filter(task_id__gte=1)


def _walk(task_id: int, start: str, end: str, first: list[int]) -> set[int]:
    """Follow edges from column `start` to column `end`, preferring the tasks in `first`."""
    found: set[int] = set()
    frontier = [task_id]
    for _ in range(_STEPS):
        edges = _edges().filter(**{f"{start}__in": frontier})
        reached = [*first, *edges.values_list(end, flat=True)[: _TASKS_PER_STEP**2]]
        frontier, first = list(dict.fromkeys(reached))[:_TASKS_PER_STEP], []
        found.update(frontier)
    return found
