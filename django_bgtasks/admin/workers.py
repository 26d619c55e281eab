"""Defines the admin's page for workers."""

from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _

from django_bgtasks.admin.base import BaseAdmin
from django_bgtasks.store.reports import overview


class WorkerAdmin(BaseAdmin):
    """Lists the worker processes and the tasks that each holds."""

    def get_urls(self) -> list[URLPattern]:
        return [self.path("", self.list_view, "changelist")]

    def list_view(self, request: HttpRequest) -> HttpResponse:
        return self.render(request, "workers.html", title=_("Workers"), workers=overview.workers())
