"""Skips the waits of tasks and schedules, so that a test need not sleep."""

from collections.abc import Collection

from django.db.models import QuerySet

from django_bgtasks.conf import settings
from django_bgtasks.db import clock
from django_bgtasks.db.fields import Now, SecondsUntil
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import AdmissionRequest, LimitStart, Schedule, Task, Wait
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.schedules import editing, validation

# Seconds to jump past the due time, as SQLite's clock rounds to milliseconds.
_MARGIN = 0.002


@transactional
def skip_next_wait(unfinished: QuerySet[Task], kinds: Collection[WaitingFor]) -> bool:
    """Reset the rates, or else jump to the next due time. Return False if nothing is waiting."""
    if LimitStart.objects.all().delete()[0]:
        AdmissionRequest.objects.update(due_at=Now())
        return True
    scheduled = unfinished.filter(status=Status.SCHEDULED)
    waits = Wait.objects.filter(task__in=unfinished, kind__in=kinds, due_at__isnull=False)
    times = [
        *scheduled.order_by("run_after").values_list(SecondsUntil("run_after"), flat=True)[:1],
        *waits.order_by("due_at").values_list(SecondsUntil("due_at"), flat=True)[:1],
    ]
    if not times:
        return False
    # All move together, so that they keep their order and their expiry.
    for rows, column in ((unfinished, "run_after"), (unfinished, "expires_at"), (waits, "due_at")):
        sooner = Now(SecondsUntil(column) - (max(min(times), 0) + _MARGIN))
        rows.filter(**{f"{column}__gt": Now()}).update(**{column: sooner})
    unfinished.exclude(unknown_since=None).update(unknown_since=Now(-settings.UNKNOWN_AFTER - 1))
    return True


@transactional
def rewind_limits() -> None:
    """Forget the starts that lie ahead of a clock that went back, and look at each limit again."""
    LimitStart.objects.filter(at__gt=Now()).delete()
    AdmissionRequest.objects.filter(due_at__gt=Now()).update(due_at=Now())


@transactional
def rewind_schedules() -> None:
    """Give each schedule the next tick of a clock that went back."""
    now = clock.now()
    rows = list(Schedule.rows.filter(next_run_at__gt=now))
    for row in rows:
        assert row.next_run_at is not None
        if (tick := row.timetable.next_after(now)) and tick < clock.aware(row.next_run_at):
            validation.set_next_tick(row, tick)
    editing.write(rows, validation.STATE_FIELDS)
