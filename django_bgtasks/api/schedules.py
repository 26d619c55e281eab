"""Making, listing, reading, changing and deleting schedules."""

from collections.abc import Mapping
from typing import Any

import django_filters  # type: ignore[import-untyped]
import msgspec
from django.core.exceptions import ValidationError
from django.db import IntegrityError
from django.db.models import QuerySet
from rest_framework.request import Request
from rest_framework.response import Response

from django_bgtasks import arguments, codec, masking, records, selection, timetable
from django_bgtasks.api import bodies, callers, etags, pages
from django_bgtasks.api.endpoint import Conflict, Endpoint, not_found, row_id
from django_bgtasks.definition import Definition
from django_bgtasks.exceptions import InvalidOption, Unstorable
from django_bgtasks.models import Schedule
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store import browse, tables
from django_bgtasks.store.transactions import locking, transactional

_CALL = {"args": b"[]", "kwargs": b"{}"}
# What can be written, with the value that POST and PUT assume. The rest of a record is ignored.
DEFAULTS = dict.fromkeys(timetable.RULES, b"null") | _CALL
DEFAULTS |= {"options": b"{}", "overlap": b"false", "status": b'"on"'}
_KINDS = ("cron", "every", "at")
_MOVING = (
    "next_run_at",
    "run_count",
    "last_run_at",
    "last_task_id",
    "skip_count",
    "last_skipped_at",
)


class ScheduleFilters(django_filters.FilterSet):  # type: ignore[misc]
    name = django_filters.CharFilter(lookup_expr="exact", help_text="The schedule's name.")
    task_name = django_filters.CharFilter(lookup_expr="exact", help_text="The task's name.")
    status = django_filters.ChoiceFilter(
        lookup_expr="exact",
        choices=ScheduleStatus.choices,
        help_text="on, off, finished or expired.",
    )
    search = django_filters.CharFilter(method="by_name", help_text="A part of the name.")

    def by_name(self, rows: QuerySet[Schedule], name: str, part: str) -> QuerySet[Schedule]:
        return rows.filter(browse.containing(part, ["name"]))


class ScheduleList(Endpoint):
    needs = {"GET": "view_schedule", "POST": "add_schedule"}

    def get(self, request: Request) -> Response:
        given = pages.query(request, [*ScheduleFilters.base_filters, "page_size", "cursor"])
        given["status"] = given.get("status", "").strip().lower()
        filters = ScheduleFilters(given, tables.schedules())
        if not filters.is_valid():
            raise ValidationError(filters.errors.as_data())
        [after], size = pages.cursor(given) or [0], pages.size(given)
        rows = list(filters.qs.filter(id__gt=after).order_by("id")[: size + 1])
        shown = [records.schedule(row) for row in rows[:size]]
        return pages.respond(request, shown, [shown[-1].id] if len(rows) > size else None)

    def post(self, request: Request) -> Response:
        row = Schedule()
        _write(row, _whole(request), {})
        return etags.created(request, *_tagged(row))


class ScheduleItem(Endpoint):
    needs = {
        "GET": "view_schedule",
        "PUT": "change_schedule",
        "PATCH": "change_schedule",
        "DELETE": "delete_schedule",
    }

    def get(self, request: Request, id: str) -> Response:
        return etags.respond(request, *_tagged(_find(tables.schedules(), id)))

    def put(self, request: Request, id: str) -> Response:
        return etags.respond(request, *_update(request, id, _whole(request)))

    def patch(self, request: Request, id: str) -> Response:
        body = _writable(request)
        if any(bytes(body.get(kind, b"null")) != b"null" for kind in _KINDS):
            # A rule of a new kind replaces the old one.
            body = {kind: msgspec.Raw(DEFAULTS[kind]) for kind in _KINDS} | body
        return etags.respond(request, *_update(request, id, body))

    @transactional
    def delete(self, request: Request, id: str) -> Response:
        row = _lock(request, id)
        if row.is_declared and not row.is_dormant:
            raise Conflict("It is declared in code, so it would come back. Set its status to off.")
        row.delete()
        return Response(status=204)


def _writable(request: Request) -> dict[str, msgspec.Raw]:
    body = bodies.read(request, records.Schedule.__struct_fields__)
    return {name: text for name, text in body.items() if name in DEFAULTS}


def _whole(request: Request) -> dict[str, msgspec.Raw]:
    body = _writable(request)
    bodies.require(body, "name", "task_name")
    return {name: msgspec.Raw(text) for name, text in DEFAULTS.items()} | body


@transactional
def _update(request: Request, id: str, body: bodies.Body) -> tuple[records.Schedule, str]:
    row = _lock(request, id)
    _write(row, body, msgspec.to_builtins(records.schedule(row)))
    return _tagged(row)


def _write(row: Schedule, body: bodies.Body, shown: Mapping[str, Any]) -> None:
    """Save the fields that differ from what the caller was `shown`."""
    given = bodies.values(body)
    if "max_runs" in given:
        given["max_runs"] = selection.number(given["max_runs"])
    changes = {k: v for k, v in given.items() if k not in shown or not _is_same(v, shown[k])}
    # The switch works on any schedule. All else decides what runs, or when.
    if changes.keys() - {"status"}:
        definition = callers.find(changes.get("task_name", row.task_name), "task_name")
        if isinstance(changes.get("options"), dict):
            changes["options"] = _options(changes["options"])
        if definition.name != row.task_name:
            # Under another function's parameter names, old secrets might show.
            changes |= _arguments(definition, _CALL | dict(body), dict.fromkeys(_CALL))
        elif edited := {name: body[name] for name in _CALL if name in changes}:
            stored = records.plain(codec.decode_call(row.payload, fetch=False))
            converted = _arguments(definition, edited, dict(zip(_CALL, stored, strict=True)))
            changes |= {name: converted[name] for name in edited}
    for name, value in changes.items():
        setattr(row, name, value)
    try:
        row.save()
    except IntegrityError:
        raise InvalidOption("Another schedule has this name.", "name") from None


def _is_same(given: object, shown: object) -> bool:
    try:
        # Unlike `==`, this tells true from 1.
        return codec.fingerprint(given) == codec.fingerprint(shown)
    except Unstorable:
        return False


def _arguments(
    definition: Definition, texts: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert `texts`. What they leave out, or leave masked, is taken from `stored`."""
    call = {}
    for name in _CALL:
        call[name] = texts[name] if name in texts else msgspec.json.encode(stored[name])
        if name in texts and masking.MASK.encode() in bytes(texts[name]):
            try:
                restored = masking.unmask(arguments.load(texts[name]), stored[name])
            except ValueError as error:
                raise InvalidOption(str(error), name) from None
            call[name] = msgspec.json.encode(restored)
    return dict(
        zip(_CALL, arguments.from_json(definition, call["args"], call["kwargs"]), strict=True)
    )


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return callers.using_options(given)
    except InvalidOption as error:
        raise InvalidOption(str(error), "options") from None


def _lock(request: Request, id: str) -> Schedule:
    row = _find(locking(tables.schedules(), skip_locked=False), id)
    etags.check(request, _tagged(row)[1])
    return row


def _find(rows: QuerySet[Schedule], id: str) -> Schedule:
    row = rows.filter(pk=row_id(id, "schedule")).first()
    if row is None:
        raise not_found("schedule")
    return row


def _tagged(row: Schedule) -> tuple[records.Schedule, str]:
    record = records.schedule(row)
    return record, etags.of(record, _MOVING, masked=row.payload)
