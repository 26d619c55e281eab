"""What one visitor may see and do on one admin site."""

from functools import cached_property
from typing import NamedTuple

from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest
from django.urls import reverse
from django.utils.translation import gettext as _

from django_bgtasks.models import Queue, Schedule, Task, WorkerProcess

APP_LABEL = "django_bgtasks"


def page_url(site: AdminSite, name: str, *args: object) -> str:
    return reverse(f"admin:{APP_LABEL}_{name}", args=args, current_app=site.name)


class Tab(NamedTuple):
    name: str
    label: str
    url: str


class Access:
    """Templates ask `access.sees.task` and `access.may.retry_task`."""

    def __init__(self, request: HttpRequest, site: AdminSite) -> None:
        self.request, self.site = request, site

    @cached_property
    def sees(self) -> dict[str, bool]:
        models = {"task": Task, "queue": Queue, "worker": WorkerProcess, "schedule": Schedule}
        return {name: self._sees(model) for name, model in models.items()}

    @cached_property
    def may(self) -> dict[str, bool]:
        codenames = ("retry_task", "cancel_task", "change_task", "delete_task", "pause_queue")
        return {name: self.request.user.has_perm(f"{APP_LABEL}.{name}") for name in codenames}

    def require(self, *codenames: str) -> None:
        if not all(self.may[codename] for codename in codenames):
            raise PermissionDenied

    def url(self, name: str, *args: object) -> str:
        return page_url(self.site, name, *args)

    @cached_property
    def overview_url(self) -> str:
        return reverse("admin:app_list", args=[APP_LABEL], current_app=self.site.name)

    def tabs(self) -> list[Tab]:
        pages = [
            ("task", "task_changelist", _("Tasks")),
            ("task", "task_failures", _("Failures")),
            ("schedule", "schedule_changelist", _("Schedules")),
            ("queue", "queue_changelist", _("Queues")),
            ("worker", "workerprocess_changelist", _("Workers")),
        ]
        return [
            Tab("overview", _("Overview"), self.overview_url),
            *(Tab(name, label, self.url(name)) for kind, name, label in pages if self.sees[kind]),
        ]

    def _sees(self, model: type[Model]) -> bool:
        if not self.site.is_registered(model):
            return False
        return self.site.get_model_admin(model).has_view_permission(self.request)
