"""Defines the base of every view, which takes only logins and throttles from the project."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from django.core.exceptions import ValidationError as DjangoValidationError
from django.db import DataError, InterfaceError, OperationalError
from django.utils.cache import patch_cache_control
from drf_spectacular.openapi import AutoSchema
from rest_framework import exceptions
from rest_framework.authentication import BaseAuthentication, SessionAuthentication
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.settings import api_settings
from rest_framework.views import exception_handler
from rest_framework.viewsets import GenericViewSet

from django_bgtasks.api import parsers
from django_bgtasks.api.fields import bad_request, by_field
from django_bgtasks.conf import settings
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.presentation import filters

logger = logging.getLogger(__name__)


class HTTPError(exceptions.APIException):
    """Answers with an error status that DRF has no exception for."""

    def __init__(self, status_code: int, detail: str) -> None:
        super().__init__(detail)
        self.status_code = status_code


class BaseViewSet(GenericViewSet[Any]):
    """Checks permissions, and sets each policy that DRF would take from the project's settings."""

    # The permission that each action needs.
    permissions: ClassVar[Mapping[str, str]]

    http_method_names = ["get", "post", "put", "patch", "delete", "head"]
    permission_classes = []
    parser_classes = [parsers.JSONParser]
    renderer_classes = [parsers.JSONRenderer]
    content_negotiation_class = parsers.JSONNegotiation
    filter_backends = []
    versioning_class = None
    schema: Any = AutoSchema()

    def get_authenticators(self) -> list[BaseAuthentication]:
        classes: Sequence[Any] = api_settings.DEFAULT_AUTHENTICATION_CLASSES or []
        # The admin's login always counts, or the docs page could not be used.
        if not any(issubclass(each, SessionAuthentication) for each in classes):
            classes = [*classes, SessionAuthentication]
        return [each() for each in classes]

    def initial(self, request: Request, *args: object, **kwargs: object) -> None:
        # Check the size before the login, whose CSRF check reads the body.
        size = filters.number(str(request.META.get("CONTENT_LENGTH", "")))
        # This leaves room for JSON's spaces and escapes, and for the fields beside the arguments.
        limit = 3 * settings.MAX_PAYLOAD + 100_000
        if isinstance(size, int) and size > limit:
            raise HTTPError(413, f"The body is over {limit:,} bytes. Send a key to the data.")
        if not isinstance(size, int) and "Transfer-Encoding" in request.headers:
            # Django would take such a body for an empty one.
            raise HTTPError(411, "Send the body with a Content-Length header, not in chunks.")
        super().initial(request, *args, **kwargs)

    def check_permissions(self, request: Request) -> None:
        if not request.successful_authenticator:
            raise exceptions.NotAuthenticated
        # A method that the view lacks goes on to its 405.
        if request.method in self.allowed_methods:
            self.check_action()

    def check_action(self) -> None:
        self.require(self.permissions[self.action])

    def require(self, codename: str) -> None:
        if not self.has_permission(codename):
            message = f"This needs the permission django_bgtasks.{codename}."
            raise exceptions.PermissionDenied(message)

    def has_permission(self, codename: str) -> bool:
        # As in the admin, whoever may change a row may view it.
        names = {
            f"django_bgtasks.{each}" for each in (codename, codename.replace("view", "change"))
        }
        user = self.request.user
        return hasattr(user, "has_perm") and any(map(user.has_perm, names))

    def get_exception_handler(self) -> Callable[..., Response | None]:
        return _exception_handler

    def finalize_response(
        self, request: Request, response: Response, *args: object, **kwargs: object
    ) -> Response:
        # A site-wide cache does not know that answers differ by token.
        patch_cache_control(response, private=True, no_cache=True)
        return super().finalize_response(request, response, *args, **kwargs)


def _exception_handler(error: Exception, context: dict[str, object]) -> Response | None:
    if isinstance(error, InvalidOption | DjangoValidationError):
        error = bad_request(by_field(error))
    elif isinstance(error, DataError):
        # Such as a NUL character in the user name of a login.
        error = exceptions.ParseError("The request holds a value that the database cannot take.")
    elif isinstance(error, OperationalError | InterfaceError):
        logger.error("The REST API cannot use the database.", exc_info=error)
        error = HTTPError(503, "The queue's database does not answer, or has not been migrated.")
        error.wait = 5  # type: ignore[attr-defined]  # DRF sends it as Retry-After.
    return exception_handler(error, context)
