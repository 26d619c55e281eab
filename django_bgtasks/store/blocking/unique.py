"""Applies `unique`: a call that duplicates a waiting task gets that task instead of a new one."""

from datetime import UTC, datetime
from itertools import chain
from secrets import token_hex
from time import time_ns
from typing import NamedTuple

from django_bgtasks.db import clock, notify, queue_dialect
from django_bgtasks.db.fields import InstantField
from django_bgtasks.db.sql import among, batches, by_id, delete_by_id, fetch, marks, tasks_by
from django_bgtasks.db.transactions import for_update
from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store import inserts
from django_bgtasks.store.calls import Call

_NEVER = datetime.max.replace(tzinfo=UTC)


class Holder(NamedTuple):
    """The task that has a unique key. Its times are as `clock.from_database` takes them."""

    id: int
    unique_key: str
    status: str
    run_after: datetime | str
    expires_at: datetime | str | None


def insert_or_find(calls: list[Call], now: datetime, topics: set[str]) -> dict[str | None, int]:
    """Return the id of the task for each key, inserting a task where there is none.

    A task that was there is made to start as early, and expire as late, as any of its calls asks.
    """
    first: dict[str | None, Call] = {}
    earliest: dict[str | None, datetime] = {}
    latest: dict[str | None, datetime] = {}
    for call in calls:
        key, options = call.unique_key, call.options
        start = inserts.instant(now, options.run_after or 0.0)
        end = _NEVER if options.expires is None else inserts.instant(now, options.expires)
        first.setdefault(key, call)
        earliest[key] = min(start, earliest.get(key, start))
        latest[key] = max(end, latest.get(key, end))

    id_of_key: dict[str | None, int] = {}
    # Two callers that locked the same keys in opposite orders would deadlock.
    in_order = (first[key] for key in sorted(first, key=str))
    for chunk in chain.from_iterable(map(batches, inserts.Chunks(in_order))):
        _insert_missing(chunk, now, topics)
        sooner, longer = {}, {}
        for task_id, key, status, run_after, expires_at in _lock_holders(chunk):
            id_of_key[key] = task_id
            if status == Status.SCHEDULED and earliest[key] < clock.from_database(run_after):
                sooner[task_id] = earliest[key]
            if expires_at is not None and latest[key] > clock.from_database(expires_at):
                longer[task_id] = None if latest[key] is _NEVER else latest[key]
        if longer:
            Task.rows.filter(pk__in=among(longer)).update(expires_at=by_id(longer, InstantField()))
        if sooner:
            Task.rows.filter(pk__in=among(sooner)).update(run_after=by_id(sooner, InstantField()))
            topics.add(notify.HOUSEKEEPING)
    return id_of_key


def with_locked_keys(ids: list[int]) -> set[int]:
    """Return those of the tasks whose unique key another transaction has locked without its row.

    Only MySQL does that. Waiting to clear such a key could deadlock with an enqueue, which locks
    the key first and the row second.
    """
    if not (ids and queue_dialect().locks_index_entries):
        return set()
    unique = Task.rows.filter(pk__in=among(ids), unique_key__isnull=False)
    if not (keys := dict(unique.values_list("pk", "unique_key"))):
        return set()
    sql = f"""
        SELECT id FROM {tasks_by("bgtasks_unique")}
        WHERE unique_key IN ({marks(keys)}) {for_update(skip_locked=True)}"""
    return keys.keys() - {pk for (pk,) in fetch(sql, list(keys.values()))}


def _insert_missing(calls: list[Call], now: datetime, topics: set[str]) -> None:
    """Insert the calls whose key no task has."""
    if queue_dialect().locks_index_entries:
        # There, an insert that meets a duplicate holds up every other insert until the commit.
        if not (calls := _without_known_duplicates(calls)):
            return
        _protect_keyless_inserts(calls[0], now)
    inserts.insert_chunk(calls, now, topics, skips_duplicates=True)


def _without_known_duplicates(calls: list[Call]) -> list[Call]:
    # Look before locking, as locking a key that is not there can lock a gap in the index.
    holders = Task.rows.filter(unique_key__in=[call.unique_key for call in calls])
    seen = set(holders.values_list("unique_key", flat=True))
    likely = [call for call in calls if call.unique_key in seen]
    taken = {holder.unique_key for holder in _lock_holders(likely)} if likely else set()
    return [call for call in calls if call.unique_key not in taken]


def _protect_keyless_inserts(call: Call, now: datetime) -> None:
    """Keep MySQL from locking the place in the index where tasks without a key go.

    A key that was in use a moment ago is still in the index, and inserting it again locks the gap
    below it until the commit. Below the lowest key come the NULLs. A row that is inserted and
    deleted here leaves an entry between the two for just that long.
    """
    # Lower than any key, and than the entries of earlier transactions.
    key = f"!{2**63 - time_ns():019d}{token_hex(4)}"
    delete_by_id("bgtasks_task", inserts.insert_blank(call.options, now, key))


def _lock_holders(calls: list[Call]) -> list[Holder]:
    times = ", ".join(map(queue_dialect().utc_sql, ("run_after", "expires_at")))
    sql = f"""
        SELECT id, unique_key, status, {times} FROM {tasks_by("bgtasks_unique")}
        WHERE unique_key IN ({marks(calls)}) {for_update()}"""
    return list(map(Holder._make, fetch(sql, [call.unique_key for call in calls])))
