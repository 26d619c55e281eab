"""Storing calls as tasks, inside whatever transaction the caller has open."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from django_bgtasks import signals
from django_bgtasks.db import clock, notify
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import batches, execute, fetch, id_list
from django_bgtasks.db.transactions import locking, transactional, write_transaction
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.store import bulk, single
from django_bgtasks.store.blocking import limits, unique
from django_bgtasks.store.calls import Call
from django_bgtasks.store.plans import topics_of


def enqueue(call: Call) -> "Task":
    """Store one call and return its task, or the unique twin that was already waiting."""
    options = call.options
    if call.unique_key is None and not (options.depends_on or options.is_limited):
        return _insert(call)
    return _enqueue_with_holds(call)


@transactional
def _enqueue_with_holds(call: Call) -> "Task":
    if call.unique_key is None:
        [limit_key] = limits.declare([call])
        task = _insert(call, limit_key=limit_key)
        _add_dependencies([call], [task.pk])
        return task
    # On MySQL, an insert that gives way to its twin takes a shared lock, and two can deadlock.
    if queue_connection().vendor != "mysql":
        limit_key = limits.key_of(call) if call.options.is_limited else None
        with suppress(single.TwinExists):
            task = _insert(call, limit_key=limit_key, unique_key=call.unique_key)
            limits.declare([call])
            return task
    [task_id] = _store([call])
    # Under MySQL's REPEATABLE READ, only a locking read sees a twin newer than the snapshot.
    return locking(Task.rows.all(), skip_locked=False).get(pk=task_id)


def _insert(call: Call, **keys: str | None) -> "Task":
    db = queue_connection()
    task = single.insert(db, call, keys)
    notify.wake(topics_of(call.options), db)
    if signals.task_enqueued.receivers:
        _announce([task.pk])
    return task


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    """Store all of `calls` or none, a chunk at a time. Return their ids in order."""
    with write_transaction():
        return _store(calls)


def _store(calls: Iterable[Call]) -> list[int]:
    ids: list[int] = []
    unique_calls: dict[int, Call] = {}
    topics: set[str] = set()
    chunks = bulk.Chunks(calls)
    for chunk in chunks:
        # Asked for each chunk, as a delay counts from the call and a stream may be slow.
        now = clock.now()
        if plain := [call for call in chunk if call.unique_key is None]:
            meanwhile = chunks.read_ahead if chunks.may_have_more else None
            inserted = bulk.insert(plain, now, topics, meanwhile=meanwhile)
            _add_dependencies(plain, inserted)
        if len(plain) == len(chunk):
            ids += inserted
            continue
        plain_ids = iter(inserted if plain else ())
        for call in chunk:
            if call.unique_key is not None:
                unique_calls[len(ids)] = call
            ids.append(next(plain_ids) if call.unique_key is None else 0)
    if unique_calls:
        id_of_key = unique.insert_or_find(list(unique_calls.values()), now, topics)
        for position, call in unique_calls.items():
            ids[position] = id_of_key[call.unique_key]
    notify.wake(topics)
    if ids and signals.task_enqueued.receivers:
        _announce(list(ids))
    return ids


def _add_dependencies(calls: list[Call], ids: Sequence[int]) -> None:
    """Insert the edges unchecked: a parent may end before this transaction commits."""
    if not any(call.options.depends_on for call in calls):
        return
    edges = [
        (task_id, parent_id)
        for call, task_id in zip(calls, ids, strict=True)
        for parent_id in call.options.depends_on
    ]
    for batch in batches(edges, bulk.CHUNK_ROWS):
        wanted = {parent_id for _, parent_id in batch}
        found = {
            pk for (pk,) in fetch(f"SELECT id FROM bgtasks_task WHERE id IN ({id_list(wanted)})")
        }
        # A task that named its own id, or a later one in the same call, could wait for ever.
        if missing := [p for task_id, p in batch if p not in found or p >= task_id]:
            raise InvalidOption(
                f"depends_on names task {missing[0]}, which does not exist. It may have been "
                "pruned or rolled back: pass a task that is still there, or raise its `keep`.",
                "depends_on",
            )
        values = ",".join(f"({task_id:d},{parent:d},'unchecked')" for task_id, parent in batch)
        execute(f"INSERT INTO bgtasks_dependency (task_id, parent_id, state) VALUES {values}")


def _announce(ids: list[int]) -> None:
    send = partial(signals.task_enqueued.send_robust, Task, task_ids=ids)
    db = queue_connection()
    if db.in_atomic_block:
        db.on_commit(send)
    else:
        send()
