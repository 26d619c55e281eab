"""Carries out what people do to tasks: retry, cancel, run now, edit and delete.

With `by`, an action records in each task's timeline who asked for it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from django.db.models import F, QuerySet
from msgspec.structs import replace

from django_bgtasks import options, validators
from django_bgtasks.db import notify
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import among, batches, delete_where_in
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.models import ActionRecord, Checkpoint, Progress, Task, Wait
from django_bgtasks.status import CANCELLABLE, DELETABLE, RETRYABLE, SUSPENDED, Status, status_in
from django_bgtasks.store import action_records, prune, queues, transitions
from django_bgtasks.store.blocking import dependencies, limits, turns
from django_bgtasks.store.transitions import LockedTask

# Called after each batch, with the number of tasks that it changed.
OnBatch = Callable[[int], object]


_EDITABLE = {
    name: validators.optional(rule) if name in ("title", "description", "ref") else rule
    for name, rule in options.USING.items()
    if name in ("title", "description", "ref", "priority", "queue_name")
}


def retry(tasks: QuerySet[Task], on_batch: OnBatch | None = None, by: str | None = None) -> int:
    """Start failed and cancelled tasks afresh, keeping their errors and checkpoints."""

    def change(rows: list[LockedTask]) -> int:
        action_records.add(rows, ActionRecord.Action.RETRY, by)
        return _retry(rows)

    return _in_batches(tasks, RETRYABLE, change, on_batch)


def cancel(tasks: QuerySet[Task], on_batch: OnBatch | None = None, by: str | None = None) -> int:
    """Cancel tasks and all that waits on them. A running task is only asked to stop."""
    cancelled: list[int] = []

    def change(rows: list[LockedTask]) -> int:
        asked = [row for row in rows if row.status == Status.RUNNING and not row.cancel_requested]
        if asked:
            transitions.update([row.id for row in asked], cancel_requested=True)
            notify.wake([notify.CANCELLED])
        stopped = [row for row in rows if row.status != Status.RUNNING]
        transitions.end(stopped, Status.CANCELLED)
        action_records.add(asked + stopped, ActionRecord.Action.CANCEL, by)
        cancelled.extend(row.id for row in stopped)
        return len(asked) + len(stopped)

    count = _in_batches(tasks, CANCELLABLE, change, on_batch)
    # If this is interrupted, housekeeping cancels the remaining dependants.
    dependencies.cancel_dependants(cancelled)
    return count


def run_now(tasks: QuerySet[Task], on_batch: OnBatch | None = None, by: str | None = None) -> int:
    """Make scheduled tasks due now. Their limits still apply."""

    def change(rows: list[LockedTask]) -> int:
        transitions.advance(rows, is_due=True, run_after=Now())
        action_records.add(rows, ActionRecord.Action.RUN_NOW, by)
        return len(rows)

    return _in_batches(tasks, (Status.SCHEDULED,), change, on_batch)


def dependants_to_cancel(ids: list[int]) -> list[int]:
    """Return the other tasks that cancelling or deleting these would cancel."""
    unfinished = [
        task_id
        for batch in batches(ids)
        for task_id, status in Task.rows.filter(pk__in=among(batch)).values_list("id", "status")
        if status != Status.SUCCEEDED
    ]
    return sorted(dependencies.waiting_dependants(unfinished).keys() - set(ids))


def dependants_to_retry(ids: list[int]) -> list[int]:
    """Return the other tasks that were cancelled with these, and could run after their retry."""
    return sorted(dependencies.cancelled_dependants(ids))


def delete(tasks: QuerySet[Task], on_batch: OnBatch | None = None) -> int:
    """Delete the tasks that are not running. Cancel those that needed them to succeed."""

    def change(rows: list[LockedTask]) -> int:
        unfinished = [row for row in rows if row.status != Status.SUCCEEDED]
        # Without their stored options they enqueue no hooks, which would find no task.
        ending = [row._replace(terms=None) for row in unfinished if row.status != Status.CANCELLED]
        transitions.end(ending, Status.CANCELLED)
        dependencies.cancel_dependants([row.id for row in unfinished])
        dependencies.meet_edges_of([row.id for row in rows if row.status == Status.SUCCEEDED])
        return prune.delete_rows([row.id for row in rows])

    return _in_batches(tasks, DELETABLE, change, on_batch)


@transactional
def retry_with(task_id: int, payload: str, limit_key: str | None, fair_key: str | None) -> bool:
    """Give a failed or cancelled task other arguments, with their keys, and retry it."""
    rows = [row for row in transitions.lock([task_id], wait=True) if row.status in RETRYABLE]
    rows = [row._replace(limit_key=limit_key) for row in rows]
    if rows:
        update(Task.rows.filter(pk=task_id), {"payload": payload})
    return bool(_retry(rows, limit_key=limit_key, fair_key=fair_key))


def edit(task_id: int, changes: Mapping[str, object]) -> None:
    """Save changes to one task. Only the fields that no worker writes may change."""
    if refused := sorted(set(changes) - set(_EDITABLE)):
        raise ValueError(
            f"save() cannot change a task's {', '.join(refused)}. It can change "
            f"{', '.join(_EDITABLE)}; for the status use retry(), cancel() or run_now()."
        )
    if cleaned := validators.clean(changes, _EDITABLE, "save()"):
        update(Task.rows.filter(pk=task_id), cleaned)


def update(tasks: QuerySet[Task], changes: Mapping[str, Any]) -> int:
    """Do `QuerySet.update()`, and whatever a new priority, queue or payload calls for."""
    checked = {
        name: value
        for name, value in changes.items()
        if name in ("priority", "queue_name") and not hasattr(value, "resolve_expression")
    }
    changes = {**changes, **validators.clean(checked, _EDITABLE, "update()")}
    if "priority" in changes:
        # First, as MySQL lets an assignment see those before it.
        # The difference keeps a fair task's shift.
        changes = {"claim_order": F("claim_order") + F("priority") - changes["priority"], **changes}
    if "payload" in changes:
        return _change_arguments(tasks, changes)
    return _update(tasks, changes)


def _update(tasks: QuerySet[Task], changes: Mapping[str, object]) -> int:
    if "queue_name" in changes or "priority" in changes:
        return _move(tasks, changes)
    return QuerySet.update(tasks, **changes)


@transactional
def _change_arguments(tasks: QuerySet[Task], changes: Mapping[str, object]) -> int:
    """Update tasks, and drop the checkpoints and progress of those that get other arguments."""
    count = 0
    for ids in batches(sorted(set(tasks.values_list("pk", flat=True)))):
        rows = transitions.lock(ids, wait=True)
        batch = Task.rows.filter(pk__in=among(ids))
        before = dict(locking(batch, skip_locked=False).values_list("pk", "payload"))
        count += _update(batch, changes)
        after = dict(batch.values_list("pk", "payload"))
        _forget_work([row for row in rows if before[row.id] != after[row.id]])
    return count


def _forget_work(rows: list[LockedTask]) -> None:
    for row in rows:
        if row.status == Status.RUNNING:
            raise ValueError(
                f"Task {row.id} is running, so its arguments cannot change. Cancel it first."
            )
        if (stored := row.options).has_checkpoint:
            transitions.update([row.id], terms=replace(stored, has_checkpoint=False).encode())
    for own in (Checkpoint.objects.all(), Progress.objects.all(), Wait.objects.all()):
        delete_where_in(own, "task_id", [row.id for row in rows])
    # Nothing is left that would wake these.
    suspended = [row for row in rows if row.waiting_for in SUSPENDED]
    transitions.advance(suspended, is_due=True, run_after=Now())


@transactional
def _move(tasks: QuerySet[Task], changes: Mapping[str, object]) -> int:
    """Update tasks that get another queue or priority."""
    admitted_ids = []
    if "queue_name" in changes:
        # Admission has skipped those in a paused queue, and would not come back for them.
        limits.request_for_blocked(pk__in=tasks.values("pk"))
        admitted = tasks.filter(status=Status.READY, limit_key__isnull=False)
        admitted_ids = list(admitted.values_list("pk", flat=True))
    fair = tasks.filter(fair_key__isnull=False, finished_at=None)
    fair_ids = list(fair.values_list("pk", flat=True))
    count = QuerySet.update(tasks, **changes)
    for batch in batches(fair_ids):
        turns.move(batch)
    for batch in batches(admitted_ids):
        queues.free_slots(batch)
    return count


def _retry(rows: list[LockedTask], **changes: object) -> int:
    if not rows:
        return 0
    changes |= {"failures": 0, "crashes": 0}
    changes |= dict.fromkeys(["expires_at", "finished_at", "prune_at", "unknown_since"])
    # A task that was kept from being prefetched only by its crashes may be prefetched again.
    crashed = [row for row in rows if row.crashes and row.limit_key is None]
    if trusted := [row.id for row in crashed if not row.options.fail_on_crash]:
        transitions.update(trusted, never_prefetch=False)
    dependants = dependencies.reopen([row.id for row in rows])
    groups = defaultdict(list)
    for row in rows:
        # A task that was cancelled before its time still waits for that time.
        groups[row.due_in <= 0 or row.attempts > 0, row.id in dependants].append(row)
    for (is_due, has_parents), group in groups.items():
        start = {"run_after": Now()} if is_due else {}
        transitions.advance(group, is_due=is_due, has_parents=has_parents, **start, **changes)
    return len(rows)


def _in_batches(
    tasks: QuerySet[Task],
    statuses: tuple[Status, ...],
    change: Callable[[list[LockedTask]], int],
    on_batch: OnBatch | None,
) -> int:
    """Apply `change` to the tasks that have one of `statuses`, a short transaction at a time."""

    @transactional
    def apply(ids: list[int]) -> int:
        return change([row for row in transitions.lock(ids, wait=True) if row.status in statuses])

    total = 0
    for ids in _id_batches(tasks, statuses):
        total += (changed := apply(ids))
        if on_batch is not None:
            on_batch(changed)
    return total


def _id_batches(tasks: QuerySet[Task], statuses: tuple[Status, ...]) -> Iterator[list[int]]:
    """Read all ids first, so that a task that comes back meanwhile is not changed twice."""
    tasks = tasks.using(queue_alias())
    if not tasks.query.is_sliced:
        tasks = tasks.filter(status_in(*statuses)).order_by()
    return batches(sorted(set(tasks.values_list("pk", flat=True))))
