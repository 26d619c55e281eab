"""Many schedules at once."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from django_bgtasks.db import clock, notify
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models.base import RowQuerySet, action
from django_bgtasks.status import ScheduleStatus

if TYPE_CHECKING:
    from django_bgtasks.models import Schedule


class ScheduleQuerySet(RowQuerySet["Schedule"]):
    """Every way to write goes through the same checks as `save()`."""

    def update(self, **changes: Any) -> int:
        from django_bgtasks.store.schedules import editing

        return editing.change(self, changes)

    def bulk_create(
        self, objs: Iterable["Schedule"], *args: Any, **kwargs: Any
    ) -> list["Schedule"]:
        if kwargs.get("update_conflicts"):
            raise TypeError(
                "update_conflicts would skip a schedule's checks. Use update_or_create."
            )
        rows, now = list(objs), clock.now()
        for row in rows:
            row._revise_new(now)
        super().bulk_create(rows, *args, **kwargs)
        for row in rows:
            row.mark_saved()
        notify.wake([notify.HOUSEKEEPING])
        return rows

    @transactional
    def bulk_update(
        self, objs: Iterable["Schedule"], fields: Iterable[str], batch_size: int | None = None
    ) -> int:
        rows, names = list(objs), list(fields)
        for row in rows:
            row.save(update_fields=names)
        return len(rows)

    @action
    def enable(self) -> int:
        """Switch on those that are off, with no run for the time between. Return how many."""
        return self.filter(status=ScheduleStatus.OFF).update(status=ScheduleStatus.ON)

    @action
    def disable(self) -> int:
        """Switch off. Runs that are already enqueued go ahead. Return how many changed."""
        return self.exclude(status=ScheduleStatus.OFF).update(status=ScheduleStatus.OFF)

    @action
    def run_now(self) -> int:
        """Enqueue an extra run of each, which does not count towards `max_runs`."""
        from django_bgtasks.store.schedules import editing

        return len(editing.run_now(self))

    @action
    async def aenable(self) -> int:
        return await sync_to_async(self.enable)()

    @action
    async def adisable(self) -> int:
        return await sync_to_async(self.disable)()

    @action
    async def arun_now(self) -> int:
        return await sync_to_async(self.run_now)()
