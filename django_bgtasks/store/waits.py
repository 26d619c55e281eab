"""Suspends tasks that sleep or wait for a value, and wakes them.

The completer holds a task's lock while it suspends the task, and so does housekeeping when it acts
on a new message or a due wait. So each is either seen before the task is suspended, or wakes it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from django.db.models import QuerySet

from django_bgtasks import codec, validators
from django_bgtasks.conf import settings
from django_bgtasks.db import notify, queue_dialect
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.dialect import Dialect, Parameters
from django_bgtasks.db.fields import Now
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import batches, delete_by_id, execute, fetch, fetch_by_index, id_list
from django_bgtasks.db.transactions import BATCH, for_update, transaction, transactional
from django_bgtasks.models import ActionRecord, Task
from django_bgtasks.status import CANCELLABLE, SUSPENDED, WaitingFor
from django_bgtasks.store import action_records, checkpoints, eager, transitions
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.checkpoints import Entry, Setbacks
from django_bgtasks.store.transitions import LockedTask

# The checkpoint of a sleep that has ended, or of a wait that timed out. No value encodes to it.
NO_VALUE = ""
# SQLite joins no more queries than this with UNION.
_LONGEST_UNION = 500
# Like any other step, a sleep that ends resets the task's retry and crash counts.
_RESET = Setbacks()._asdict()


class Request(NamedTuple):
    """Describes one call of `sleep()` or `wait_for()`."""

    step: str
    kind: WaitingFor
    name: str
    # None waits for ever.
    seconds: float | None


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
        with transaction() if len(ids) > _LONGEST_UNION else nullcontext():
            for batch in batches(ids, _LONGEST_UNION):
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


def poll(attempt: Attempt, request: Request) -> str | int:
    """Store and return the checkpoint of a wait that has ended. Otherwise return the wait's id."""
    # A sleep that has no checkpoint is nearly always a new one.
    is_sleep = request.kind == WaitingFor.SLEEP and request.seconds != 0
    if is_sleep and (wait_id := _begin(attempt, request)):
        return wait_id
    sql = f"""
        SELECT (SELECT value FROM bgtasks_checkpoint WHERE task_id = %(task)s AND name = %(step)s),
            (SELECT 1 FROM bgtasks_message WHERE task_id = %(task)s AND name = %(name)s LIMIT 1),
            w.id, w.is_over OR w.due_at <= {queue_dialect().now_sql()}
        FROM (SELECT 1 AS one) AS always
        LEFT JOIN bgtasks_wait AS w ON w.task_id = %(task)s AND w.step = %(step)s"""
    params = {"task": attempt.id, "step": request.step, "name": request.name}
    # There is a checkpoint if an earlier call committed, and only its reply was lost.
    [(text, has_message, wait_id, is_over)] = fetch(sql, params)
    if text is None and has_message and request.kind == WaitingFor.VALUE:
        text = _take_message(attempt, request)
    if text is None and (is_over if wait_id else request.seconds == 0):
        checkpoints.write(attempt, [Entry(request.step, text := NO_VALUE)], (), Setbacks())
    if text is None:
        if wait_id := wait_id or _begin(attempt, request):
            return int(wait_id)
        raise checkpoints.claim_lost(attempt)
    delete_by_id("bgtasks_wait", [wait_id] if wait_id else [])
    return str(text)


def _begin(attempt: Attempt, request: Request) -> int | None:
    """Insert a wait and return its id, unless it has begun before or the claim is lost."""
    db = queue_connection()
    params: Parameters = request._asdict() | {
        "kind": request.kind.value,
        "task": attempt.id,
        "token": attempt.claim.token,
    }
    with db.cursor() as cursor:
        cursor.execute(begin_routine(queue_dialect()).statement(), params)
        can_return = db.features.can_return_columns_from_insert
        rows = cursor.fetchall() if can_return else [(cursor.lastrowid,)] * cursor.rowcount
    return int(rows[0][0]) if rows else None


@lru_cache(maxsize=4)
def begin_routine(dialect: Dialect) -> Routine:
    can_return = queue_connection().features.can_return_columns_from_insert
    sql = f"""
        INSERT INTO bgtasks_wait (task_id, step, kind, name, due_at)
        SELECT id, %(step)s, %(kind)s, %(name)s, {dialect.now_sql("%(seconds)s")} FROM bgtasks_task
        WHERE id = %(task)s AND claim = %(token)s
            AND NOT EXISTS (SELECT 1 FROM bgtasks_wait WHERE task_id = %(task)s AND step = %(step)s)
            AND NOT EXISTS (
                SELECT 1 FROM bgtasks_checkpoint WHERE task_id = %(task)s AND name = %(step)s
            )
        {for_update()} {"RETURNING id" if can_return else ""}"""
    texts = dict.fromkeys(["step", "kind", "name"], "text")
    numbers = {"seconds": "float8", "task": "bigint", "token": "bigint"}
    return Routine(sql, texts | numbers, ["bigint"])


@transactional
def _take_message(attempt: Attempt, request: Request) -> str | None:
    """Turn the task's oldest message of the name into the wait's checkpoint, and return that."""
    held = checkpoints.hold(attempt)
    sql = """
        SELECT id, value FROM bgtasks_message WHERE task_id = %s AND name = %s
        ORDER BY task_id, name, id LIMIT 1"""
    for message_id, value in fetch(sql, [attempt.id, request.name]):
        delete_by_id("bgtasks_message", [message_id])
        checkpoints.write_held(held, [Entry(request.step, value)], (), Setbacks())
        return str(value)
    return None


def suspend(wait_ids: Mapping[LockedTask, int | None], **changes: object) -> None:
    """Suspend tasks whose attempts ended at these waits, unless a wait has ended meanwhile."""
    sql = f"""
        SELECT id, kind, is_over OR due_at <= {queue_dialect().now_sql()} OR (kind = 'value' AND (
            SELECT 1 FROM bgtasks_message WHERE task_id = w.task_id AND name = w.name LIMIT 1
        ) IS NOT NULL)
        FROM bgtasks_wait AS w WHERE id IN ({id_list(filter(None, wait_ids.values()))})"""
    rows = fetch(sql)
    kinds = {wait_id: kind for wait_id, kind, has_ended in rows if not has_ended}
    slept = _store_sleeps([wait_id for wait_id, _, has_ended in rows if has_ended])
    groups = defaultdict(list)
    for task, wait_id in wait_ids.items():
        groups[kinds.get(wait_id), wait_id in slept].append(task)
    for (kind, has_slept), tasks in groups.items():
        if kind is None:
            counts = _RESET if has_slept else {}
            transitions.advance(tasks, is_due=True, has_parents=False, **changes, **counts)
        else:
            transitions.suspend(tasks, WaitingFor(kind), **changes)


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
            found = fetch(f"SELECT id FROM bgtasks_task WHERE id IN ({id_list(skipped)})")
            busy = {task_id for (task_id,) in found}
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
