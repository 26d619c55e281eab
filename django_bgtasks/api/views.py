"""Defines the viewsets. Their docstrings appear in the OpenAPI document."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from django.db.models import QuerySet
from rest_framework.decorators import action
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from django_bgtasks import validators
from django_bgtasks.api import etags
from django_bgtasks.api.base import BaseViewSet, HTTPError
from django_bgtasks.api.fields import QuerySerializer, StrictSerializer
from django_bgtasks.api.pagination import Pagination, TaskPagination
from django_bgtasks.api.parsers import parsed
from django_bgtasks.api.schema import ResourceSchema
from django_bgtasks.api.serializers import (
    MessageSerializer,
    NewScheduleSerializer,
    NewTaskSerializer,
    QueueChangeSerializer,
    ScheduleChangeSerializer,
    ScheduleQuerySerializer,
    TaskChangeSerializer,
    TaskQuerySerializer,
)
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.models import Schedule, Task
from django_bgtasks.presentation import filters, serializers
from django_bgtasks.status import CANCELLABLE, RETRYABLE, Status, WaitingFor
from django_bgtasks.store import actions, queues, waits
from django_bgtasks.store.reports import overview, search

# For each status that can be asked for: its permission, the change, and the statuses it applies to.
_CHANGES = {
    Status.CANCELLED: ("cancel_task", actions.cancel, CANCELLABLE),
    Status.READY: ("retry_task", actions.retry, RETRYABLE),
}
_WAKE = ("wake_task", waits.end_sleeps, (Status.WAITING,))


class ResourceViewSet(BaseViewSet):
    """Serves a resource that can be listed."""

    # The serializer of each action's body, or of the list's query.
    serializer_classes: ClassVar[Mapping[str, type[StrictSerializer]]] = {}
    pagination_class = Pagination
    schema = ResourceSchema()

    def get_serializer_class(self) -> type[StrictSerializer]:
        return self.serializer_classes.get(self.action, QuerySerializer)

    def validate(self, data: object, instance: object = None) -> Any:
        self.serializer: Any = self.get_serializer(instance, data=data)
        self.serializer.is_valid(raise_exception=True)
        return self.serializer

    def list(self, request: Request) -> Response:
        self.query = self.validate(request.query_params).validated_data
        return self.get_paginated_response(self.page())

    def page(self) -> Sequence[msgspec.Struct]:
        raise NotImplementedError


class RowViewSet(ResourceViewSet):
    """Serves a resource whose rows have ids and ETags."""

    lookup_field = "id"
    serialize: ClassVar[Callable[[Any], msgspec.Struct]]

    def create(self, request: Request) -> Response:
        row = self.validate(request.data).save()
        data, etag = self.with_etag(row)
        location = request.build_absolute_uri(f"{request.path.rstrip('/')}/{row.pk}")
        return Response(data, status=201, headers={"ETag": etag, "Location": location})

    def retrieve(self, request: Request, id: str) -> Response:
        return etags.respond(request, *self.with_etag(self.get_object()))

    def get_object(self, *, lock: bool = False) -> Any:
        """Return the row. With `lock`, also hold its lock and check `If-Match`."""
        rows = locking(self.get_queryset(), skip_locked=False) if lock else self.get_queryset()
        try:
            row = rows.get(pk=filters.row_id(self.kwargs["id"], "id"))
        except (ValueError, rows.model.DoesNotExist):
            raise NotFound(f"There is no such {self.basename}.") from None
        if lock and "If-Match" in self.request.headers:
            etags.check(self.request, self.with_etag(row)[1])
        return row

    def with_etag(self, row: Task | Schedule) -> tuple[msgspec.Struct, str]:
        data = type(self).serialize(row)
        return data, etags.of(data, row.payload)


class TaskViewSet(RowViewSet):
    """Cancelling needs `cancel_task`, retrying `retry_task`, and waking or sending `wake_task`."""

    permissions = dict.fromkeys(["list", "retrieve", "partial_update", "messages"], "view_task")
    permissions |= {"create": "add_task"}
    serializer_classes = {
        "list": TaskQuerySerializer,
        "create": NewTaskSerializer,
        "partial_update": TaskChangeSerializer,
        "messages": MessageSerializer,
    }
    pagination_class = TaskPagination
    serialize = serializers.detail

    def get_queryset(self) -> QuerySet[Task]:
        return Task.objects.all()

    def page(self) -> Sequence[serializers.TaskSummary]:
        return [
            serializers.summary(task) for task in self.paginate_queryset(Task.objects.all()) or ()
        ]

    def create(self, request: Request) -> Response:
        response = super().create(request)
        # `unique` may answer with someone else's task. Show this caller only what it sent.
        if self.serializer.call.unique_key is not None and not self.has_permission("view_task"):
            if self.serializer.instance.payload != self.serializer.call.payload:
                response.data.args = response.data.kwargs = None
            for name in ("title", "description", "ref"):
                if getattr(response.data, name) != self.serializer.initial_data.get(name):
                    setattr(response.data, name, None)
        return response

    def partial_update(self, request: Request, id: str) -> Response:
        serializer = self.validate(request.data)
        return self._change(serializer.validated_data.get("status"), serializer.initial_data)

    @transactional
    def _change(self, wanted: Any, body: Mapping[str, object]) -> Response:
        permission, change, possible = _CHANGES.get(wanted, ("view_task", None, ()))
        if wanted == Status.READY and self.get_object().waiting_for == WaitingFor.SLEEP:
            permission, change, possible = _WAKE
        self.require(permission)
        task = self.get_object(lock=True)
        # A client may send back the whole task that it fetched.
        if others := [name for name in body if name not in {"status", *etags.VOLATILE}]:
            shown = msgspec.to_builtins(serializers.detail(task))
            if edited := [name for name in others if parsed(body[name], name) != shown[name]]:
                raise HTTPError(409, f"Only the status can be changed, not {', '.join(edited)}.")
        if wanted not in (None, task.status):
            if change is None or task.status not in possible:
                raise HTTPError(409, f"A task that is {task.status} cannot be made {wanted}.")
            change(Task.objects.filter(pk=task.pk), by=str(self.request.user))
        return self.retrieve(self.request, task.pk)

    @action(methods=["post"], detail=True)
    def messages(self, request: Request, id: str) -> Response:
        self.require("wake_task")
        message, task = self.validate(request.data).validated_data, self.get_object()
        if not task.send(**message):
            raise HTTPError(409, "A task that has succeeded or was cancelled takes no value.")
        return Response(status=204)


class ScheduleViewSet(RowViewSet):
    """A schedule that is declared in code can only be switched on or off."""

    permissions = {
        "list": "view_schedule",
        "retrieve": "view_schedule",
        "create": "add_schedule",
        "update": "change_schedule",
        "partial_update": "change_schedule",
        "destroy": "delete_schedule",
    }
    serializer_classes = {
        "list": ScheduleQuerySerializer,
        "create": NewScheduleSerializer,
        "update": NewScheduleSerializer,
        "partial_update": ScheduleChangeSerializer,
    }
    serialize = serializers.schedule

    def get_queryset(self) -> QuerySet[Schedule]:
        return Schedule.objects.all()

    def page(self) -> Sequence[serializers.Schedule]:
        exact = {k: v for k, v in self.query.items() if k in ("name", "task_name", "status")}
        rows = Schedule.objects.filter(**exact)
        if "search" in self.query:
            rows = rows.filter(search.containing(self.query["search"], ["name"]))
        return [serializers.schedule(row) for row in self.paginate_queryset(rows) or ()]

    def update(self, request: Request, id: str) -> Response:
        # The body is read first, so that a slow client holds no lock.
        return etags.respond(request, *self._save(request.data))

    partial_update = update

    @transactional
    def _save(self, data: object) -> tuple[msgspec.Struct, str]:
        return self.with_etag(self.validate(data, self.get_object(lock=True)).save())

    @transactional
    def destroy(self, request: Request, id: str) -> Response:
        row = self.get_object(lock=True)
        if row.is_declared and not row.is_dormant:
            raise HTTPError(409, "It is declared in code, so it would return. Switch it off.")
        row.delete()
        return Response(status=204)


class QueueViewSet(ResourceViewSet):
    """Every valid name is a queue, used or not. Pausing and resuming also need `pause_queue`."""

    permissions = dict.fromkeys(["list", "retrieve", "partial_update"], "view_queue")
    serializer_classes = {"partial_update": QueueChangeSerializer}
    lookup_field = "name"
    lookup_value_converter = "path"

    def page(self) -> Sequence[serializers.Queue]:
        return [serializers.queue(state) for state in overview.queues()]

    def retrieve(self, request: Request, name: str) -> Response:
        name = _queue_name(name)
        state = next((each for each in overview.queues() if each.name == name), None)
        if state is None:
            workers = sum(each.serves(name) for each in overview.processes())
            state = overview.QueueState(name, workers=workers)
        return Response(serializers.queue(state))

    def partial_update(self, request: Request, name: str) -> Response:
        self.require("pause_queue")
        paused = self.validate(request.data).validated_data["paused"]
        queues.set_paused(_queue_name(name), paused)
        return self.retrieve(request, name)


class WorkerViewSet(ResourceViewSet):
    """Each worker is one process, listed with the tasks that it holds."""

    permissions = {"list": "view_workerprocess"}

    def page(self) -> Sequence[serializers.Worker]:
        return [serializers.worker(state) for state in overview.workers()]


def _queue_name(text: str) -> str:
    with suppress(ValueError):
        return validators.queue_name(text)
    raise NotFound("There is no such queue.")
