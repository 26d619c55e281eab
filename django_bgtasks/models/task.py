"""Defines `Task`, with its queryset and its indexes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Self

from asgiref.sync import sync_to_async
from django.db import models
from django.db.transaction import TransactionManagementError
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec, validators
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.models.base import InstantField, RowQuerySet, TrackedRow, action
from django_bgtasks.models.indexes import PartialIndex
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.status import ENDED, IN_STATUS_INDEX, SUSPENDED, Status, WaitingFor, status_in

if TYPE_CHECKING:
    from django_bgtasks.models.blocking import Dependency
    from django_bgtasks.models.history import Checkpoint, Progress, TaskError
    from django_bgtasks.models.schedule import Schedule
    from django_bgtasks.models.waits import Message, Wait


class TaskQuerySet(RowQuerySet["Task"]):
    """Finds tasks, and acts on many at once."""

    def for_ref(self, ref: models.Model | str) -> Self:
        """Return the tasks enqueued with `using(ref=ref)`."""
        return self.filter(ref=validators.ref(ref))

    def update(self, **changes: object) -> int:
        from django_bgtasks.store import actions

        return actions.update(self, changes)

    @action
    def retry(self) -> int:
        """Retry the failed and cancelled tasks. Return how many changed."""
        from django_bgtasks.store import actions

        return actions.retry(self)

    @action
    def cancel(self) -> int:
        """Cancel the tasks that have not succeeded. Return how many changed."""
        from django_bgtasks.store import actions

        return actions.cancel(self)

    @action
    def run_now(self) -> int:
        """Make the scheduled tasks due now. Return how many changed."""
        from django_bgtasks.store import actions

        return actions.run_now(self)

    @action
    def wake(self) -> int:
        """End the sleeps of the tasks that are asleep. Return how many changed."""
        from django_bgtasks.store import waits

        return waits.end_sleeps(self)

    @action
    def send(self, name: str, value: object = None) -> int:
        """Send a value for `wait_for(name)`. Return how many tasks it was stored for."""
        from django_bgtasks.store import waits

        return waits.send(self, name, value)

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

    @action
    async def awake(self) -> int:
        return await sync_to_async(self.wake)()

    @action
    async def asend(self, name: str, value: object = None) -> int:
        return await sync_to_async(self.send)(name, value)


class TaskManager(models.Manager["Task", TaskQuerySet]):
    """Provides `Task.objects`. Unlike `as_manager()`, it type-checks without a mypy plugin."""

    def get_queryset(self) -> TaskQuerySet:
        return TaskQuerySet(self.model, using=self._db)

    def for_ref(self, ref: models.Model | str) -> TaskQuerySet:
        """Return the tasks enqueued with `using(ref=ref)`."""
        return self.get_queryset().for_ref(ref)


class Task(TrackedRow):
    """Records one call of a task function, from its enqueuing to its result."""

    # Unused columns are NULL rather than empty, which makes every version of the row smaller.
    id = models.BigAutoField(primary_key=True)
    created_at = InstantField(_("created"))
    run_after = InstantField(_("due"))
    keep = models.FloatField(_("seconds to keep"))
    attempts = models.IntegerField(_("attempts"), db_default=0)
    # These count against `retries` and the crash limit. A checkpoint or `retry()` resets both.
    failures = models.IntegerField(_("failures"), db_default=0)
    crashes = models.SmallIntegerField(_("crashes"), db_default=0)
    priority = models.SmallIntegerField(_("priority"), db_default=0)
    # The negated priority, so that an ascending index gives the claim order on every database.
    # For a fair task it is shifted: see `store.blocking.turns`.
    claim_order = models.SmallIntegerField(db_default=0)
    # Claim it only when a thread is free: it has a limit, fails on a crash, or has crashed.
    never_prefetch = models.BooleanField(db_default=False)
    has_dependants = models.BooleanField(db_default=False)
    cancel_requested = models.BooleanField(_("cancel requested"), db_default=False)
    status = models.CharField(_("status"), max_length=9, choices=Status)
    name = models.CharField(_("name"), max_length=validators.NAME_LENGTH)
    queue_name = models.CharField(_("queue"), max_length=validators.QUEUE_NAME_LENGTH)
    # `args` and `kwargs`, as the codec encodes them.
    payload = models.TextField()
    started_at = InstantField(_("started"), null=True)
    worker_id = models.BigIntegerField(_("worker"), null=True)
    # The token of the claim. NULL unless the task is running.
    claim = models.BigIntegerField(null=True)
    finished_at = InstantField(_("finished"), null=True)
    prune_at = InstantField(_("kept until"), null=True)
    encoded_result = models.TextField(null=True)
    # The task's `StoredOptions` as JSON, if it has any.
    terms = models.TextField(null=True)
    expires_at = InstantField(_("expires"), null=True)
    # When a worker first found that it has no task function of this name.
    unknown_since = InstantField(null=True)
    waiting_for = models.CharField(_("waiting for"), max_length=5, choices=WaitingFor, null=True)
    unique_key = models.CharField(max_length=64, null=True)
    limit_key = models.CharField(_("limit key"), max_length=255, null=True)
    fair_key = models.CharField(_("fair key"), max_length=255, null=True)
    error_type = models.CharField(_("last error"), max_length=200, null=True)
    title = models.CharField(_("title"), max_length=validators.NAME_LENGTH, null=True)
    description = models.TextField(_("description"), null=True)
    ref = models.CharField(_("reference"), max_length=validators.NAME_LENGTH, null=True)
    schedule: "models.ForeignKey[Schedule | None, Schedule | None]" = models.ForeignKey(
        "Schedule",
        models.DO_NOTHING,
        verbose_name=_("schedule"),
        related_name="tasks",
        null=True,
        db_constraint=False,
        db_index=False,
    )

    # Django adds these. They are declared for type checkers.
    pk: int
    schedule_id: int | None
    errors: "models.Manager[TaskError]"
    checkpoints: "models.Manager[Checkpoint]"
    waits: "models.Manager[Wait]"
    messages: "models.Manager[Message]"
    dependencies: "models.Manager[Dependency]"
    dependants: "models.Manager[Dependency]"

    objects: ClassVar[TaskManager] = TaskManager()
    # Only for the store: its `update()` and `delete()` are Django's own, with no checks.
    rows: ClassVar[models.Manager[Self]] = RowQuerySet.as_manager()

    class Meta(TrackedRow.Meta):
        db_table = "bgtasks_task"
        verbose_name = _("task")
        verbose_name_plural = _("tasks")
        permissions = [
            ("retry_task", "Can retry task"),
            ("cancel_task", "Can cancel task"),
            ("wake_task", "Can end a task's sleep or send it a value"),
        ]
        # Each index holds only the rows that its readers look for, so a plain task is in the
        # primary key and one other index at a time.
        indexes = [
            PartialIndex(
                name="bgtasks_ready",
                fields=["queue_name", "claim_order", "id"],
                where=status_in(Status.READY),
                prefix=("status",),
            ),
            PartialIndex(
                name="bgtasks_running",
                fields=["worker_id"],
                where=status_in(Status.RUNNING),
                prefix=("status",),
            ),
            PartialIndex(
                name="bgtasks_ended",
                fields=["name", "prune_at"],
                where=models.Q(prune_at__isnull=False),
            ),
            PartialIndex(
                name="bgtasks_scheduled",
                fields=["run_after"],
                where=status_in(Status.SCHEDULED),
                prefix=("status",),
            ),
            PartialIndex(
                name="bgtasks_aside",
                fields=["status", "id"],
                where=status_in(*IN_STATUS_INDEX),
            ),
            PartialIndex(
                name="bgtasks_expiring",
                fields=["expires_at"],
                where=models.Q(expires_at__isnull=False, finished_at=None, claim=None),
                prefix=("finished_at", "claim"),
            ),
            PartialIndex(
                name="bgtasks_limited",
                fields=["limit_key", "status", "waiting_for", "claim_order", "id"],
                where=models.Q(limit_key__isnull=False, finished_at=None),
            ),
            PartialIndex(
                name="bgtasks_unique",
                fields=["unique_key"],
                where=models.Q(unique_key__isnull=False),
                unique=True,
            ),
            PartialIndex(
                name="bgtasks_ref", fields=["ref", "id"], where=models.Q(ref__isnull=False)
            ),
            PartialIndex(
                name="bgtasks_of_schedule",
                fields=["schedule", "id"],
                where=models.Q(schedule__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.title or self.name} #{self.pk}"

    def save(self, **kwargs: Any) -> None:
        """Save a changed title, description, ref, priority or queue. No other field is written."""
        from django_bgtasks.store import actions

        if self._state.adding:
            raise TypeError("Tasks are made with `some_task.enqueue(...)`, not with save().")
        only = kwargs.get("update_fields")
        changes = {k: v for k, v in self.changes().items() if only is None or k in only}
        actions.edit(self.pk, changes)
        self.mark_saved(changes)

    @action
    def delete(
        self, using: object = None, keep_parents: bool = False
    ) -> tuple[int, dict[str, int]]:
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
        """Return the last error. `errors` has all of them."""
        return self.errors.db_manager(queue_alias()).last() if self.error_type else None

    @property
    def progress(self) -> "Progress | None":
        return getattr(self, "progress_row", None)

    @property
    def wait(self) -> "Wait | None":
        """Return the sleep or the `wait_for()` that the task is suspended at."""
        if self.waiting_for not in SUSPENDED:
            return None
        return self.waits.db_manager(queue_alias()).filter(kind=self.waiting_for).last()

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @action
    def retry(self) -> bool:
        """Run a failed or cancelled task again. Return whether that changed anything."""
        return self._apply(TaskQuerySet.retry)

    @action
    def cancel(self) -> bool:
        """Cancel, or ask a running task to stop. Return whether that changed anything."""
        return self._apply(TaskQuerySet.cancel)

    @action
    def run_now(self) -> bool:
        """Make a scheduled task due now. Return whether that changed anything."""
        return self._apply(TaskQuerySet.run_now)

    @action
    def wake(self) -> bool:
        """End the task's sleep. Return whether it was asleep."""
        return self._apply(TaskQuerySet.wake)

    @action
    def send(self, name: str, value: object = None) -> bool:
        """Send a value for `wait_for(name)`. Return False if it has succeeded or was cancelled."""
        return bool(self._as_queryset().send(name, value))

    @action
    def join(self, timeout: float | timedelta | None = None) -> Self:
        """Wait until the task ends and return it, refreshed, or raise `TimeoutError`."""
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
    async def awake(self) -> bool:
        return await sync_to_async(self.wake)()

    @action
    async def asend(self, name: str, value: object = None) -> bool:
        return await sync_to_async(self.send)(name, value)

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
        return Task.objects.filter(pk=self.pk)

    def _apply(self, change: Callable[[TaskQuerySet], int]) -> bool:
        changed = change(self._as_queryset())
        self.refresh_from_db()
        return bool(changed)

    def _pauses(self, timeout: float | timedelta | None) -> Iterator[float]:
        """Yield how long to sleep before each check, and raise when the time is up."""
        seconds = float("inf") if timeout is None else to_seconds(timeout, "timeout")
        deadline = real_monotonic() + seconds
        sleep = IdleSleep(0.002, 0.1)
        yield 0
        while (left := deadline - real_monotonic()) > 0:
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
