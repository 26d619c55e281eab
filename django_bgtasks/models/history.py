"""What attempts leave behind: errors, progress and checkpoints."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.db.fields import InstantField
from django_bgtasks.models.base import TO_TASK, Row


class TaskError(Row):
    task = models.ForeignKey("Task", models.CASCADE, related_name="errors", **TO_TASK)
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
    """Apart from the task's row, so that an atomic task's progress shows before it commits."""

    task = models.OneToOneField(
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
    """One thing that a later attempt resumes from: a checkpoint, a step or a loop's position."""

    task = models.ForeignKey("Task", models.CASCADE, related_name="checkpoints", **TO_TASK)
    name = models.CharField(_("name"), max_length=255)
    # Shared by the loops that one line of code began.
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
