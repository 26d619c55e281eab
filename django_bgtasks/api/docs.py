"""Serves the OpenAPI document and Swagger UI.

drf-spectacular's own views would need entries in INSTALLED_APPS, a template engine and
`collectstatic`. These views serve Swagger UI's files straight from the sidecar package.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import drf_spectacular_sidecar
from django.conf import global_settings, settings
from django.contrib.auth.views import redirect_to_login
from django.http import HttpResponse, HttpResponseBase
from django.middleware.csrf import get_token
from django.shortcuts import resolve_url
from django.urls import NoReverseMatch, is_valid_path
from django.utils.encoding import escape_uri_path
from django.utils.html import format_html
from django.views.static import serve
from rest_framework.exceptions import NotAuthenticated, NotFound, PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response

from django_bgtasks.api import schema
from django_bgtasks.api.base import BaseViewSet

_OWN = Path(__file__).parent / "swagger"
_SIDECAR = Path(*drf_spectacular_sidecar.__path__, "static/drf_spectacular_sidecar/swagger-ui-dist")
_FOLDER_OF = {
    "start.js": _OWN,
    **dict.fromkeys(["swagger-ui.css", "swagger-ui-bundle.js", "favicon-32x32.png"], _SIDECAR),
}


def _login_url() -> str | None:
    """Return `LOGIN_URL`, or the admin's login page if Django's default for that leads nowhere."""
    for name in (settings.LOGIN_URL, "admin:login"):
        with suppress(NoReverseMatch):
            url = resolve_url(name)
            if url != global_settings.LOGIN_URL or is_valid_path(url):
                return url
    return None


class DocsViewSet(BaseViewSet):
    """Shows the `patterns` of the API to whoever may use any of them."""

    patterns: Sequence[Any] = ()

    def check_action(self) -> None:
        needed = {name for url in self.patterns for name in url.callback.cls.permissions.values()}
        if not any(map(self.has_permission, needed)):
            raise PermissionDenied("This needs a permission of django_bgtasks.")

    def handle_exception(self, exc: Exception) -> Any:
        """Send a browser that opens the docs page without a login to the site's login page."""
        wants_page = self.action == "page" and "text/html" in self.request.headers.get("Accept", "")
        if isinstance(exc, NotAuthenticated) and wants_page and (url := _login_url()):
            return redirect_to_login(self.request.get_full_path(), url)
        return super().handle_exception(exc)

    @property
    def prefix(self) -> str:
        return escape_uri_path(self.request.path).rstrip("/").rpartition("/")[0]

    def document(self, request: Request) -> Response:
        return Response(schema.document(self.patterns, self.prefix))

    def page(self, request: Request) -> HttpResponse:
        page = format_html(
            (_OWN / "index.html").read_text(encoding="utf-8"),
            files=f"{self.prefix}/docs",
            schema=f"{self.prefix}/schema",
            header=settings.CSRF_HEADER_NAME.removeprefix("HTTP_").replace("_", "-"),
            token=get_token(request._request),
        )
        return HttpResponse(page)

    def file(self, request: Request, name: str) -> HttpResponseBase:
        if name not in _FOLDER_OF:
            raise NotFound("There is no such file.")
        return serve(request._request, name, str(_FOLDER_OF[name]))
