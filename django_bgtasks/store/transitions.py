"""The moves that all status changes are made of: have a task wait, send it on, and end it.

They take rows that the caller has locked, inside the caller's transaction.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from django.db.models import CharField, F, QuerySet

from django_bgtasks import codec
from django_bgtasks.db import notify
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.clock import until_sql
from django_bgtasks.db.fields import Now, SecondsUntil
from django_bgtasks.db.sql import among, by_id, fetch, for_update, id_list, tasks_by
from django_bgtasks.db.transactions import BATCH, locking
from django_bgtasks.models import Dependency, Task, TaskError
from django_bgtasks.status import DependencyState, Status, WaitingFor
from django_bgtasks.store import enqueue
from django_bgtasks.store.attempt import Problem
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import Call, StoredOptions

# An edge from this task, which does not exist, is a reminder to check its parent's other edges.
NO_TASK = -1


class Locked(NamedTuple):
    """What a status change needs to know of a task."""

    id: int
    status: str
    waiting_for: str | None
    name: str
    queue_name: str
    limit_key: str | None
    terms: str | None
    claim: int | None
    attempts: int
    failures: int
    crashes: int
    cancel_requested: bool
    has_dependants: bool
    due_in: float
    unknown_in: float | None


def lock(ids: Collection[int], *, wait: bool = False) -> list[Locked]:
    """Lock tasks and read them. Unless told to `wait`, pass over what others hold."""
    if not ids:
        return []
    vendor = queue_connection().vendor
    times = [until_sql(vendor, column) for column in ("run_after", "unknown_since")]
    # One order for all who wait, so that they cannot deadlock.
    sql = f"""
        SELECT {", ".join([*Locked._fields[:-2], *times])} FROM {tasks_by("PRIMARY")}
        WHERE id IN ({id_list(ids)}) ORDER BY id {for_update(skip_locked=not wait)}"""
    return list(map(Locked._make, fetch(sql)))


def lock_first(tasks: "QuerySet[Task]") -> list[Locked]:
    """Lock and read the first batch of `tasks` that nobody else holds."""
    times = map(SecondsUntil, ("run_after", "unknown_since"))
    return list(map(Locked._make, locking(tasks).values_list(*Locked._fields[:-2], *times)[:BATCH]))


def send_on(rows: Collection[Locked], *, later: bool = False, **changes: Any) -> None:
    """Move tasks that wait for no other task to their next stop: a time, a limit or a worker."""
    stops: dict[tuple[Status, WaitingFor | None], list[int]] = defaultdict(list)
    topics = set()
    for row in rows:
        if later:
            stops[Status.SCHEDULED, None].append(row.id)
            topics.add(notify.HOUSEKEEPING)
        elif row.limit_key is not None:
            stops[Status.WAITING, WaitingFor.LIMIT].append(row.id)
        else:
            stops[Status.READY, None].append(row.id)
            topics.add(row.queue_name)
    for (status, waiting_for), ids in stops.items():
        update(ids, status=status, waiting_for=waiting_for, claim=None, worker_id=None, **changes)
    _nudge_limits(rows)
    notify.wake(topics)


def await_parents(ids: Collection[int], **changes: Any) -> None:
    """Have tasks wait for those that they depend on."""
    update(ids, status=Status.WAITING, waiting_for=WaitingFor.TASKS, **changes)
    notify.wake([notify.HOUSEKEEPING])


def end(rows: Collection[Locked], status: Status, **changes: Any) -> None:
    """End tasks, and set off all that follows from that."""
    if not rows:
        return
    mark_ended((row.id for row in rows), status, **changes)
    _nudge_limits(rows)
    if parent_ids := [row.id for row in rows if row.has_dependants]:
        recheck_later(recheck_dependants(parent_ids))
        notify.wake([notify.HOUSEKEEPING])
    if status == Status.FAILED:
        _enqueue_failure_hooks(rows)


def mark_ended(ids: Iterable[int], status: Status, **changes: Any) -> None:
    """All there is to `end` for a success that has no limit and no dependant."""
    update(
        ids,
        status=status,
        waiting_for=None,
        claim=None,
        cancel_requested=False,
        unique_key=None,
        finished_at=Now(),
        prune_at=None if status == Status.FAILED else Now(F("keep")),
        **changes,
    )


def update(ids: Iterable[int], **changes: Any) -> None:
    Task.rows.filter(pk__in=among(ids)).update(**changes)


def add_errors(problems: Mapping[int, Problem]) -> None:
    """Add to the history of each task."""
    if not problems:
        return
    tasks = Task.rows.filter(pk__in=among(problems))
    error = TaskError
    TaskError.objects.bulk_create(
        error(
            task_id=task_id,
            attempt=attempts,
            type=problems[task_id].type,
            message=problems[task_id].message,
            traceback=problems[task_id].traceback,
            started_at=started_at if status == Status.RUNNING else None,
            created_at=now,
        )
        for task_id, status, attempts, started_at, now in tasks.values_list(
            "id", "status", "attempts", "started_at", Now()
        )
    )
    types = {task_id: problem.type for task_id, problem in problems.items()}
    tasks.update(error_type=by_id(types, CharField()))


def recheck_dependants(parent_ids: Collection[int]) -> set[int]:
    """Have the pending edges to these tasks checked. Return the tasks that have a locked one."""
    edges = Dependency.objects.all()
    pending = edges.filter(parent_id__in=among(parent_ids), state=DependencyState.PENDING)
    if free := list(locking(pending).values_list("pk", flat=True)):
        edges.filter(pk__in=among(free)).update(state=DependencyState.UNCHECKED)
    return set(pending.values_list("parent_id", flat=True).distinct())


def recheck_later(parent_ids: Collection[int]) -> None:
    """Leave a reminder for each task, as whoever has locked an edge to it may yet roll back."""
    edge = Dependency
    Dependency.objects.bulk_create(edge(task_id=NO_TASK, parent_id=pk) for pk in parent_ids)


def _nudge_limits(rows: Collection[Locked]) -> None:
    limits.nudge({row.limit_key: row.name for row in rows if row.limit_key is not None})


def _enqueue_failure_hooks(rows: Collection[Locked]) -> None:
    hooks = []
    for row in rows:
        terms = StoredOptions.decode(row.terms)
        if (options := terms.on_failure) is not None:
            # The hook runs for the same tenant, and in the same language, as the task.
            options = options.with_captured(terms.captured)
            hooks.append(Call(options, codec.encode_call((_reference(row.id),), {})))
    if hooks:
        enqueue.enqueue_many(hooks)


def _reference(task_id: int) -> "Task":
    task: Task = Task.from_db(queue_alias(), ["id"], [task_id])
    return task
