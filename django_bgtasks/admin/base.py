"""What the pages share. They are not Django's change lists, which count and offset whole tables."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse_lazy
from django.utils.http import url_has_allowed_host_and_scheme

from django_bgtasks.admin.access import APP_LABEL, Access
from django_bgtasks.db import clock

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

View = Callable[..., HttpResponse]


class PageAdmin(_ModelAdmin):
    def routes(self) -> list[tuple[str, View, str]]:
        """Each page's path, view and name. All need the model's view permission."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        prefix = f"{APP_LABEL}_{self.opts.model_name}"
        return [
            path(route, self._guarded(view), name=f"{prefix}_{name}")
            for route, view, name in self.routes()
        ]

    # Django's own forms and buttons have no place here, not even beside a project's foreign key.
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def access(self, request: HttpRequest) -> Access:
        return Access(request, self.admin_site)

    def render(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = {"access": self.access(request), "now": clock.now(), "subtitle": None}
        context = self.admin_site.each_context(request) | shared | context
        return TemplateResponse(request, f"admin/{APP_LABEL}/{template}.html", context)

    def go_back(self, request: HttpRequest, default: str) -> HttpResponse:
        target = request.POST.get("next", "")
        is_safe = url_has_allowed_host_and_scheme(target, None) and target.startswith("/")
        return HttpResponseRedirect(target if is_safe else default)

    def log(
        self,
        request: HttpRequest,
        subjects: Iterable[tuple[object, str]],
        message: str,
        flag: int = CHANGE,
    ) -> None:
        """Add to the admin's log. A subject is a key and a name; a group's key is empty."""
        content_type = get_content_type_for_model(self.model)
        LogEntry.objects.bulk_create(
            LogEntry(
                user_id=request.user.pk,
                content_type_id=content_type.pk,
                object_id=str(key),
                object_repr=name[:200],
                action_flag=flag,
                change_message=message,
            )
            for key, name in subjects
        )

    def _guarded(self, view: View) -> View:
        @wraps(view)
        def permitted(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            if not self.has_view_permission(request):
                raise PermissionDenied
            return view(request, *args, **kwargs)

        guarded: Any = self.admin_site.admin_view(permitted)
        guarded.login_url = reverse_lazy("admin:login", current_app=self.admin_site.name)
        # Under ATOMIC_REQUESTS, a large retry would hold all of its locks until the end.
        for alias in connections:
            guarded = transaction.non_atomic_requests(alias)(guarded)
        return guarded  # type: ignore[no-any-return]
