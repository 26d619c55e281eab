"""Makes the OpenAPI document with drf-spectacular, apart from the project's own."""

from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from http import HTTPStatus
from threading import Lock
from typing import Any

import msgspec
from django.urls import URLPattern
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.settings import SPECTACULAR_DEFAULTS, patched_settings
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse

from django_bgtasks import validators
from django_bgtasks.api import task_schemas
from django_bgtasks.api.base import BaseViewSet
from django_bgtasks.api.task_schemas import REF_TEMPLATE, Schema, ref
from django_bgtasks.presentation import serializers

# For each action: its operation id, its status on success, and its other statuses.
_ACTIONS = {
    "list": ("list_{}s", 200, []),
    "create": ("create_{}", 201, [413, 415]),
    "retrieve": ("get_{}", 200, [304, 404]),
    "update": ("replace_{}", 200, [404, 412, 413, 415]),
    "partial_update": ("change_{}", 200, [404, 409, 412, 413, 415]),
    "messages": ("send_to_{}", 204, [404, 409, 413, 415]),
    "destroy": ("delete_{}", 204, [404, 409, 412]),
}
_SUMMARIES = {
    "create_task": "Enqueue a task",
    "change_task": "Cancel, retry or wake",
    "send_to_task": "Send a value",
}
_RESPONSES = [
    serializers.TaskSummary,
    serializers.TaskDetail,
    serializers.Schedule,
    serializers.Queue,
    serializers.Worker,
]
_TEXT = {"type": "string"}
_ERRORS = {
    "Problem": {"type": "object", "properties": {"detail": _TEXT}, "required": ["detail"]},
    "BadInput": {
        "type": "object",
        "description": "Messages by field, or one `detail` for a body that cannot be read.",
        "additionalProperties": {"type": ["array", "string"], "items": _TEXT},
    },
}
# These replace the project's settings while the document is made.
_SETTINGS = {
    name: value
    for name, value in SPECTACULAR_DEFAULTS.items()
    if not name.startswith("SERVE_") and name != "DEFAULT_GENERATOR_CLASS"
} | {
    "TITLE": "Background tasks",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "",
    "COMPONENT_SPLIT_PATCH": False,
    "POSTPROCESSING_HOOKS": [],
}
_settings_lock = Lock()


class ResourceSchema(AutoSchema):
    """Tells drf-spectacular what it cannot infer: responses, errors, ETags and permissions."""

    view: Any

    def get_operation_id(self) -> str:
        return _ACTIONS[self.view.action][0].format(self.view.basename)

    def get_summary(self) -> str:
        name = self.get_operation_id()
        return _SUMMARIES.get(name, name.replace("_", " ").capitalize())

    def get_description(self) -> str:  # type: ignore[override]
        return f"Needs `{self.view.permissions[self.view.action]}`. {self.view.__doc__}"

    def get_override_parameters(self) -> list[Any]:
        if self.view.action == "list":
            query = self.view.get_serializer()
            return [query] if query.fields else []
        if self.view.lookup_field != "id":
            return []
        etag = OpenApiParameter("ETag", str, "header", response=[200, 201])
        condition = "If-None-Match" if self.method == "GET" else "If-Match"
        ids = {"type": "integer", "minimum": 1, "maximum": validators.LARGEST_ID}
        of_row = [OpenApiParameter("id", ids, "path"), OpenApiParameter(condition, str, "header")]
        if self.view.action == "messages":
            return of_row[:1]
        return [etag, *of_row] if self.view.detail else [etag]

    def get_response_serializers(self) -> Any:
        _, success, others = _ACTIONS[self.view.action]
        response = self.view.basename.capitalize()
        if response == "Task":
            response += "Summary" if self.view.action == "list" else "Detail"
        bodies = {success: ref(response), 204: None, 304: None, 400: ref("BadInput")}
        return {
            status: OpenApiResponse(bodies.get(status, ref("Problem")), HTTPStatus(status).phrase)
            for status in sorted([success, *others, 400, 401, 403, 429, 503])
        }


def document(patterns: Sequence[URLPattern], prefix: str) -> Schema:
    """Return the document of `patterns`, which are served under the path `prefix`."""
    logins = tuple(map(type, BaseViewSet().get_authenticators()))
    result = deepcopy(_generate(tuple(patterns), logins))
    _, schemas = msgspec.json.schema_components(_RESPONSES, ref_template=REF_TEMPLATE)
    result["components"]["schemas"] |= schemas | _ERRORS
    task_schemas.add_to(result)
    return result | {"paths": {prefix + path: each for path, each in result["paths"].items()}}


@lru_cache(maxsize=1)
def _generate(patterns: tuple[URLPattern, ...], logins: tuple[type, ...]) -> Schema:
    # Cached, so that drf-spectacular's global settings are replaced only once.
    with _settings_lock, patched_settings(_SETTINGS), GENERATOR_STATS.silence():
        generator: Any = SchemaGenerator(patterns=patterns)  # type: ignore[no-untyped-call]
        return dict(generator.get_schema(public=True))
