"""Suspends tasks that sleep or wait for a value, and wakes them.

The completer holds a task's lock while it stores the wait and suspends the task, and so does
housekeeping when it acts on a new message or a due wait. So each is either seen before the task is
suspended, or wakes it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from django.db.models import QuerySet

from django_bgtasks import codec, validators
from django_bgtasks.conf import settings
from django_bgtasks.db import notify, queue_dialect
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.fields import Now
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import (
    LONGEST_UNION,
    batches,
    delete_by_id,
    execute,
    fetch,
    fetch_by_index,
    id_list,
)
from django_bgtasks.db.transactions import BATCH, transaction, transactional
from django_bgtasks.models import ActionRecord, Task
from django_bgtasks.scheduling.waits import WaitRequest
from django_bgtasks.status import CANCELLABLE, SUSPENDED, WaitingFor
from django_bgtasks.store import action_records, checkpoints, eager, enqueue, transitions
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.checkpoints import Entry, Setbacks
from django_bgtasks.store.transitions import LockedTask

# The checkpoint of a sleep that has ended, or of a wait that timed out. No value encodes to it.
NO_VALUE = ""
# Like any other step, a sleep that ends resets the task's retry and crash counts.
_RESET = Setbacks()._asdict()


class _Wait(NamedTuple):
    """A stored wait, as the completer sees it."""

    id: int
    kind: str
    has_ended: bool


class _DueRow(NamedTuple):
    """A wait or a message that housekeeping has to act on."""

    id: int
    task_id: int
    name: str


def send(tasks: QuerySet[Task], name: str, value: object) -> int:
    """Give a value to each task that has neither succeeded nor been cancelled. Return how many."""
    name, text = validators.value_name(name), codec.encode(value)
    rows = tasks.using(queue_alias()).values_list("pk", "status")
    ids = sorted({task_id for task_id, status in rows if status in CANCELLABLE})
    if ids:
        with transaction() if len(ids) > LONGEST_UNION else nullcontext():
            for batch in batches(ids, LONGEST_UNION):
                _insert_messages(batch, name, text)
        notify.wake([notify.HOUSEKEEPING])
        if settings.EAGER:
            eager.run(ids)
    return len(ids)


def _insert_messages(ids: list[int], name: str, text: str) -> None:
    # The value is sent once, however many tasks get it. On MySQL, selecting the ids from the task
    # table could lock its rows.
    rows = " UNION ALL ".join(f"SELECT {task_id:d} AS id" for task_id in ids)
    sql = f"""
        INSERT INTO bgtasks_message (task_id, name, value, due_at)
        SELECT id, %s, %s, {queue_dialect().now_sql()} FROM ({rows}) AS given"""
    execute(sql, [name, text])


def end_sleeps(
    tasks: QuerySet[Task], on_batch: Callable[[int], object] | None = None, by: str | None = None
) -> int:
    """Wake those of the tasks that are asleep. Return how many."""
    rows = tasks.using(queue_alias()).values_list("pk", "waiting_for")
    total = 0
    for ids in batches(sorted({task_id for task_id, kind in rows if kind == WaitingFor.SLEEP})):
        total += (changed := _end_sleeps(ids, by))
        if on_batch is not None:
            on_batch(changed)
    return total


@transactional
def _end_sleeps(ids: list[int], by: str | None) -> int:
    tasks = [row for row in transitions.lock(ids, wait=True) if row.waiting_for == WaitingFor.SLEEP]
    if tasks:
        theirs = f"task_id IN ({id_list(task.id for task in tasks)})"
        sleeps = fetch(f"SELECT id, task_id FROM bgtasks_wait WHERE {theirs} AND kind = 'sleep'")
        _end(dict(sleeps), tasks)
        action_records.add(tasks, ActionRecord.Action.WAKE, by)
    return len(tasks)


def poll(attempt: Attempt, request: WaitRequest) -> str | None:
    """If the wait has ended, store its checkpoint and return that."""
    params = {"task": attempt.id, "step": request.step, "name": request.name}
    [row] = fetch(poll_routine(queue_dialect()).statement(), params)
    stored, wait_id, is_over, message_id, value = row
    # There is a checkpoint if an earlier call committed, and only its reply was lost.
    if stored is not None:
        return str(stored)
    if message_id is not None and request.kind == WaitingFor.VALUE:
        is_stored = _store_end(attempt, Entry(request.step, value), wait_id, message_id)
        return str(value) if is_stored else poll(attempt, request)
    if is_over if wait_id else request.seconds == 0:
        _store_end(attempt, Entry(request.step, NO_VALUE), wait_id, None)
        return NO_VALUE
    return None


@lru_cache(maxsize=4)
def poll_routine(dialect: Dialect) -> Routine:
    """Return the query for a wait's checkpoint, its row, and the oldest message of its name."""
    sql = f"""
        SELECT (SELECT value FROM bgtasks_checkpoint WHERE task_id = %(task)s AND name = %(step)s),
            w.id, w.is_over OR w.due_at <= {dialect.now_sql()}, m.id, m.value
        FROM (SELECT 1 AS one) AS always
        LEFT JOIN bgtasks_wait AS w ON w.task_id = %(task)s AND w.step = %(step)s
        LEFT JOIN bgtasks_message AS m ON m.id = (
            SELECT id FROM bgtasks_message WHERE task_id = %(task)s AND name = %(name)s
            ORDER BY task_id, name, id LIMIT 1
        )"""
    parameters = {"task": "bigint", "step": "text", "name": "text"}
    return Routine("poll_wait", sql, parameters, ["text", "bigint", "boolean", "bigint", "text"])


