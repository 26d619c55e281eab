"""Skips the waits of scheduled and rate-limited tasks, so that a test need not sleep."""

from django.db.models import QuerySet

from django_bgtasks.conf import settings
from django_bgtasks.db.fields import Now, SecondsUntil
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import AdmissionRequest, LimitStart, Task
from django_bgtasks.status import Status

# Seconds to jump past the due time, as SQLite's clock rounds to milliseconds.
_MARGIN = 0.002


@transactional
def skip_next_wait(unfinished: QuerySet[Task]) -> bool:
    """Reset the rates, or else jump to the next due time. Return False if nothing is waiting."""
    if LimitStart.objects.all().delete()[0]:
        AdmissionRequest.objects.update(due_at=Now())
        return True
    scheduled = unfinished.filter(status=Status.SCHEDULED).order_by("run_after")
    if (seconds := scheduled.values_list(SecondsUntil("run_after"), flat=True).first()) is None:
        return False
    # All move together, so that they keep their order and their expiry.
    for column in ("run_after", "expires_at"):
        sooner = Now(SecondsUntil(column) - (max(seconds, 0) + _MARGIN))
        unfinished.filter(**{f"{column}__gt": Now()}).update(**{column: sooner})
    unfinished.exclude(unknown_since=None).update(unknown_since=Now(-settings.UNKNOWN_AFTER - 1))
    return True
