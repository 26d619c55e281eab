"""Answers Celery's control calls from the rows. No message goes to a worker."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from celery import Celery, states
from celery.backends.base import DisabledBackend
from django.db.models import QuerySet
from kombu.utils.functional import maybe_list

from django_bgtasks import codec, validators
from django_bgtasks.celery.blocking import off_event_loop
from django_bgtasks.celery.messages import Envelope
from django_bgtasks.conf import settings
from django_bgtasks.db import clock
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import batches
from django_bgtasks.models import Task, WorkerProcess
from django_bgtasks.status import PENDING, Status, status_in
from django_bgtasks.store import actions
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.celery import records, rows
from django_bgtasks.worker.celery_hooks import SCHEME

# A list of waiting tasks ends here, as a queue may hold millions.
_MOST_LISTED = 10_000
# Any other state is a result, or the word of a worker that runs the task, on the old broker say.
_NOT_STARTED = (states.PENDING, states.RECEIVED, states.RETRY, states.REJECTED)

# A host's worker processes, by the name that Celery would give its worker.
Nodes = Mapping[str, list[WorkerProcess]]


def node_name(hostname: str) -> str:
    return f"celery@{hostname}"


def answer(
    app: Celery, method: str, arguments: Mapping[str, Any], destination: Collection[str] | None
) -> list[dict[str, object]]:
    """Carry out a call, and return the reply of each host that has a live worker."""
    if method == "terminate":  # Only `celery control` sends this.
        method, arguments = "revoke", {**arguments, "terminate": True}
    if method == "revoke":
        ids = [str(each) for each in maybe_list(arguments["task_id"]) or ()]
        revoke(app, ids, terminate=bool(arguments.get("terminate")))
    elif method not in _REPLIES:
        raise NotImplementedError(
            f"The broker {SCHEME}:// has no control call {method!r}. It has purge, "
            f"{', '.join(_REPLIES)}. For the rest, see the admin or `manage.py bgtasks`."
        )
    nodes: dict[str, list[WorkerProcess]] = {}
    alive = WorkerProcess.objects.filter(heartbeat_at__gt=Now(-settings.DEAD_AFTER))
    for worker in alive.order_by("hostname"):
        nodes.setdefault(node_name(worker.hostname), []).append(worker)
    if not nodes:
        return []
    about = [maybe_list(arguments["ids"])] if method == "query_task" else []
    replies = _REPLIES[method](nodes, *about)
    return [{name: replies[name]} for name in nodes if not destination or name in destination]


def revoke(app: Celery, celery_ids: list[str], *, terminate: bool) -> None:
    """Cancel the tasks that wait. A running one is stopped only with `terminate`."""
    statuses = (*PENDING, Status.RUNNING) if terminate else PENDING
    for batch in batches(celery_ids):
        actions.cancel(_celery_tasks(*statuses).filter(ref__in=batch))
        found = rows.latest(batch)
        for celery_id in batch:
            row = found.get(celery_id)
            # It may be a later step of a chain, or a running task that is about to retry.
            if row is None or row.finished_at is None:
                records.revoke(celery_id)
            if row is None and not isinstance(app.backend, DisabledBackend):
                if app.backend.get_state(celery_id) in _NOT_STARTED:
                    app.backend.mark_as_revoked(celery_id, "revoked")


@off_event_loop
def purge(queue: str) -> int:
    """Delete the Celery tasks that wait in a queue. Return how many."""
    return actions.delete(_celery_tasks(*PENDING).filter(queue_name=validators.queue_name(queue)))


@off_event_loop
def size(queue: str) -> int:
    return _celery_tasks(Status.READY).filter(queue_name=validators.queue_name(queue)).count()


def _celery_tasks(*statuses: Status) -> QuerySet[Task]:
    return Task.rows.filter(status_in(*statuses), terms__contains='"message":').order_by("id")


def _active(nodes: Nodes) -> dict[str, object]:
    replies: dict[str, object] = {}
    for name, workers in nodes.items():
        pids = {worker.pk: worker.pid for worker in workers}
        running = _celery_tasks(Status.RUNNING).filter(worker_id__in=pids)
        replies[name] = [_describe(task, name, pids.get(task.worker_id or 0)) for task in running]
    return replies


def _query_task(nodes: Nodes, celery_ids: list[str]) -> dict[str, object]:
    first = next(iter(nodes))
    node_of = {worker.pk: name for name, workers in nodes.items() for worker in workers}
    replies: dict[str, dict[object, object]] = {name: {} for name in nodes}
    for task in _celery_tasks(*PENDING, Status.RUNNING).filter(ref__in=celery_ids):
        node = node_of.get(task.worker_id or 0, first)
        state = "active" if task.status == Status.RUNNING else "reserved"
        replies[node][task.ref] = [state, _describe(task, node)]
    return dict(replies)


def _reserved(nodes: Nodes) -> dict[str, object]:
    """No worker holds the tasks that wait, so they are all listed under the first."""
    waiting = _celery_tasks(Status.READY, Status.WAITING)[:_MOST_LISTED]
    first = next(iter(nodes))
    return {name: [] for name in nodes} | {first: [_describe(task, first) for task in waiting]}


def _scheduled(nodes: Nodes) -> dict[str, object]:
    first = next(iter(nodes))
    entries = [
        {
            "eta": clock.aware(task.run_after).isoformat(),
            "priority": 6,  # That of Celery's timer, which is the same for every task.
            "request": _describe(task, first),
        }
        for task in _celery_tasks(Status.SCHEDULED)[:_MOST_LISTED]
    ]
    return {name: [] for name in nodes} | {first: entries}


def _describe(task: Task, node: str, pid: int | None = None) -> dict[str, object]:
    request = Envelope.of(StoredOptions.decode(task.terms)).as_request()
    is_plain = not codec.needs_database(task.payload)
    args, kwargs = codec.decode_call(task.payload) if is_plain else ([], {})
    started_at = task.started_at if task.status == Status.RUNNING else None
    return {
        "id": task.ref,
        "name": request["shadow"] or task.name,
        "type": task.name,
        "args": args,
        "kwargs": kwargs,
        "hostname": node,
        "time_start": started_at and clock.aware(started_at).timestamp(),
        "acknowledged": started_at is not None,
        "delivery_info": request["delivery_info"],
        "worker_pid": pid,
    }


_REPLIES: dict[str, Callable[..., Mapping[str, object]]] = {
    "revoke": lambda nodes: {name: {"ok": "tasks flagged as revoked"} for name in nodes},
    "ping": lambda nodes: {name: {"ok": "pong"} for name in nodes},
    "active": _active,
    "scheduled": _scheduled,
    "reserved": _reserved,
    "query_task": _query_task,
}
