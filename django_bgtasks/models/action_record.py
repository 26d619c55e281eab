"""Defines the row that says who acted on a task."""

from typing import TYPE_CHECKING

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.models.base import TO_TASK, InstantField, Row

if TYPE_CHECKING:
    from django_bgtasks.models.task import Task


class ActionRecord(Row):
    """Records that someone acted on a task, where the admin's log has no entry for that task."""

    class Action(models.TextChoices):
        """Says what was done."""

        RETRY = "retry", _("Retried")
        CANCEL = "cancel", _("Cancelled")
        RUN_NOW = "run_now", _("Made due")
        WAKE = "wake", _("Woken")

    task: "models.ForeignKey[Task, Task]" = models.ForeignKey(
        "Task", models.CASCADE, related_name="+", **TO_TASK
    )
    action = models.CharField(max_length=20, choices=Action)
    # A name and not a key, as the users may live in another database.
    actor = models.CharField(max_length=200)
    created_at = InstantField()

    class Meta(Row.Meta):
        db_table = "bgtasks_action"
        default_permissions = ()
        indexes = [models.Index(name="bgtasks_action_of_task", fields=["task", "id"])]

    def __str__(self) -> str:
        return f"{self.action} by {self.actor}"
