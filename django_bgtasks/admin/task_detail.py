"""Builds the template context of one task's page."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest
from django.utils.translation import gettext as _

from django_bgtasks import registry
from django_bgtasks.admin import dependency_graph
from django_bgtasks.admin.base import Context
from django_bgtasks.admin.task_actions import available_actions
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.db import clock
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import ActionRecord, Checkpoint, Limit, Queue, Schedule, Task, TaskError
from django_bgtasks.presentation import formatting, health, masking, redaction
from django_bgtasks.status import CANCELLABLE, PENDING, Status, WaitingFor
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.checkpoints import MAIN
from django_bgtasks.store.reports import lineage, overview
from django_bgtasks.store.reports.overview import WorkerState

_MAX_EVENTS = 25
_MAX_CHECKPOINTS = 20
_MAX_ARGUMENTS = 100
_MAX_SLOT_HOLDERS = 5


class Event(NamedTuple):
    """Holds one entry of a task's timeline."""

    at: datetime
    # The entry is drawn in the colour of this status.
    colour: str
    text: str
    started_at: datetime | None = None
    error: TaskError | None = None


def get_context(request: HttpRequest, task: Task) -> Context:
    related = lineage.around(task.pk)
    errors = redaction.last_errors(task, _MAX_EVENTS + 1)
    workers = overview.processes()
    definition, stored = registry.lookup(task.name), StoredOptions.decode(task.terms)
    context: Context = {
        "task": task,
        "actions": available_actions(request, {task.status}, [task]),
        "result": task.encoded_result and _format_stored(task.encoded_result),
        "no_worker": not health.count_alive(workers),
        "progress": task.progress,
        "checkpoints": _checkpoints(task),
        "error": errors[0] if errors else None,
        "events": _timeline(task, errors[:_MAX_EVENTS]),
        "has_older_errors": len(errors) > _MAX_EVENTS,
        "lineage": related,
        "graph": related and dependency_graph.draw(related),
        "retries": definition.retries_for(stored) if definition else stored.retries,
        "worker": next((w.process for w in workers if w.process.pk == task.worker_id), None),
    }
    if task.status in CANCELLABLE:
        # Only their names, as a value may be a credential.
        sent = task.messages.order_by("name", "id").values_list("name", flat=True)
        context["unread_values"] = list(sent[:_MAX_CHECKPOINTS])
    if task.schedule_id:
        context["schedule"] = Schedule.objects.only("name").filter(pk=task.schedule_id).first()
    if task.status in PENDING:
        context |= _reasons_to_wait(task, stored, workers)
    elif task.status == Status.RUNNING:
        context["is_stuck"] = overview.stuck().filter(pk=task.pk).exists()
    return context | _arguments(task)


def _reasons_to_wait(task: Task, stored: StoredOptions, workers: list[WorkerState]) -> Context:
    is_blocked = task.waiting_for == WaitingFor.LIMIT
    context: Context = {
        "is_pending": True,
        "is_due": task.status == Status.READY or is_blocked,
        "is_paused": Queue.objects.filter(name=task.queue_name, paused=True).exists(),
        "is_served": any(worker.serves(task.queue_name) for worker in workers),
        "wait": task.wait,
    }
    # Only while it has its unique key can a call still put it off.
    if task.unique_key:
        context |= {"debounce": stored.debounce, "debounce_max": stored.debounce_max}
    if is_blocked and task.limit_key:
        name = limits.name_of(task.limit_key, task.name)
        row = Limit.objects.filter(name=name).values_list(*limits.Allowance._fields).first()
        context |= {
            "limit": limits.Allowance(*row or ()),
            "shared_limit": name.strip() if name != task.name else None,
            "slot_holders": overview.slot_holders(task.limit_key, _MAX_SLOT_HOLDERS),
        }
    return context


def _arguments(task: Task) -> Context:
    try:
        named = masking.arguments(task.name, task.payload)
    except Undecodable as error:
        return {"arguments_error": str(error)}
    shown = [(name, formatting.value(value)) for name, value in named[:_MAX_ARGUMENTS]]
    # The keys are made from the arguments, so they may contain a masked one.
    keys = {"limit_key": task.limit_key, "fair_key": task.fair_key}
    is_secret = any(keys.values()) and masking.holds_secrets(task.name, task.payload)
    return {
        "arguments": shown,
        "unlisted_arguments": len(named) - len(shown),
        **{name: MASK if is_secret else key for name, key in keys.items() if key},
    }


def _format_stored(encoded: str) -> str:
    try:
        return formatting.value(masking.stored(encoded))
    except Undecodable as error:
        return str(error)


def _checkpoints(task: Task) -> list[tuple[str, datetime, str | None]]:
    """Return the name, time and value of each checkpoint, step and saved loop position.

    Only the checkpoint gets its value, because a step often returns a credential.
    """
    rows = Checkpoint.objects.filter(task=task).defer("value")
    main = rows.filter(name=MAIN).values_list("updated_at", "value")
    others = rows.exclude(name=MAIN).order_by("-id")[:_MAX_CHECKPOINTS]
    return [
        *((_("checkpoint"), at, _format_stored(value)) for at, value in main),
        # The last word of these names is a hash.
        *((row.name.rsplit(" ", 1)[0], row.updated_at, None) for row in others),
    ]


def _timeline(task: Task, errors: list[TaskError]) -> list[Event]:
    """Return what has happened to the task, newest first."""
    events = [Event(task.created_at, Status.CANCELLED, _("Enqueued"))]
    for error in reversed(errors):
        text = _("Attempt %s") % error.attempt if error.started_at else _("While waiting")
        events.append(Event(error.created_at, Status.FAILED, text, error.started_at, error))
    if task.status == Status.RUNNING and task.started_at:
        events.append(Event(task.started_at, task.status, _("Attempt %s started") % task.attempts))
    elif task.status == Status.SUCCEEDED and task.finished_at:
        text = _("Attempt %s succeeded") % task.attempts
        events.append(Event(task.finished_at, task.status, text, task.started_at))
    elif task.status == Status.CANCELLED and task.finished_at:
        events.append(Event(task.finished_at, task.status, _("Cancelled")))
    for at, action, actor in _actions(task):
        text = _("%(action)s by %(user)s") % {"action": action, "user": actor}
        events.append(Event(at, Status.WAITING, text))
    return sorted(events, key=lambda event: clock.aware(event.at))[::-1]


def _actions(task: Task) -> Iterator[tuple[datetime, str, str]]:
    """Yield the time, the name and the actor of the last things that people did to the task."""
    entries = LogEntry.objects.filter(
        content_type=get_content_type_for_model(task), object_id=str(task.pk)
    )
    for entry in entries.select_related("user")[:_MAX_EVENTS]:
        yield entry.action_time, entry.get_change_message().rstrip("."), str(entry.user)
    for record in ActionRecord.objects.filter(task=task).order_by("-id")[:_MAX_EVENTS]:
        yield record.created_at, str(ActionRecord.Action(record.action).label), record.actor
