"""Defines `Schedule` and its queryset."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self
from zoneinfo import ZoneInfo

from asgiref.sync import sync_to_async
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec
from django_bgtasks.db import clock
from django_bgtasks.db.sql import among
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models.base import InstantField, RowQuerySet, TrackedRow, action
from django_bgtasks.scheduling.cron import LONGEST as CRON_LENGTH
from django_bgtasks.scheduling.timetable import Timetable
from django_bgtasks.status import PENDING, ScheduleStatus, status_in
from django_bgtasks.validators import NAME_LENGTH

if TYPE_CHECKING:
    from django_bgtasks.models.task import Task, TaskManager


class ScheduleQuerySet(RowQuerySet["Schedule"]):
    """Finds schedules, and acts on many at once. Every write is validated, as by `save()`."""

    def update(self, **changes: object) -> int:
        from django_bgtasks.store.schedules import editing

        return editing.update(self, changes)

    def bulk_create(
        self, objs: Iterable["Schedule"], *args: Any, **kwargs: Any
    ) -> list["Schedule"]:
        from django_bgtasks.store.schedules import editing

        if kwargs.get("update_conflicts"):
            raise TypeError(
                "update_conflicts would skip a schedule's checks. Use update_or_create."
            )
        with editing.creating(schedules := list(objs)):
            return super().bulk_create(schedules, *args, **kwargs)

    @transactional
    def bulk_update(
        self, objs: Iterable["Schedule"], fields: Iterable[str], batch_size: int | None = None
    ) -> int:
        schedules, names = list(objs), list(fields)
        for schedule in schedules:
            schedule.save(update_fields=names)
        return len(schedules)

    def count_queued_runs(self) -> int:
        """Count the runs of these schedules that have yet to start."""
        from django_bgtasks.models.task import Task

        ids = among(self.values_list("pk", flat=True))
        return Task.rows.filter(status_in(*PENDING), schedule_id__in=ids).count()

    @action
    def enable(self) -> int:
        """Switch on those that are off, with no catch-up run. Return how many changed."""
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


class ScheduleManager(models.Manager["Schedule", ScheduleQuerySet]):
    """Provides `Schedule.objects`."""

    def get_queryset(self) -> ScheduleQuerySet:
        return ScheduleQuerySet(self.model, using=self._db)

    if TYPE_CHECKING:
        # The mypy plugin of django-stubs would refuse `args=` and `kwargs=`, which are not model
        # fields. It only checks what is passed to the first two parameters.
        def create(self, *_: object, name: object = ..., **fields: object) -> "Schedule": ...
        async def acreate(self, *_: object, name: object = ..., **fields: object) -> "Schedule": ...


class Schedule(TrackedRow):
    """Enqueues a task again and again, or once at a set time."""

    name = models.CharField(_("name"), max_length=NAME_LENGTH, unique=True)
    task_name = models.CharField(_("task"), max_length=NAME_LENGTH)
    # `args` and `kwargs`, as the codec encodes them.
    payload = models.TextField(default="[[],{}]", editable=False)
    options = models.JSONField(_("options"), default=dict, blank=True)
    cron = models.CharField(_("cron"), max_length=CRON_LENGTH, null=True, blank=True)
    every = models.DurationField(_("every"), null=True, blank=True)
    at = InstantField(_("once at"), null=True, blank=True)
    timezone = models.CharField(_("time zone"), max_length=100, blank=True)
    start_at = InstantField(_("start"), null=True, blank=True)
    end_at = InstantField(_("end"), null=True, blank=True)
    max_runs = models.IntegerField(_("most runs"), null=True, blank=True)
    overlap = models.BooleanField(_("runs may overlap"), default=False)
    status = models.CharField(
        _("status"), max_length=8, choices=ScheduleStatus, default=ScheduleStatus.ON
    )
    # NULL unless the schedule will fire.
    next_run_at = InstantField(_("next run"), null=True, blank=True, editable=False)
    # Holds the next tick, in place of `next_run_at`, while it is dormant or has a problem.
    owed_at = InstantField(null=True, blank=True, editable=False)
    run_count = models.BigIntegerField(_("runs"), default=0, editable=False)
    last_run_at = InstantField(_("last run"), null=True, blank=True, editable=False)
    last_task_id = models.BigIntegerField(null=True, blank=True, editable=False)
    skip_count = models.BigIntegerField(_("skipped"), default=0, editable=False)
    last_skipped_at = InstantField(_("last skipped"), null=True, blank=True, editable=False)
    problem = models.TextField(_("problem"), null=True, blank=True, editable=False)
    # The fingerprint of the declaration in code, if that is where the schedule comes from.
    declaration = models.CharField(max_length=32, null=True, blank=True, editable=False)
    is_dormant = models.BooleanField(_("dormant"), default=False, editable=False)
    # The `Call` to enqueue, without its payload, and the fingerprint of the task it was made for.
    call = models.TextField(blank=True, editable=False)
    prepared_for = models.CharField(max_length=32, blank=True, editable=False)

    # Django adds these. They are declared for type checkers.
    id: int
    tasks: "TaskManager"

    # `args` and `kwargs`, once read or assigned. They may differ from `payload` until it is saved.
    _arguments: Mapping[str, Any] = {}

    objects: ClassVar[ScheduleManager] = ScheduleManager()
    # Only for the store: its `update()` and `delete()` are Django's own, with no checks.
    rows: ClassVar[models.Manager[Self]] = RowQuerySet.as_manager()

    class Meta(TrackedRow.Meta):
        db_table = "bgtasks_schedule"
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        indexes = [
            models.Index(name="bgtasks_schedule_due", fields=["next_run_at"]),
            models.Index(name="bgtasks_schedule_task", fields=["task_name", "prepared_for"]),
        ]

    if TYPE_CHECKING:
        # See `ScheduleManager.create`.
        def __init__(self, *_: object, name: object = ..., **fields: object) -> None: ...

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        """Save only the fields that were changed, or raise `ValidationError`."""
        from django_bgtasks.store.schedules import editing

        editing.save(self, **kwargs)

    @classmethod
    def from_db(
        cls, db: str | None, field_names: Collection[str], values: Collection[object], **kwargs: Any
    ) -> Self:
        row = super().from_db(db, field_names, values, **kwargs)
        if "options" in field_names and isinstance(row.options, dict):
            # Only earlier versions stored a null, and with these two it meant what False means now.
            for name in ("timeout", "limit_key"):
                if row.options.get(name, False) is None:
                    row.options[name] = False
                    row.mark_saved(["options"])
        return row

    def clean(self) -> None:
        self.preview()

    @action
    def preview(self) -> "Schedule":
        """Return a copy as `save()` would leave it, or raise its error. This writes nothing."""
        from django_bgtasks.store.schedules import editing

        return editing.preview(self)

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        from_queryset: "models.QuerySet[Self] | None" = None,
    ) -> None:
        super().refresh_from_db(using, fields, from_queryset)
        if fields is None:
            self._arguments = {}

    def changes(self) -> dict[str, object]:
        changes = super().changes() | dict(self._arguments)
        for name, value in self._arguments.items():
            # What cannot be encoded or decoded counts as changed, so that validation reports it.
            with suppress(TypeError, ValueError):
                if codec.encode(value) == codec.encode(self._stored_arguments()[name]):
                    del changes[name]
        return changes

    @property
    def args(self) -> Sequence[Any]:
        args: Sequence[object] = self._argument("args")
        return args

    @args.setter
    def args(self, value: Sequence[object] | None) -> None:
        value = list(value) if isinstance(value, tuple) else value
        self._arguments = {**self._arguments, "args": [] if value is None else value}

    @property
    def kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, object] = self._argument("kwargs")
        return kwargs

    @kwargs.setter
    def kwargs(self, value: Mapping[str, object] | None) -> None:
        self._arguments = {**self._arguments, "kwargs": {} if value is None else value}

    @property
    def is_declared(self) -> bool:
        return self.declaration is not None

    @property
    def is_due(self) -> bool:
        """Whether the time of the next run has come, so that a worker will fire it at once."""
        return self.next_run_at is not None and clock.aware(self.next_run_at) <= clock.now()

    @property
    def timetable(self) -> Timetable:
        at, start, end = (t and clock.aware(t) for t in (self.at, self.start_at, self.end_at))
        return Timetable(self.cron, self.every, at, self.timezone, start, end)

    def describe(self) -> str:
        """Describe in words when the schedule runs."""
        try:
            return self.timetable.describe()
        except (ValueError, LookupError):  # The row was written without validation.
            return self.cron or self.timezone

    def next_runs(self, count: int = 5) -> list[datetime]:
        """Return the times of the next runs, in the schedule's own zone."""
        if self.next_run_at is None or not self.timetable.covers(clock.now()):
            return []
        left = count if self.max_runs is None else min(count, self.max_runs - self.run_count)
        first, times = clock.aware(self.next_run_at), self.timetable
        # One overdue run makes up for all the ticks that were missed.
        later = times.from_tick(times.next_after(max(first, clock.now()), first))
        ticks = [first, *islice(later, max(left - 1, 0))][:left]
        return [tick.astimezone(ZoneInfo(self.timezone)) for tick in ticks]

    @action
    def enable(self) -> bool:
        """Switch on, if off. Return whether that changed anything."""
        changed = self._as_queryset().enable()
        self.refresh_from_db()
        return bool(changed)

    @action
    def disable(self) -> bool:
        """Switch off. Return whether that changed anything."""
        changed = self._as_queryset().disable()
        self.refresh_from_db()
        return bool(changed)

    @action
    def run_now(self) -> "Task":
        """Enqueue an extra run, which does not count towards `max_runs`, and return it."""
        from django_bgtasks.store.schedules import editing

        task_ids = editing.run_now(self._as_queryset())
        self.refresh_from_db()
        return self.tasks.get(pk=task_ids[0])

    @action
    async def aenable(self) -> bool:
        return await sync_to_async(self.enable)()

    @action
    async def adisable(self) -> bool:
        return await sync_to_async(self.disable)()

    @action
    async def arun_now(self) -> "Task":
        return await sync_to_async(self.run_now)()

    def _argument(self, name: str) -> Any:
        """Decode only once, so that the list or dict can be changed in place and then saved."""
        if name not in self._arguments:
            self._arguments = {**self._arguments, name: self._stored_arguments()[name]}
        return self._arguments[name]

    def _stored_arguments(self) -> dict[str, object]:
        args, kwargs = codec.decode_call(self.payload)
        return {"args": args, "kwargs": kwargs}

    def _as_queryset(self) -> ScheduleQuerySet:
        return Schedule.objects.filter(pk=self.pk)
