"""Defines the rows behind `sleep()`, `wait_for()` and `send()`."""

from typing import TYPE_CHECKING

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.models.base import TO_TASK, InstantField, Row
from django_bgtasks.models.indexes import PartialIndex
from django_bgtasks.status import WaitingFor
from django_bgtasks.validators import NAME_LENGTH

if TYPE_CHECKING:
    from django_bgtasks.models.task import Task


class Wait(Row):
    """Records a sleep, or a wait for a value, until an attempt stores its end as a checkpoint."""

    task_id: int
    task: "models.ForeignKey[Task, Task]" = models.ForeignKey(
        "Task", models.CASCADE, related_name="waits", **TO_TASK
    )
    # The name of the checkpoint that will take its place.
    step = models.CharField(max_length=255)
    kind = models.CharField(max_length=5, choices=WaitingFor)
    name = models.CharField(_("name"), max_length=NAME_LENGTH)
    # When the sleep ends or the wait times out. NULL if it never will, or if it is over.
    due_at = InstantField(_("until"), null=True)
    is_over = models.BooleanField(db_default=False)

    class Meta(Row.Meta):
        db_table = "bgtasks_wait"
        default_permissions = ()
        indexes = [
            models.Index(name="bgtasks_wait_of_task", fields=["task"]),
            PartialIndex(
                name="bgtasks_wait_due", fields=["due_at"], where=models.Q(due_at__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return self.name


class Message(Row):
    """Holds a value that was sent to a task, until a `wait_for()` takes it.

    Senders only insert these, so they neither wait for a worker nor hold one up.
    """

    task_id: int
    task: "models.ForeignKey[Task, Task]" = models.ForeignKey(
        "Task", models.CASCADE, related_name="messages", **TO_TASK
    )
    name = models.CharField(_("name"), max_length=NAME_LENGTH)
    value = models.TextField(_("value"))
    # NULL once housekeeping has looked whether the task is waiting for it.
    due_at = InstantField(null=True)

    class Meta(Row.Meta):
        db_table = "bgtasks_message"
        default_permissions = ()
        indexes = [
            models.Index(name="bgtasks_message_of_task", fields=["task", "name", "id"]),
            PartialIndex(
                name="bgtasks_message_due", fields=["due_at"], where=models.Q(due_at__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return self.name
