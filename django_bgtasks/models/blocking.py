"""Defines the rows behind `depends_on`, `concurrency`, `rate` and `fair_key`."""

from django.db import models

from django_bgtasks.db.fields import InstantField
from django_bgtasks.models.base import TO_TASK, Row
from django_bgtasks.models.indexes import PartialIndex
from django_bgtasks.status import DependencyState
from django_bgtasks.validators import NAME_LENGTH


class Dependency(Row):
    """Says that `task` waits for `parent`. The ids follow the order of `depends_on`."""

    task = models.ForeignKey("Task", models.CASCADE, related_name="dependencies", **TO_TASK)
    parent = models.ForeignKey("Task", models.DO_NOTHING, related_name="dependants", **TO_TASK)
    state = models.CharField(
        max_length=9, choices=DependencyState, default=DependencyState.UNCHECKED
    )

    class Meta(Row.Meta):
        db_table = "bgtasks_dependency"
        default_permissions = ()
        indexes = [
            models.Index(name="bgtasks_dependency_task", fields=["task", "state"]),
            models.Index(name="bgtasks_dependency_parent", fields=["parent", "state"]),
            PartialIndex(
                name="bgtasks_dependency_unchecked",
                fields=["id"],
                where=models.Q(state=DependencyState.UNCHECKED.value),
                prefix=("state",),
            ),
        ]

    def __str__(self) -> str:
        return f"#{self.task_id} depends on #{self.parent_id}"


class Allowance(Row):
    """Holds a task's `concurrency` and `rate`, which an enqueue copies from the task's code."""

    concurrency = models.IntegerField(null=True)
    # The rate with the longest period, and any others as JSON.
    rate_starts = models.IntegerField(null=True)
    rate_seconds = models.FloatField(null=True)
    more_rates = models.TextField(null=True)

    class Meta(Row.Meta):
        abstract = True


class Limit(Allowance):
    """Holds a task's or a shared limit as its newest enqueue gave it. Admission locks this row."""

    name = models.CharField(primary_key=True, max_length=NAME_LENGTH)

    class Meta(Row.Meta):
        db_table = "bgtasks_limit"
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class AdmissionRequest(Allowance):
    """Asks a worker to fill a key's free slots. Callers only insert these, so they never wait."""

    name = models.CharField(max_length=NAME_LENGTH)
    key = models.CharField(max_length=255)
    due_at = InstantField()
    # Set by an admission that must look again later.
    is_reminder = models.BooleanField(default=False)

    class Meta(Row.Meta):
        db_table = "bgtasks_limit_nudge"
        default_permissions = ()
        indexes = [
            models.Index(name="bgtasks_nudge_due", fields=["due_at"]),
            models.Index(name="bgtasks_nudge_key", fields=["is_reminder", "key"]),
        ]

    def __str__(self) -> str:
        return self.key


class LimitStart(Row):
    """Records a start that counts against a key's rate. The task began no later than `at`."""

    name = models.CharField(max_length=NAME_LENGTH)
    key = models.CharField(max_length=255)
    at = InstantField()
    # These find the row again, to delete it if the task is handed back before it begins.
    task_id = models.BigIntegerField()
    claim = models.BigIntegerField()

    class Meta(Row.Meta):
        db_table = "bgtasks_limit_start"
        default_permissions = ()
        indexes = [models.Index(name="bgtasks_start_key", fields=["key", "at"])]

    def __str__(self) -> str:
        return self.key


class Turn(Row):
    """Lists a fair task under its key, for as long as it is ready or a limit blocks it."""

    # The task's id.
    id = models.BigIntegerField(primary_key=True)
    # Hashes: of the queue or the limit key together with the priority, and of the fair key.
    line = models.BigIntegerField()
    key_hash = models.BigIntegerField()

    class Meta(Row.Meta):
        db_table = "bgtasks_turn"
        default_permissions = ()
        indexes = [models.Index(name="bgtasks_turn_order", fields=["line", "key_hash", "id"])]

    def __str__(self) -> str:
        return f"#{self.id}"


class LastTurn(Row):
    """Records which key of a line had the latest turn."""

    # The `line` of its turns, plus 1 or 2 for the claims that take only sync or only async tasks.
    id = models.BigIntegerField(primary_key=True)
    key_hash = models.BigIntegerField()

    class Meta(Row.Meta):
        db_table = "bgtasks_last_turn"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.id)
