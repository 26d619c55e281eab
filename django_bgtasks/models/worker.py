"""A process that runs tasks, for as long as its heartbeat goes on."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.db.fields import InstantField
from django_bgtasks.models.base import Row


class WorkerProcess(Row):
    # Random, so that a restarted process never vouches for the tasks of the one before.
    id = models.BigIntegerField(primary_key=True)
    hostname = models.CharField(_("host"), max_length=255)
    pid = models.IntegerField(_("process id"))
    # Names and weights. NULL serves every queue.
    queues = models.JSONField(_("queues"), null=True)
    threads = models.IntegerField(_("threads"))
    async_tasks = models.IntegerField(_("async tasks"))
    # The code that it runs, if it is the process of its command that declares schedules.
    release_id = models.BigIntegerField(null=True)
    is_stopping = models.BooleanField(_("stopping"), default=False)
    # Its heartbeat goes on, but it cannot record outcomes or claim tasks.
    is_stalled = models.BooleanField(_("stalled"), db_default=False)
    started_at = InstantField(_("started"))
    heartbeat_at = InstantField(_("last heartbeat"))

    class Meta(Row.Meta):
        db_table = "bgtasks_worker"
        verbose_name = _("worker")
        verbose_name_plural = _("workers")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.hostname}:{self.pid}"
