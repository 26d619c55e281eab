"""The list of worker processes."""

from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from django_bgtasks.admin.base import PageAdmin, View
from django_bgtasks.store.reports import overview


class WorkerAdmin(PageAdmin):
    def routes(self) -> list[tuple[str, View, str]]:
        return [("", self.list_view, "changelist")]

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def list_view(self, request: HttpRequest) -> HttpResponse:
        return self.render(request, "workers", title=_("Workers"), workers=overview.workers())
