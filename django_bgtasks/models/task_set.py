"""Many tasks at once."""

from typing import TYPE_CHECKING, Any, Self

from asgiref.sync import sync_to_async
from django.db import models

from django_bgtasks import options
from django_bgtasks.models.base import RowQuerySet, action

if TYPE_CHECKING:
    from django_bgtasks.models import Task  # noqa: F401


class TaskQuerySet(RowQuerySet["Task"]):
    def for_ref(self, ref: models.Model | str) -> Self:
        """Return the tasks enqueued with `using(ref=ref)`."""
        return self.filter(ref=options.ref(ref))

    def update(self, **changes: Any) -> int:
        from django_bgtasks.store import actions

        return actions.update(self, changes)

    @action
    def retry(self) -> int:
        """Start the failed and cancelled tasks afresh. Return how many changed."""
        from django_bgtasks.store import actions

        return actions.retry(self)

    @action
    def cancel(self) -> int:
        """Cancel the tasks that have not succeeded. Return how many changed."""
        from django_bgtasks.store import actions

        return actions.cancel(self)

    @action
    def run_now(self) -> int:
        """End the wait of the scheduled tasks. Return how many changed."""
        from django_bgtasks.store import actions

        return actions.run_now(self)

    @action
    def delete(self) -> tuple[int, dict[str, int]]:
        """Delete the tasks that are not running, and cancel what still waits for them."""
        from django_bgtasks.store import actions

        count = actions.delete(self)
        return count, {self.model._meta.label: count}

    @action
    async def aretry(self) -> int:
        return await sync_to_async(self.retry)()

    @action
    async def acancel(self) -> int:
        return await sync_to_async(self.cancel)()

    @action
    async def arun_now(self) -> int:
        return await sync_to_async(self.run_now)()