@transactional
def _store_end(attempt: Attempt, end: Entry, wait_id: int | None, message_id: int | None) -> bool:
    """Put a checkpoint in the place of a wait, and of the message that has ended it.

    Return False if another thread of the attempt has taken that message.
    """
    held = checkpoints.hold(attempt)
    if message_id is not None and not delete_by_id("bgtasks_message", [message_id]):
        return False
    checkpoints.write_held(held, [end], (), Setbacks())
    delete_by_id("bgtasks_wait", [wait_id] if wait_id else [])
    return True


def suspend(requests: Mapping[LockedTask, WaitRequest], **changes: object) -> None:
    """Suspend tasks whose attempts ended at these waits, unless a wait has ended meanwhile."""
    keys = {task: (task.id, request.step) for task, request in requests.items()}
    waits = _read_waits(requests)
    if new := {task: requests[task] for task, key in keys.items() if key not in waits}:
        _insert_waits(new)
        waits |= _read_waits(new)
    slept = _store_sleeps([waits[key].id for key in keys.values() if waits[key].has_ended])
    groups = defaultdict(list)
    for task, key in keys.items():
        wait = waits[key]
        groups[None if wait.has_ended else wait.kind, wait.id in slept].append(task)
    for (kind, has_slept), tasks in groups.items():
        if kind is None:
            counts = _RESET if has_slept else {}
            transitions.advance(tasks, is_due=True, has_parents=False, **changes, **counts)
        else:
            transitions.suspend(tasks, WaitingFor(kind), **changes)


def _read_waits(tasks: Iterable[LockedTask]) -> dict[tuple[int, str], _Wait]:
    """Return the waits of these tasks, by task id and step."""
    sql = f"""
        SELECT task_id, step, id, kind,
            is_over OR due_at <= {queue_dialect().now_sql()} OR (kind = 'value' AND (
                SELECT 1 FROM bgtasks_message WHERE task_id = w.task_id AND name = w.name LIMIT 1
            ) IS NOT NULL)
        FROM bgtasks_wait AS w WHERE task_id IN ({id_list(task.id for task in tasks)})"""
    return {(task_id, step): _Wait(*wait) for task_id, step, *wait in fetch(sql)}


