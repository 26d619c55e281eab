"""Defines the row that each worker process keeps alive with its heartbeat."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_bgtasks.models.base import InstantField, Row


class WorkerProcess(Row):
    """Stands for a process that runs tasks. The row is removed when its heartbeat stops."""

    # Random, so that a restarted process is never taken for the owner of the old one's tasks.
    id = models.BigIntegerField(primary_key=True)
    hostname = models.CharField(_("host"), max_length=255)
    pid = models.IntegerField(_("process id"))
    # The weight of each queue that it serves, by name. NULL means that it serves every queue.
    queues = models.JSONField(_("queues"), null=True)
    threads = models.IntegerField(_("threads"))
    async_tasks = models.IntegerField(_("async tasks"))
    # The `Release` that it runs. Only the process that syncs its worker's schedules sets this.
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
