"""Defines the rows that a task's attempts leave behind: errors, progress and checkpoints."""

from typing import TYPE_CHECKING

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.models.base import TO_TASK, InstantField, Row

if TYPE_CHECKING:
    from django_bgtasks.models.task import Task


class TaskError(Row):
    """Records the error that ended one attempt of a task."""

    task_id: int
    task: "models.ForeignKey[Task, Task]" = models.ForeignKey(
        "Task", models.CASCADE, related_name="errors", **TO_TASK
    )
    attempt = models.IntegerField(_("attempt"))
    type = models.CharField(_("type"), max_length=200)
    message = models.TextField(_("message"))
    traceback = models.TextField(_("traceback"))
    started_at = InstantField(_("started"), null=True)
    created_at = InstantField(_("happened"))

    class Meta(Row.Meta):
        db_table = "bgtasks_error"
        default_permissions = ()
        ordering = ["id"]
        indexes = [models.Index(name="bgtasks_error_of_task", fields=["task", "id"])]

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


class Progress(Row):
    """Holds the progress that a task last reported.

    It has its own table so that an atomic task's progress shows before the task commits.
    """

    task_id: int
    task: "models.OneToOneField[Task, Task]" = models.OneToOneField(
        "Task", models.CASCADE, primary_key=True, related_name="progress_row", **TO_TASK
    )
    done = models.FloatField(_("done"))
    total = models.FloatField(_("total"), null=True)
    message = models.TextField(_("message"))
    updated_at = InstantField(_("updated"))

    class Meta(Row.Meta):
        db_table = "bgtasks_progress"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.done:.12g}" + ("" if self.total is None else f" of {self.total:.12g}")

    @property
    def percent(self) -> float | None:
        return min(100.0, max(0.0, 100 * self.done / self.total)) if self.total else None


class Checkpoint(Row):
    """Holds what a later attempt resumes from: a value, a step's result or a loop's position."""

    task_id: int
    task: "models.ForeignKey[Task, Task]" = models.ForeignKey(
        "Task", models.CASCADE, related_name="checkpoints", **TO_TASK
    )
    name = models.CharField(_("name"), max_length=255)
    # Groups the positions of loops that belong together.
    scope = models.TextField(default="")
    value = models.TextField(_("value"))
    updated_at = InstantField(_("updated"))

    class Meta(Row.Meta):
        db_table = "bgtasks_checkpoint"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(name="bgtasks_checkpoint_once", fields=["task", "name"])
        ]

    def __str__(self) -> str:
        return self.name