def _insert_waits(requests: Mapping[LockedTask, WaitRequest]) -> None:
    rows, params, now = [], [], time.time()
    for task, (step, kind, name, seconds, called_at) in requests.items():
        due_at = "NULL"
        if seconds is not None:
            due_at = queue_dialect().now_sql(f"{seconds - max(now - called_at, 0):f}")
        rows.append(f"({task.id:d}, %s, '{kind.value}', %s, {due_at})")
        params += [step, name]
    columns = "task_id, step, kind, name, due_at"
    execute(f"INSERT INTO bgtasks_wait ({columns}) VALUES {', '.join(rows)}", params)


@transactional
def end_due() -> int:
    """End a batch of the sleeps and waits whose time has come. Return how many."""
    waits, tasks = _lock_due("bgtasks_wait")
    _end({wait.id: wait.task_id for wait in waits}, tasks)
    return len(waits)


@transactional
def deliver() -> int:
    """Wake the tasks that are waiting for a batch of the new messages. Return how many it had."""
    messages, tasks = _lock_due("bgtasks_message")
    if not messages:
        return 0
    ids = id_list(message.id for message in messages)
    execute(f"UPDATE bgtasks_message SET due_at = NULL WHERE id IN ({ids})")
    theirs = f"task_id IN ({id_list(message.task_id for message in messages)})"
    awaited = set(
        fetch(f"SELECT task_id, name FROM bgtasks_wait WHERE {theirs} AND kind = 'value'")
    )
    met = {each.task_id for each in messages if (each.task_id, each.name) in awaited}
    _wake([task for task in tasks if task.id in met])
    return len(messages)


def _lock_due(table: str) -> tuple[list[_DueRow], list[LockedTask]]:
    """Return a batch of the rows that are due, and lock their tasks. Pass over the locked ones."""
    select = f"""
        SELECT id, task_id, name FROM {table} WHERE due_at <= {queue_dialect().now_sql()}
        ORDER BY due_at LIMIT {BATCH}"""
    for offset in count(step=BATCH):
        if not (rows := list(map(_DueRow._make, fetch_by_index(f"{select} OFFSET {offset}")))):
            break
        ids = {row.task_id for row in rows}
        tasks = transitions.lock(ids)
        if skipped := ids - {task.id for task in tasks}:
            busy = enqueue.existing_ids(skipped)
            # A task can be deleted before a sender commits.
            delete_by_id(table, [row.id for row in rows if row.task_id in skipped - busy])
            rows = [row for row in rows if row.task_id not in busy]
        if rows:
            return rows, tasks
    return [], []


def _end(waits: Mapping[int, int], tasks: Collection[LockedTask]) -> None:
    """End waits, and wake their tasks, which the caller has locked. `waits` has each one's task."""
    # A task that is running has read its checkpoints already, and would not see a new one.
    suspended = {task.id for task in tasks if task.waiting_for in SUSPENDED}
    slept = _store_sleeps([wait_id for wait_id in waits if waits[wait_id] in suspended])
    if others := id_list(waits.keys() - slept):
        execute(f"UPDATE bgtasks_wait SET is_over = true, due_at = NULL WHERE id IN ({others})")
    have_slept = {waits[wait_id] for wait_id in slept}
    _wake([task for task in tasks if task.id in have_slept], **_RESET)
    _wake([task for task in tasks if task.id not in have_slept])


def _store_sleeps(ids: Collection[int]) -> set[int]:
    """Turn the sleeps among these ended waits into checkpoints, and return their ids.

    A wait for a value is left to its task, as a value may yet come before that runs.
    """
    if not ids:
        return set()
    rows = fetch(f"""
        SELECT id, task_id, step FROM bgtasks_wait
        WHERE id IN ({id_list(ids)}) AND kind = 'sleep'""")
    checkpoints.write_many([(task_id, Entry(step, NO_VALUE)) for _, task_id, step in rows])
    delete_by_id("bgtasks_wait", sleeps := {wait_id for wait_id, _, _ in rows})
    return sleeps


def _wake(tasks: Collection[LockedTask], **changes: object) -> None:
    if suspended := [task for task in tasks if task.waiting_for in SUSPENDED]:
        transitions.advance(suspended, is_due=True, has_parents=False, run_after=Now(), **changes)
