"""A call to a task function, and all that became of it."""

import asyncio
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Self

from asgiref.sync import sync_to_async
from django.db import models
from django.db.transaction import TransactionManagementError
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec, options
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import InstantField
from django_bgtasks.models.base import RowQuerySet, SharedRow, action
from django_bgtasks.models.task_indexes import TASK_INDEXES
from django_bgtasks.models.task_set import TaskQuerySet
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.status import ENDED, Status, WaitingFor

if TYPE_CHECKING:
    from django_bgtasks.models.history import Progress, TaskError


class Task(SharedRow):
    # Unused columns are NULL, not empty, as that makes each of a row's three versions smaller.
    id = models.BigAutoField(primary_key=True)
    created_at = InstantField(_("created"))
    run_after = InstantField(_("due"))
    keep = models.FloatField(_("seconds to keep"))
    attempts = models.IntegerField(_("attempts"), db_default=0)
    # What counts against `retries` and the crash limit. A checkpoint or `retry()` resets both.
    failures = models.IntegerField(_("failures"), db_default=0)
    crashes = models.SmallIntegerField(_("crashes"), db_default=0)
    priority = models.SmallIntegerField(_("priority"), db_default=0)
    # Minus the priority. One ascending index then gives the order on every database.
    claim_order = models.SmallIntegerField(db_default=0)
    # Claimed only for a free thread: it is limited, may not crash, or has crashed.
    never_prefetch = models.BooleanField(db_default=False)
    has_dependants = models.BooleanField(db_default=False)
    cancel_requested = models.BooleanField(_("cancel requested"), db_default=False)
    status = models.CharField(_("status"), max_length=9, choices=Status)
    name = models.CharField(_("name"), max_length=options.NAME_LENGTH)
    queue_name = models.CharField(_("queue"), max_length=options.QUEUE_NAME_LENGTH)
    payload = models.TextField()
    started_at = InstantField(_("started"), null=True)
    worker_id = models.BigIntegerField(_("worker"), null=True)
    # The token of the claim. NULL unless the task is running.
    claim = models.BigIntegerField(null=True)
    finished_at = InstantField(_("finished"), null=True)
    prune_at = InstantField(_("kept until"), null=True)
    encoded_result = models.TextField(null=True)
    terms = models.TextField(null=True)
    expires_at = InstantField(_("expires"), null=True)
    unknown_since = InstantField(null=True)
    waiting_for = models.CharField(_("waiting for"), max_length=5, choices=WaitingFor, null=True)
    unique_key = models.CharField(max_length=64, null=True)
    limit_key = models.CharField(_("limit key"), max_length=255, null=True)
    error_type = models.CharField(_("last error"), max_length=200, null=True)
    title = models.CharField(_("title"), max_length=options.NAME_LENGTH, null=True)
    description = models.TextField(_("description"), null=True)
    ref = models.CharField(_("reference"), max_length=options.NAME_LENGTH, null=True)
    schedule = models.ForeignKey(
        "Schedule",
        models.DO_NOTHING,
        verbose_name=_("schedule"),
        related_name="tasks",
        null=True,
        db_constraint=False,
        db_index=False,
    )

    objects: ClassVar[Any] = TaskQuerySet.as_manager()
    # For the store alone: its `update()` and `delete()` are Django's own, with no checks.
    rows: ClassVar[models.Manager[Self]] = RowQuerySet.as_manager()

    class Meta(SharedRow.Meta):
        db_table = "bgtasks_task"
        verbose_name = _("task")
        verbose_name_plural = _("tasks")
        permissions = [("retry_task", "Can retry task"), ("cancel_task", "Can cancel task")]
        indexes = TASK_INDEXES

    def __str__(self) -> str:
        return f"{self.title or self.name} #{self.pk}"

    def save(self, **kwargs: Any) -> None:
        """Save a new title, description, ref, priority or queue, and nothing that is stale."""
        from django_bgtasks.store import actions

        if self._state.adding:
            raise TypeError("Tasks are made with `some_task.enqueue(...)`, not with save().")
        only = kwargs.get("update_fields")
        changes = {k: v for k, v in self.changes().items() if only is None or k in only}
        actions.edit(self.pk, changes)
        self.mark_saved(changes)

    @action
    def delete(self, *args: Any, **kwargs: Any) -> tuple[int, dict[str, int]]:
        return self._as_queryset().delete()

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(codec.decode_call(self.payload)[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return codec.decode_call(self.payload)[1]

    @property
    def result(self) -> Any:
        return None if self.encoded_result is None else codec.decode(self.encoded_result)

    @property
    def error(self) -> "TaskError | None":
        """The last error. `errors` has a row for each."""
        return self.errors.last() if self.error_type else None

    @property
    def progress(self) -> "Progress | None":
        return getattr(self, "progress_row", None)

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @action
    def retry(self) -> bool:
        """Start afresh, if failed or cancelled. Return whether that changed anything."""
        from django_bgtasks.store import actions

        return self._apply(actions.retry)

    @action
    def cancel(self) -> bool:
        """Cancel, or ask a running task to stop. Return whether that changed anything."""
        from django_bgtasks.store import actions

        return self._apply(actions.cancel)

    @action
    def run_now(self) -> bool:
        """End a scheduled task's wait. Return whether that changed anything."""
        from django_bgtasks.store import actions

        return self._apply(actions.run_now)

    @action
    def join(self, timeout: float | timedelta | None = None) -> Self:
        """Wait until the task ends and return it, refreshed. Else raise `TimeoutError`."""
        for pause in self._pauses(timeout):
            time.sleep(pause)
            if self._refresh_if_ended():
                break
        return self

    @action
    async def aretry(self) -> bool:
        return await sync_to_async(self.retry)()

    @action
    async def acancel(self) -> bool:
        return await sync_to_async(self.cancel)()

    @action
    async def arun_now(self) -> bool:
        return await sync_to_async(self.run_now)()

    @action
    async def ajoin(self, timeout: float | timedelta | None = None) -> Self:
        for pause in self._pauses(timeout):
            await asyncio.sleep(pause)
            if await sync_to_async(self._refresh_if_ended)():
                break
        return self

    async def aerror(self) -> "TaskError | None":
        return await sync_to_async(lambda: self.error)()

    async def aprogress(self) -> "Progress | None":
        return await sync_to_async(lambda: self.progress)()

    def _as_queryset(self) -> TaskQuerySet:
        return TaskQuerySet(type(self)).filter(pk=self.pk)

    def _apply(self, change: Callable[[TaskQuerySet], int]) -> bool:
        changed = change(self._as_queryset())
        self.refresh_from_db()
        return bool(changed)

    def _pauses(self, timeout: float | timedelta | None) -> Iterator[float]:
        seconds = float("inf") if timeout is None else to_seconds(timeout, "timeout")
        deadline = time.monotonic() + seconds
        sleep = IdleSleep(0.002, 0.1)
        yield 0
        while (left := deadline - time.monotonic()) > 0:
            yield min(sleep.next(), left)
        raise TimeoutError(f"{self} did not end within {seconds:g} s. Is a worker running?")

    def _refresh_if_ended(self) -> bool:
        if self._as_queryset().values_list("status", flat=True).get() in ENDED:
            self.refresh_from_db()
            return self.has_ended
        if not queue_connection().get_autocommit():
            raise TransactionManagementError(
                "join() cannot wait inside a transaction, as no worker sees a task before the "
                "commit. Call it after the atomic() block, mark the view with "
                "@transaction.non_atomic_requests, or in a test call run_tasks() first."
            )
        return False
