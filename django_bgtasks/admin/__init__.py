"""Adds the queue's pages to Django's admin. For a site of your own, call `register(site)`."""

from django.contrib import admin

from django_bgtasks.admin.queues import QueueAdmin
from django_bgtasks.admin.schedules import ScheduleAdmin
from django_bgtasks.admin.tasks import TaskAdmin
from django_bgtasks.admin.workers import WorkerAdmin
from django_bgtasks.models import Queue, Schedule, Task, WorkerProcess

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Add the pages for tasks, schedules, queues and workers to `site`."""
    site.register(Task, TaskAdmin)
    site.register(Schedule, ScheduleAdmin)
    site.register(Queue, QueueAdmin)
    site.register(WorkerProcess, WorkerAdmin)


register(admin.site)
