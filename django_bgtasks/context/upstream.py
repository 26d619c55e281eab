"""Provides `task.upstream`, the tasks that the running one depends on."""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, overload

from asgiref.sync import sync_to_async

from django_bgtasks.db.sql import among, batches

# Not at run time, as `current_task()` must work before the apps load.
if TYPE_CHECKING:
    from django_bgtasks.models import Task

# Each of them may hold a large result.
_CHUNK = 200


class Upstream(Sequence["Task"]):
    """Lists a task's parents in the order of `depends_on`, and fetches them in chunks."""

    def __init__(self, task_id: int | None) -> None:
        self._task_id = task_id

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> "Iterator[Task]":
        for ids in batches(self._ids, _CHUNK):
            yield from _fetch(ids)

    async def __aiter__(self) -> "AsyncIterator[Task]":
        for ids in batches(await sync_to_async(lambda: self._ids)(), _CHUNK):
            for task in await sync_to_async(_fetch)(ids):
                yield task

    @overload
    def __getitem__(self, index: int) -> "Task": ...

    @overload
    def __getitem__(self, index: slice) -> "list[Task]": ...

    def __getitem__(self, index: int | slice) -> "Task | list[Task]":
        if isinstance(index, slice):
            return _fetch(self._ids[index])
        return _fetch([self._ids[index]])[0]

    @cached_property
    def _ids(self) -> list[int]:
        from django_bgtasks.models import Dependency

        if self._task_id is None:
            return []
        # The join leaves out a parent that someone deleted.
        edges = Dependency.objects.filter(task_id=self._task_id, parent__status__isnull=False)
        return list(edges.order_by("id").values_list("parent_id", flat=True))


def _fetch(ids: list[int]) -> "list[Task]":
    from django_bgtasks.models import Task

    found = {task.pk: task for task in Task.objects.filter(pk__in=among(ids))}
    return [found[task_id] for task_id in ids if task_id in found]
