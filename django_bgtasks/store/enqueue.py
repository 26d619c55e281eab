"""Enqueues calls as tasks, inside whatever transaction the caller has open."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import cast

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks import signals
from django_bgtasks.db import clock, errors, notify, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import batches, execute, fetch, id_list
from django_bgtasks.db.transactions import locking, transactional, write_transaction
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.store import inserts
from django_bgtasks.store.blocking import limits, turns, unique
from django_bgtasks.store.calls import Call

_DEPENDENCIES_AT_ONCE = 5000
# The names of the tasks whose last unique call in this process was a duplicate.
_lately_merged: set[str] = set()


def enqueue(call: Call) -> Task:
    """Insert a task and return it.

    If a task with the same unique key is still waiting, merge the call into that one instead.
    """
    options = call.options
    if options.depends_on or options.is_limited or options.is_fair:
        return _enqueue_blocked(call)
    if call.unique_key is None:
        return cast(Task, _insert(call, queue_connection(), {}))
    return _enqueue_directly(call) or _enqueue_as_batch(call)


def enqueue_plain(call: Call, **columns: str | None) -> Task:
    """Insert a call that nothing blocks, with `columns` that its shared options leave NULL."""
    return cast(Task, _insert(call, queue_connection(), columns))


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    """Enqueue all of `calls` or none, a chunk at a time. Return their ids in order."""
    with write_transaction():
        return _insert_all(calls)


def existing_ids(ids: Collection[int]) -> set[int]:
    """Return those of `ids` that a task has. It takes no lock, and so waits for none."""
    sql = f"SELECT id FROM bgtasks_task WHERE id IN ({id_list(ids)})"
    return {task_id for (task_id,) in fetch(sql)} if ids else set()


@transactional
def _enqueue_blocked(call: Call) -> Task:
    task = _enqueue_directly(call)
    if task is None:
        return _enqueue_as_batch(call)
    _add_blockers([call], [task.pk])
    return task


def _enqueue_directly(call: Call) -> Task | None:
    """Enqueue `call` with one write at most, which needs no transaction, or else return None."""
    db = queue_connection()
    keys = {name: key for name, key in inserts.keys_of(call).items() if key is not None}
    if call.unique_key is None:
        return _insert(call, db, keys)
    try:
        return _insert_or_merge(call, db, keys)
    except OperationalError as error:
        # Outside a transaction, a statement has the server's isolation level, which may be strict.
        if errors.is_conflict(error) and db.get_autocommit():
            return None
        raise


def _insert_or_merge(call: Call, db: BaseDatabaseWrapper, keys: Mapping[str, str]) -> Task | None:
    """Try both for a unique call, the likelier first: duplicates tend to come in runs."""
    name = call.options.name
    # On MySQL an insert that meets a duplicate takes a shared lock, and two can deadlock.
    if queue_dialect().locks_index_entries:
        return _merge(call)
    # In a transaction, reading first can fail where inserting would not. And a test must count
    # the same queries each time.
    if name in _lately_merged and db.get_autocommit() and not db.queries_logged:
        if task := _merge(call):
            return task
        _lately_merged.discard(name)
    if task := _insert(call, db, keys):
        return task
    _lately_merged.add(name)
    return _merge(call)


def _merge(call: Call) -> Task | None:
    task = unique.merge(call)
    if task is not None and signals.task_enqueued.receivers:
        _send_signal([task.pk])
    return task


@transactional
def _enqueue_as_batch(call: Call) -> Task:
    [task_id] = _insert_all([call])
    # Under MySQL's REPEATABLE READ, only a locking read sees a duplicate newer than the snapshot.
    return locking(Task.rows.all(), skip_locked=False).get(pk=task_id)


def _insert(call: Call, db: BaseDatabaseWrapper, keys: Mapping[str, str | None]) -> Task | None:
    insert = inserts.single_insert(call.options, queue_dialect(), *keys)
    task = insert.run(db, call.payload, keys)
    if task is not None:
        notify.wake(insert.template.topics(), db)
        if signals.task_enqueued.receivers:
            _send_signal([task.pk])
    return task


def _insert_all(calls: Iterable[Call]) -> list[int]:
    ids: list[int] = []
    # By their place in `ids`. They are inserted last, all in the order of their keys.
    unique_calls: dict[int, Call] = {}
    topics: set[str] = set()
    chunks = inserts.Chunks(calls)
    for chunk in chunks:
        # Read the clock for each chunk, as a delay counts from the call and a stream may be slow.
        now = clock.now()
        inserted: Sequence[int] = ()
        if plain := [call for call in chunk if call.unique_key is None]:
            meanwhile = chunks.read_ahead if chunks.may_have_more else None
            inserted = inserts.insert_chunk(plain, now, topics, meanwhile=meanwhile)
            _add_blockers(plain, inserted)
        if len(plain) == len(chunk):
            ids += inserted
            continue
        plain_ids = iter(inserted)
        for call in chunk:
            if call.unique_key is not None:
                unique_calls[len(ids)] = call
            ids.append(next(plain_ids) if call.unique_key is None else 0)
    if unique_calls:
        id_of_key = unique.insert_or_find(list(unique_calls.values()), now, topics)
        for position, call in unique_calls.items():
            ids[position] = id_of_key[call.unique_key]
        _add_blockers(unique_calls.values(), [ids[position] for position in unique_calls])
    notify.wake(topics)
    if ids and signals.task_enqueued.receivers:
        _send_signal(list(ids))
    return ids


def _add_blockers(calls: Collection[Call], ids: Sequence[int]) -> None:
    """Record the limits, turns and dependencies that the new tasks wait for, if there are any."""
    distinct = {call.options for call in calls}
    if any(options.is_limited for options in distinct):
        limits.declare(calls)
    if any(options.is_fair for options in distinct):
        turns.enter([pk for call, pk in zip(calls, ids, strict=True) if call.options.is_fair])
    if any(options.depends_on for options in distinct):
        _add_dependencies(calls, ids)


def _add_dependencies(calls: Iterable[Call], ids: Sequence[int]) -> None:
    """Insert dependencies as "unchecked", since a parent may end before this commits."""
    edges = [
        (task_id, parent_id)
        for call, task_id in zip(calls, ids, strict=True)
        for parent_id in call.options.depends_on
    ]
    for batch in batches(edges, _DEPENDENCIES_AT_ONCE):
        found = existing_ids({parent_id for _, parent_id in batch})
        for task_id, parent_id in batch:
            # A task that named its own id, or a later one in the same call, could wait for ever.
            if parent_id not in found or parent_id >= task_id:
                raise InvalidOption(
                    f"depends_on names task {parent_id}, which does not exist. It may have been "
                    "pruned or rolled back: pass a task that is still there, or raise its `keep`.",
                    "depends_on",
                )
        values = ",".join(f"({task_id:d},{parent:d},'unchecked')" for task_id, parent in batch)
        execute(f"INSERT INTO bgtasks_dependency (task_id, parent_id, state) VALUES {values}")


def _send_signal(ids: list[int]) -> None:
    send = partial(signals.task_enqueued.send_robust, Task, task_ids=ids)
    db = queue_connection()
    if db.in_atomic_block:
        db.on_commit(send)
    else:
        send()
