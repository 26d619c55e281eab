"""Defines the statuses of tasks and schedules, the groups they form, and the named priorities."""

from django.db.models import IntegerChoices, Q, TextChoices
from django.utils.translation import gettext_lazy as _


class Status(TextChoices):
    """Says where a task is in its life. A new status also joins the groups below."""

    WAITING = "waiting", _("Waiting")
    SCHEDULED = "scheduled", _("Scheduled")
    READY = "ready", _("Ready")
    RUNNING = "running", _("Running")
    SUCCEEDED = "succeeded", _("Succeeded")
    FAILED = "failed", _("Failed")
    CANCELLED = "cancelled", _("Cancelled")


PENDING = (Status.WAITING, Status.SCHEDULED, Status.READY)
ENDED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)
RETRYABLE = (Status.FAILED, Status.CANCELLED)
CANCELLABLE = (*PENDING, Status.RUNNING, Status.FAILED)
DELETABLE = (*PENDING, *ENDED)
# These share one index on status and id. A change here needs a migration.
IN_STATUS_INDEX = (Status.WAITING, Status.SCHEDULED, Status.FAILED, Status.CANCELLED)


def status_in(*statuses: Status) -> Q:
    """Match any of `statuses`. This uses OR, as IN would not match the partial indexes."""
    return Q(*[("status", status.value) for status in statuses], _connector=Q.OR)


class WaitingFor(TextChoices):
    """Says what blocks a waiting task."""

    TASKS = "tasks", _("Other tasks")
    LIMIT = "limit", _("A limit")
    SLEEP = "sleep", _("The end of a sleep")
    VALUE = "value", _("A value")


# A task that waits for one of these has begun, and will run again from its first line.
SUSPENDED = (WaitingFor.SLEEP, WaitingFor.VALUE)


class DependencyState(TextChoices):
    """Says whether a dependency is met. It is unchecked until a worker has seen the parent."""

    UNCHECKED = "unchecked", _("Unchecked")
    PENDING = "pending", _("Pending")
    MET = "met", _("Met")


class ScheduleStatus(TextChoices):
    """Says whether a schedule fires. It is finished after its last run, and expired at its end."""

    ON = "on", _("On")
    OFF = "off", _("Off")
    FINISHED = "finished", _("Finished")
    EXPIRED = "expired", _("Expired")


class Priority(IntegerChoices):
    """Names three priorities. Tasks with a higher number are claimed first."""

    LOW = -50, _("Low")
    MEDIUM = 0, _("Medium")
    HIGH = 50, _("High")
