"""Locks tasks and writes their status changes: `advance` towards running, and `end`.

Each change also sets off what follows from it, for dependants, limits and hooks.
Call these inside a transaction, with tasks that `lock` returned in it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from django.db.models import CharField, TextField
from django.db.models.expressions import RawSQL

from django_bgtasks import codec
from django_bgtasks.db import (
    notify,
    postgres_batches,
    postgres_dependants,
    postgres_slots,
    queue_dialect,
)
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.dialect import BulkInsert, Dialect
from django_bgtasks.db.fields import InstantField, Now
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import among, by_id, execute, fetch, id_list, tasks_by
from django_bgtasks.db.transactions import BATCH, for_update
from django_bgtasks.models import Dependency, Task, TaskError
from django_bgtasks.status import ENDED, DependencyState, Status, WaitingFor
from django_bgtasks.store import claim, enqueue, next_status
from django_bgtasks.store.attempt import Problem
from django_bgtasks.store.blocking import limits, rechecks, turns
from django_bgtasks.store.calls import Call, EnqueueOptions, StoredOptions
from django_bgtasks.store.celery import aborts

# The tasks for whose success `end` would do no more than set the columns.
_NOTHING_FOLLOWS = "NOT has_dependants AND limit_key IS NULL"


class LockedTask(NamedTuple):
    """A task that this transaction has locked, with the columns that status changes read."""

    id: int
    status: str
    waiting_for: str | None
    name: str
    queue_name: str
    limit_key: str | None
    fair_key: str | None
    terms: str | None
    claim: int | None
    attempts: int
    failures: int
    crashes: int
    cancel_requested: bool
    has_dependants: bool
    # Seconds from now to `run_after` and to `unknown_since`. They are negative once passed.
    due_in: float
    unknown_in: float | None

    @property
    def options(self) -> StoredOptions:
        return StoredOptions.decode(self.terms)


def lock(ids: Collection[int], *, wait: bool = False) -> list[LockedTask]:
    """Lock and read tasks. Unless told to `wait`, skip those that are locked already."""
    # Transactions that all lock in the same order cannot deadlock.
    return _lock("PRIMARY", f"id IN ({id_list(ids)}) ORDER BY id", wait) if ids else []


def lock_overdue(column: str, condition: str, *, index: str) -> list[LockedTask]:
    """Lock and read a batch of the matching tasks whose time in `column` has come, oldest first."""
    is_overdue = f"{column} <= {queue_dialect().now_sql()}"
    return _lock(index, f"{condition} AND {is_overdue} ORDER BY {column} LIMIT {BATCH}", wait=False)


def _lock(index: str, where: str, wait: bool) -> list[LockedTask]:
    times = map(queue_dialect().until_sql, ("run_after", "unknown_since"))
    sql = f"""
        SELECT {", ".join([*LockedTask._fields[:-2], *times])} FROM {tasks_by(index)}
        WHERE {where} {for_update(skip_locked=not wait)}"""
    return list(map(LockedTask._make, fetch(sql)))


def update(ids: Iterable[int], **changes: object) -> None:
    """Set columns of tasks, with no checks."""
    Task.rows.filter(pk__in=among(ids)).update(**changes)


def advance(
    tasks: Collection[LockedTask], *, is_due: bool, has_parents: bool = False, **changes: object
) -> None:
    """Put tasks in line to run, with the status that `next_status.before_start` gives each."""
    groups: dict[tuple[Status, WaitingFor | None], list[int]] = defaultdict(list)
    topics = set()
    for task in tasks:
        status, waiting_for = next_status.before_start(
            has_parents=has_parents, is_due=is_due, is_limited=task.limit_key is not None
        )
        groups[status, waiting_for].append(task.id)
        topics.add(task.queue_name if status == Status.READY else notify.HOUSEKEEPING)
    for (status, waiting_for), ids in groups.items():
        update(ids, status=status, waiting_for=waiting_for, claim=None, worker_id=None, **changes)
    turns.move([task.id for task in tasks if task.fair_key is not None])
    _request_admission(tasks)
    notify.wake(topics)


def suspend(tasks: Collection[LockedTask], waiting_for: WaitingFor, **changes: object) -> None:
    """Have running tasks wait for the end of a sleep or for a value, and free their slots."""
    changes |= {"status": Status.WAITING, "waiting_for": waiting_for}
    update([task.id for task in tasks], claim=None, worker_id=None, **changes)
    _request_admission(tasks)
    notify.wake([notify.HOUSEKEEPING])


def admit(ids: Collection[int], *, has_rate: bool) -> dict[int, str]:
    """Make ready those of the tasks that a limit blocks and nobody has locked.

    Return the queue of each, by id.
    """
    rows = fetch(f"""
        SELECT id, queue_name, fair_key FROM {tasks_by("PRIMARY")}
        WHERE id IN ({id_list(ids)}) AND waiting_for = 'limit' {for_update(skip_locked=True)}""")
    if queues := {task_id: queue_name for task_id, queue_name, _ in rows}:
        # Only a claim that does not prefetch counts a start, and the rate may be a new one.
        changes = _ready_sql() + (", never_prefetch = true" if has_rate else "")
        execute(f"UPDATE bgtasks_task SET {changes} WHERE id IN ({id_list(queues)})")
        turns.move([task_id for task_id, _, fair_key in rows if fair_key is not None])
    return queues


def _ready_sql() -> str:
    return f"status = 'ready', {_unblocked_sql()}"


def _unblocked_sql() -> str:
    return f"waiting_for = NULL, run_after = {queue_dialect().now_sql()}"


def end(tasks: Collection[LockedTask], status: Status, **changes: object) -> None:
    """Give tasks a final status, free their slots, and tell their dependants and hooks."""
    if not tasks:
        return
    _mark_ended([task.id for task in tasks], status, **changes)
    turns.leave([task.id for task in tasks if task.fair_key is not None and task.claim is None])
    _request_admission(tasks)
    rechecks.request([task.id for task in tasks if task.has_dependants])
    # Cancelling a failed task does not end it a second time.
    with_options = [task for task in tasks if task.terms and task.status not in ENDED]
    _enqueue_hooks(with_options, status)
    if status != Status.SUCCEEDED:
        aborts.report([task.id for task in with_options if task.options.message is not None])


def succeed_in_bulk(
    tokens: Mapping[int, int], results: Mapping[int, str], *, wait: bool
) -> list[int]:
    """Do what `end` would for the successes that nothing follows from, without reading them.

    `tokens` has the claim's token for each task's id. Return the ids that were ended.
    Leave out tasks that have an `on_end`. With batch statements, this needs no transaction.
    """
    if wait and len(tokens) == 1:
        # Each atomic task comes here.
        [(task_id, token)] = tokens.items()
        params = {"id": task_id, "token": token, "result": results.get(task_id)}
        return [task_id] if execute(success_routine(queue_dialect()).statement(), params) else []
    if queue_dialect().has_batch_statements:
        return postgres_batches.finish(_success_sql(), _NOTHING_FOLLOWS, tokens, results, wait=wait)
    rows = fetch(f"""
        SELECT id, claim FROM {tasks_by("PRIMARY")}
        WHERE id IN ({id_list(tokens)}) AND {_NOTHING_FOLLOWS} {for_update(skip_locked=not wait)}
    """)
    if ids := [task_id for task_id, token in rows if token == tokens[task_id]]:
        result = by_id({task_id: results.get(task_id) for task_id in ids}, TextField())
        _mark_ended(ids, Status.SUCCEEDED, encoded_result=result)
    return ids


@lru_cache(maxsize=4)
def success_routine(dialect: Dialect) -> Routine:
    """Return the statement that does `succeed_in_bulk` for one task, and waits for its lock."""
    sql = f"""
        UPDATE bgtasks_task SET {_success_sql()}, encoded_result = %(result)s
        WHERE id = %(id)s AND claim = %(token)s AND {_NOTHING_FOLLOWS}
        {"RETURNING id" if dialect.has_batch_statements else ""}"""
    parameters = {"id": "bigint", "token": "bigint", "result": "text"}
    return Routine("succeed_one", sql, parameters, ["bigint"])


def bulk_success_routines() -> list[Routine]:
    """Return the PostgreSQL routines behind `succeed_in_bulk`."""
    routine = partial(postgres_batches.finish_routine, _success_sql(), _NOTHING_FOLLOWS)
    return [routine(is_range=True), routine(is_range=False)]


def succeed_and_hand_on(
    tokens: Mapping[int, int],
    results: Mapping[int, str],
    *,
    own_queues: Collection[str],
    offer: claim.Offer | None,
) -> list[int]:
    """Like `succeed_in_bulk`, for limited tasks. Each gives its slot to the next of its key.

    It needs batch statements, and no transaction. Only this process is told of the tasks that
    become ready in `own_queues`. With an `offer`, it claims those that are next in their queue.
    """
    successors = claim.Successors(offer)
    finished = postgres_slots.finish(slot_rules(), tokens, results, successors.params)
    successors.submit(finished.claimed)
    topics = set(finished.ready_queues)
    if finished.needs_housekeeping:
        topics.add(notify.HOUSEKEEPING)
    _wake(topics, own_queues)
    return finished.ids


def slot_rules() -> postgres_slots.Rules:
    return postgres_slots.Rules(
        succeeded=_success_sql(),
        unblocked=_unblocked_sql(),
        is_blocked=limits.IS_BLOCKED,
        has_slot=limits.HAS_SLOT,
        is_fair=f"(claim_order < {turns.FAIR_BELOW})",
        has_no_rival=turns.no_rival_at_limit_sql(),
        claim=claim.Successors.rules(queue_dialect()),
        now=queue_dialect().now_sql(),
    )


def succeed_and_free(
    tokens: Mapping[int, int], results: Mapping[int, str], *, own_queues: Collection[str]
) -> list[int]:
    """Like `succeed_and_hand_on`, for tasks with dependants and no limit. It frees those."""
    finished = postgres_dependants.finish(dependants_rules(), tokens, results)
    topics = set(finished.ready_queues)
    if finished.needs_housekeeping:
        topics.add(notify.HOUSEKEEPING)
    # This process is known to have room only for as many tasks as it has ended.
    _wake(topics, own_queues if finished.freed_count <= len(finished.ids) else ())
    return finished.ids


def dependants_rules() -> postgres_dependants.Rules:
    return postgres_dependants.Rules(
        succeeded=_success_sql(),
        freed=_ready_sql(),
        # For these, `advance` would do no more than set the columns.
        may_be_freed="waiting_for = 'tasks' AND limit_key IS NULL AND fair_key IS NULL"
        f" AND run_after <= {queue_dialect().now_sql()}",
        reminder=rechecks.REMINDER,
    )


def _wake(topics: set[str], own_queues: Collection[str]) -> None:
    for topic, listener in product(topics.intersection(own_queues), notify.local_listeners):
        listener(topic)
    notify.wake(topics.difference(own_queues))


def _success_sql() -> str:
    columns = _final_columns(Status.SUCCEEDED)
    return ", ".join([f"{name} = {sql or 'NULL'}" for name, sql in columns.items()])


def _final_columns(status: Status) -> dict[str, str | None]:
    """Return the SQL for each column that is set when a task ends. None stands for NULL."""
    now_sql = queue_dialect().now_sql
    return {
        "status": f"'{status.value}'",
        "waiting_for": None,
        "claim": None,
        "cancel_requested": "false",
        "unique_key": None,
        "finished_at": now_sql(),
        # A failed task is kept for someone to look at, or until `KEEP_FAILED` has passed.
        "prune_at": None if status == Status.FAILED else now_sql("keep"),
    }


def _mark_ended(ids: list[int], status: Status, **changes: object) -> None:
    columns = {name: sql and RawSQL(sql, ()) for name, sql in _final_columns(status).items()}
    update(ids, **columns, **changes)


def add_errors(problems: Mapping[int, Problem]) -> None:
    """Add an error to the history of each task, by id."""
    if not problems:
        return
    tasks = Task.rows.filter(pk__in=among(problems))
    if not (rows := list(tasks.values_list("id", "status", "attempts", "started_at", Now()))):
        return
    db = queue_connection()
    as_stored = partial(InstantField().get_db_prep_value, connection=db)
    ids, statuses, attempts, starts, nows = zip(*rows, strict=True)
    columns = {
        "task_id": ids,
        "attempt": attempts,
        "type": [problems[task_id].type for task_id in ids],
        "message": [problems[task_id].message for task_id in ids],
        "traceback": [problems[task_id].traceback for task_id in ids],
        "started_at": [
            as_stored(start) if status == Status.RUNNING else None
            for status, start in zip(statuses, starts, strict=True)
        ],
    }
    # `bulk_create` would take longer than all the rest of ending the tasks.
    with db.cursor() as cursor:
        insert = BulkInsert(TaskError, {"created_at": as_stored(nows[0])}, columns)
        queue_dialect().insert_many(cursor, insert)
    types = {task_id: problem.type for task_id, problem in problems.items()}
    tasks.update(error_type=by_id(types, CharField()))


def _request_admission(tasks: Collection[LockedTask]) -> None:
    limits.request_admission({task.limit_key: task.name for task in tasks if task.limit_key})


def _enqueue_hooks(tasks: list[LockedTask], status: Status) -> None:
    hooks = {terms: _hooks_of(terms, status) for terms in {task.terms for task in tasks}}
    owed = [(task.id, hook) for task in tasks for hook in hooks[task.terms]]
    if not owed:
        return
    hook_ids = enqueue.enqueue_many(
        Call(hook, codec.encode_call([Task.from_db(queue_alias(), ["id"], [task_id])], {}))
        for task_id, hook in owed
    )
    # A task is not pruned while a dependant may still run, so each hook will find its own.
    Dependency.objects.bulk_create(
        Dependency(task_id=hook_id, parent_id=task_id, state=DependencyState.MET)
        for hook_id, (task_id, _) in zip(hook_ids, owed, strict=True)
    )


def _hooks_of(terms: str | None, status: Status) -> list[EnqueueOptions]:
    stored = StoredOptions.decode(terms)
    hooks = [stored.on_failure if status == Status.FAILED else None, stored.on_end]
    # A hook runs for the same tenant, and in the same language, as its task. If someone retries
    # it, it must not wait for that task to succeed.
    return [
        hook.with_stored(captured=stored.captured, even_if_failed=True) for hook in hooks if hook
    ]
