"""Lists are paged by cursor and never counted, so their cost does not grow with the table."""

import re
from contextlib import suppress
from typing import Any

from rest_framework.exceptions import NotFound, ValidationError
from rest_framework.pagination import Cursor, CursorPagination
from rest_framework.request import Request
from rest_framework.response import Response

from django_bgtasks import validators
from django_bgtasks.presentation import filters
from django_bgtasks.store.reports import listing


class Pagination(CursorPagination):
    """Pages forwards only, by the `query` that the view has validated."""

    ordering = "id"
    has_next = False
    # A cursor's position is an id, after the sort value if the order has one.
    position_pattern = r"([0-9]{1,19})"

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> Any:
        self.page_size = view.query["page_size"]
        return super().paginate_queryset(queryset, request, view)

    def decode_cursor(self, request: Request) -> Cursor | None:
        if not request.query_params.get("cursor"):
            return None
        with suppress(NotFound):
            if (cursor := super().decode_cursor(request)) and not cursor.reverse:
                match = re.fullmatch(self.position_pattern, str(cursor.position))
                if match and int(match[1]) <= validators.LARGEST_ID:
                    return cursor
        raise ValidationError({"cursor": ["This is not a cursor of this list. Follow `next`."]})

    def get_paginated_response(self, data: object) -> Response:
        return Response({"results": data, "next": self.get_next_link()})

    def get_paginated_response_schema(self, schema: object) -> dict[str, object]:
        advice = "Follow it until it is null. A page may be short or empty with more to come."
        fields = {"results": schema, "next": {"type": ["string", "null"], "description": advice}}
        return {"type": "object", "properties": fields, "required": [*fields]}

    def get_schema_operation_parameters(self, view: object) -> list[object]:
        return []  # The view's query serializer describes them.


class TaskPagination(Pagination):
    """Has the store find each page of tasks, as it reads only a bounded part of the table."""

    def paginate_queryset(self, queryset: object, request: Request, view: Any = None) -> Any:
        self.base_url = request.build_absolute_uri()
        wanted = filters.cleaned_filters(view.query)
        ordering, size = view.query["ordering"], view.query["page_size"]
        if ordering.removeprefix("-") in listing.SORTED_IN_MEMORY:
            self.position_pattern = r"-?[0-9]{1,30}_([0-9]{1,19})"
        cursor = self.decode_cursor(request)
        after = tuple(map(int, str(cursor.position).split("_"))) if cursor else ()
        tasks, last = listing.sorted_page(wanted, ordering, after, size)
        self.last: Any = "_".join(map(str, last))
        return tasks

    def get_next_link(self) -> str | None:
        return self.encode_cursor(Cursor(0, False, position=self.last)) if self.last else None
