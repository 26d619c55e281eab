"""One task's page: what it was given, what became of it, and why it is where it is."""

from datetime import datetime
from typing import Any, NamedTuple

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.utils.translation import gettext as _

from django_bgtasks import registry
from django_bgtasks.admin import actions, graph
from django_bgtasks.admin.access import Access
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.db import clock
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Checkpoint, Limit, Queue, Schedule, Task, TaskError
from django_bgtasks.presentation import formatting, masking
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.checkpoint_entries import MAIN
from django_bgtasks.store.reports import lineage, overview

_EVENTS = 25
_CHECKPOINTS = 20
_ARGUMENTS = 100


class Event(NamedTuple):
    at: datetime
    tone: str
    text: str
    took: float | None = None
    error: TaskError | None = None


def context(access: Access, task: Task) -> dict[str, Any]:
    around = lineage.around(task.pk)
    errors = list(TaskError.objects.filter(task=task).order_by("-id")[: _EVENTS + 1])
    workers = overview.processes()
    definition, terms = registry.lookup(task.name), StoredOptions.decode(task.terms)
    page = {
        "task": task,
        "token": actions.token(task),
        "actions": actions.offered(access, {task.status}),
        "result": task.encoded_result and _stored(task.encoded_result),
        "no_worker": not any(worker.is_alive for worker in workers),
        "progress": task.progress,
        "checkpoints": _checkpoints(task),
        "error": errors[0] if errors else None,
        "events": _events(task, errors[:_EVENTS]),
        "has_older_errors": len(errors) > _EVENTS,
        "lineage": around,
        "graph": around and graph.draw(around),
        "retries": definition.retries_under(terms) if definition else terms.retries,
        "worker": next((w.process for w in workers if w.process.pk == task.worker_id), None),
    } | _arguments(task)
    if task.schedule_id and access.sees["schedule"]:
        page["schedule"] = Schedule.rows.only("name").filter(pk=task.schedule_id).first()
    if task.status == Status.READY:
        page["is_paused"] = Queue.objects.filter(name=task.queue_name, paused=True).exists()
        page["is_served"] = any(worker.serves(task.queue_name) for worker in workers)
    elif task.status == Status.RUNNING:
        page["is_stuck"] = overview.stuck().filter(pk=task.pk).exists()
    elif task.waiting_for == WaitingFor.LIMIT:
        page["limit"] = Limit.objects.filter(name=task.name).first()
    return page


def _arguments(task: Task) -> dict[str, Any]:
    try:
        named = masking.arguments(task.name, task.payload)
    except Undecodable as error:
        return {"damage": str(error)}
    shown = [(name, formatting.value(value)) for name, value in named[:_ARGUMENTS]]
    # A limit's key is made from the arguments, and may spell out a hidden one.
    has_secrets = task.limit_key and masking.holds_secrets(task.name, task.payload)
    return {
        "arguments": shown,
        "unshown_arguments": len(named) - len(shown),
        "limit_key": task.limit_key and (MASK if has_secrets else task.limit_key),
    }


def _stored(text: str) -> str:
    try:
        return formatting.value(masking.stored(text))
    except Undecodable as error:
        return str(error)


def _checkpoints(task: Task) -> list[tuple[str, datetime, str | None]]:
    """Only the checkpoint shows its value: what a step returned is often a credential."""
    rows = Checkpoint.objects.filter(task=task).defer("value")
    own = rows.filter(name=MAIN).values_list("updated_at", "value")
    others = rows.exclude(name=MAIN).order_by("-id")[:_CHECKPOINTS]
    return [
        *((_("checkpoint"), at, _stored(text)) for at, text in own),
        *((row.name.rsplit(" ", 1)[0], row.updated_at, None) for row in others),
    ]


def _events(task: Task, errors: list[TaskError]) -> list[Event]:
    """Newest first."""
    events = [Event(task.created_at, "cancelled", _("Enqueued"))]
    for error in reversed(errors):
        text = _("Attempt %s") % error.attempt if error.started_at else _("While waiting")
        took = _between(error.started_at, error.created_at)
        events.append(Event(error.created_at, "failed", text, took, error))
    if task.status == Status.RUNNING and task.started_at:
        events.append(Event(task.started_at, task.status, _("Attempt %s began") % task.attempts))
    elif task.status == Status.SUCCEEDED and task.finished_at:
        text = _("Attempt %s succeeded") % task.attempts
        took = _between(task.started_at, task.finished_at)
        events.append(Event(task.finished_at, task.status, text, took))
    elif task.status == Status.CANCELLED and task.finished_at:
        events.append(Event(task.finished_at, task.status, _("Cancelled")))
    entries = LogEntry.objects.filter(
        content_type=get_content_type_for_model(task), object_id=str(task.pk)
    )
    for entry in entries.select_related("user")[:_EVENTS]:
        words = {"action": entry.get_change_message().rstrip("."), "user": entry.user}
        events.append(Event(entry.action_time, "waiting", _("%(action)s by %(user)s") % words))
    return sorted(events, key=lambda event: clock.aware(event.at))[::-1]


def _between(start: datetime | None, end: datetime) -> float | None:
    return None if start is None else (clock.aware(end) - clock.aware(start)).total_seconds()
