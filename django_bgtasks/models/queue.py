"""Defines the row that pauses a queue."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.models.base import Row
from django_bgtasks.validators import QUEUE_NAME_LENGTH


class Queue(Row):
    """Says whether a queue is paused. A queue needs no row until someone pauses it."""

    name = models.CharField(_("name"), primary_key=True, max_length=QUEUE_NAME_LENGTH)
    paused = models.BooleanField(_("paused"), default=False)

    class Meta(Row.Meta):
        db_table = "bgtasks_queue"
        verbose_name = _("queue")
        verbose_name_plural = _("queues")
        default_permissions = ("view",)
        permissions = [("pause_queue", "Can pause and resume queue")]

    def __str__(self) -> str:
        return self.name
