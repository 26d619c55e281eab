"""Provides the base class and the helpers that the admin's pages share."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse, reverse_lazy
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import gettext as _

from django_bgtasks.db import clock
from django_bgtasks.models import Queue, Schedule, Task, WorkerProcess

# Django's classes take type parameters only in the stubs.
if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Model]
else:
    _ModelAdmin = admin.ModelAdmin

Context = dict[str, object]
View = Callable[..., HttpResponse]

_MODELS: dict[str, type[Model]] = {
    "task": Task,
    "queue": Queue,
    "worker": WorkerProcess,
    "schedule": Schedule,
}


def admin_url(site: admin.AdminSite, name: str, *args: object) -> str:
    """Return the path of one of this app's pages, such as "task_change"."""
    return reverse(f"admin:django_bgtasks_{name}", args=args, current_app=site.name)


def view_permissions(request: HttpRequest, site: admin.AdminSite) -> dict[str, bool]:
    """Return whether the user may view each model on `site`. Templates know it as `can_view`."""
    return {
        name: site.is_registered(model) and site.get_model_admin(model).has_view_permission(request)
        for name, model in _MODELS.items()
    }


def require_permissions(request: HttpRequest, *codenames: str) -> None:
    if not request.user.has_perms([f"django_bgtasks.{codename}" for codename in codenames]):
        raise PermissionDenied


class BaseAdmin(_ModelAdmin):
    """Replaces all of a `ModelAdmin`'s views with its own.

    Django's change list counts the whole table and pages by offset, which is too slow here.
    """

    # These also hide Django's add, edit and delete buttons beside a project's foreign key.
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def path(self, route: str, view: View, name: str) -> URLPattern:
        """Return the URL pattern for a view, which will need the model's view permission."""

        @wraps(view)
        def checked_view(request: HttpRequest, **kwargs: str) -> HttpResponse:
            if not self.has_view_permission(request):
                raise PermissionDenied
            return view(request, **kwargs)

        wrapped = self.admin_site.admin_view(checked_view)
        # For LoginRequiredMiddleware.
        vars(wrapped)["login_url"] = reverse_lazy("admin:login", current_app=self.admin_site.name)
        # Under ATOMIC_REQUESTS, a large retry would hold all of its locks until the end.
        for alias in connections:
            wrapped = transaction.non_atomic_requests(alias)(wrapped)
        return path(route, wrapped, name=f"django_bgtasks_{self.opts.model_name}_{name}")

    def post_path(self, route: str, view: View, name: str) -> URLPattern:
        """Return the URL pattern for a view that only takes forms.

        After an expired session, the login page leads here with a GET. That goes back to the form.
        """

        def post_or_return(request: HttpRequest, **kwargs: str) -> HttpResponse:
            if request.method == "POST":
                return view(request, **kwargs)
            messages.warning(request, _("Nothing was changed, as you had to log in. Try again."))
            return HttpResponseRedirect(self.next_url(request))

        return self.path(route, post_or_return, name)

    def url(self, name: str, *args: object) -> str:
        return admin_url(self.admin_site, name, *args)

    def next_url(self, request: HttpRequest) -> str:
        """Return the page that a form was posted from, or else the model's list."""
        # It is in the URL, as a login on the way drops the body.
        url = request.GET.get("next", "")
        if url.startswith("/") and url_has_allowed_host_and_scheme(url, None):
            return url
        return self.url(f"{self.opts.model_name}_changelist")

    def render(self, request: HttpRequest, template: str, **context: object) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {
            **self.admin_site.each_context(request),
            "request": request,
            "can_view": view_permissions(request, self.admin_site),
            "now": clock.now(),
            "subtitle": None,
        }
        return TemplateResponse(request, f"admin/django_bgtasks/{template}", shared | context)

    def log(
        self, request: HttpRequest, objects: Mapping[str, str], message: str, flag: int = CHANGE
    ) -> None:
        """Add an entry to the admin's log for each of `objects`, which maps ids to names."""
        LogEntry.objects.bulk_create(
            LogEntry(
                user_id=request.user.pk,
                content_type_id=get_content_type_for_model(self.model).pk,
                object_id=object_id,
                object_repr=name[:200],
                action_flag=flag,
                change_message=message,
            )
            for object_id, name in objects.items()
        )
