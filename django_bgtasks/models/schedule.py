"""A rule for enqueuing a task again and again, or once at a set time."""

from collections.abc import Sequence
from copy import copy
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self
from zoneinfo import ZoneInfo

from asgiref.sync import sync_to_async
from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec
from django_bgtasks.db import clock, notify
from django_bgtasks.db.fields import InstantField
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.models.base import RowQuerySet, SharedRow, action
from django_bgtasks.models.schedule_set import ScheduleQuerySet
from django_bgtasks.options import NAME_LENGTH
from django_bgtasks.scheduling.cron import LONGEST as CRON_LENGTH
from django_bgtasks.scheduling.timetable import Timetable
from django_bgtasks.status import ScheduleStatus

if TYPE_CHECKING:
    from django_bgtasks.models import Task


class Schedule(SharedRow):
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
    # Holds the next tick instead while the schedule is dormant or has a problem.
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
    # A `Call` without its payload, and the fingerprint of the task code that prepared it.
    call = models.TextField(blank=True, editable=False)
    prepared_for = models.CharField(max_length=32, blank=True, editable=False)

    objects: ClassVar[Any] = ScheduleQuerySet.as_manager()
    # For the store alone: its `update()` and `delete()` are Django's own, with no checks.
    rows: ClassVar[models.Manager[Self]] = RowQuerySet.as_manager()

    class Meta(SharedRow.Meta):
        db_table = "bgtasks_schedule"
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        indexes = [
            models.Index(name="bgtasks_schedule_due", fields=["next_run_at"]),
            models.Index(name="bgtasks_schedule_task", fields=["task_name", "prepared_for"]),
        ]

    def __str__(self) -> str:
        return self.name

    @transactional
    def save(self, **kwargs: Any) -> None:
        """Check and save what was changed here, and nothing stale. Raise `ValidationError`."""
        from django_bgtasks.store.schedules import revising

        only = kwargs.pop("update_fields", None)
        if self._is_new:
            self._revise_new(clock.now())
            super().save(**kwargs)
            self.mark_saved()
        else:
            edits = self._edits()
            unsaved = {k: edits.pop(k) for k in list(edits) if only is not None and k not in only}
            row = locking(self._as_queryset(), skip_locked=False).first() or self._gone()
            revising.apply(row, edits, clock.now())
            SharedRow.save(row, **kwargs)
            self.refresh_from_db()
            for name, value in unsaved.items():
                setattr(self, name, value)
        notify.wake([notify.HOUSEKEEPING])

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        row = super().from_db(*args, **kwargs)
        row._keep_options_apart()
        return row

    def refresh_from_db(self, using: Any = None, fields: Any = None, **kwargs: Any) -> None:  # type: ignore[override]
        super().refresh_from_db(using, fields, **kwargs)
        if fields is None:
            self.__dict__.pop("_arguments", None)

    def mark_saved(self, fields: Any = None) -> None:
        super().mark_saved(fields)
        self._keep_options_apart()

    def clean(self) -> None:
        self.preview()

    @action
    def preview(self) -> "Schedule":
        """Return a copy as `save()` would leave it, or raise its error. This writes nothing."""
        from django_bgtasks.store.schedules import revising

        if self._is_new:
            (row := copy(self))._revise_new(clock.now())
        else:
            row = self._as_queryset().first() or self._gone()
            revising.apply(row, self._edits(), clock.now())
        return row

    @property
    def args(self) -> Sequence[Any]:
        return self._argument("args")  # type: ignore[no-any-return]

    @args.setter
    def args(self, value: Sequence[Any]) -> None:
        self._hold("args", list(value) if isinstance(value, tuple) else value, empty=[])

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._argument("kwargs")  # type: ignore[no-any-return]

    @kwargs.setter
    def kwargs(self, value: dict[str, Any]) -> None:
        self._hold("kwargs", value, empty={})

    @property
    def is_declared(self) -> bool:
        return self.declaration is not None

    @property
    def timetable(self) -> Timetable:
        at, start, end = (t and clock.aware(t) for t in (self.at, self.start_at, self.end_at))
        return Timetable(self.cron, self.every, at, self.timezone, start, end)

    def describe(self) -> str:
        """Say the rule in words."""
        try:
            return self.timetable.describe()
        except (ValueError, LookupError):  # Only a write past the checks can cause this.
            return self.cron or self.timezone

    def next_runs(self, count: int = 5) -> list[datetime]:
        """Return the times of the next runs, in the schedule's own zone."""
        if self.next_run_at is None:
            return []
        left = count if self.max_runs is None else min(count, self.max_runs - self.run_count)
        first, times = clock.aware(self.next_run_at), self.timetable
        # An overdue tick stands for all that were missed.
        later = times.from_tick(times.next_after(max(first, clock.now()), first))
        ticks = [first, *islice(later, max(left - 1, 0))][:left]
        return [tick.astimezone(ZoneInfo(self.timezone)) for tick in ticks]

    @action
    def enable(self) -> bool:
        """Switch on, if off. Return whether that changed anything."""
        return bool(self._refreshed(self._as_queryset().enable()))

    @action
    def disable(self) -> bool:
        """Switch off. Return whether that changed anything."""
        return bool(self._refreshed(self._as_queryset().disable()))

    @action
    def run_now(self) -> "Task":
        """Enqueue an extra run, which does not count towards `max_runs`, and return it."""
        from django_bgtasks.store.schedules import editing

        [task_id] = self._refreshed(editing.run_now(self._as_queryset()))
        return self.tasks.get(pk=task_id)

    @action
    async def aenable(self) -> bool:
        return await sync_to_async(self.enable)()

    @action
    async def adisable(self) -> bool:
        return await sync_to_async(self.disable)()

    @action
    async def arun_now(self) -> "Task":
        return await sync_to_async(self.run_now)()

    @property
    def _is_new(self) -> bool:
        return self._state.adding or self.pk is None

    def _revise_new(self, now: datetime) -> None:
        from django_bgtasks.store.schedules import revising

        given = {"next_run_at"} if self.next_run_at else set()
        revising.revise(self, {*revising.DEFINITION, "status", "run_count", *given}, now)

    def _edits(self) -> dict[str, Any]:
        edits = self.changes()
        for index, name in enumerate(("args", "kwargs")):
            if name in (held := self.__dict__.get("_arguments", {})):
                try:
                    stored = codec.decode_call(self.payload)[index]
                    if codec.encode(held[name]) == codec.encode(stored):
                        continue
                except (TypeError, ValueError):
                    pass
                edits[name] = held[name]
        return edits

    def _argument(self, name: str) -> Any:
        """Decode once, so that a list or dict can be changed in place and then saved."""
        if name not in self.__dict__.get("_arguments", {}):
            self._hold(name, codec.decode_call(self.payload)[name == "kwargs"], empty=None)
        return self.__dict__["_arguments"][name]

    def _hold(self, name: str, value: Any, empty: Any) -> None:
        held = self.__dict__.get("_arguments", {})
        self.__dict__["_arguments"] = held | {name: empty if value is None else value}

    def _keep_options_apart(self) -> None:
        if "options" in self._loaded:
            self._loaded["options"] = copy(self._loaded["options"])

    def _as_queryset(self) -> ScheduleQuerySet:
        return ScheduleQuerySet(type(self)).filter(pk=self.pk)

    def _refreshed(self, result: Any) -> Any:
        self.refresh_from_db()
        return result

    def _gone(self) -> Any:
        raise ValidationError(f"The schedule {self.name!r} has been deleted meanwhile.")
