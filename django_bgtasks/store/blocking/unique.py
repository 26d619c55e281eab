"""`unique`: a call whose twin still waits is answered with that twin."""

from datetime import UTC, datetime
from itertools import chain
from secrets import token_hex
from time import time_ns
from typing import Any

from django_bgtasks.db import clock, deleting, notify
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import InstantField
from django_bgtasks.db.sql import among, batches, by_id, fetch, for_update, marks, tasks_by
from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store import bulk, rows
from django_bgtasks.store.calls import Call
from django_bgtasks.store.plans import columns_of, instant, with_instants

_NEVER = datetime.max.replace(tzinfo=UTC)


def insert_or_find(calls: list[Call], now: datetime, topics: set[str]) -> dict[str | None, int]:
    """Return the task for each key: new, or the twin that is there, brought forward if need be."""
    first: dict[str | None, Call] = {}
    earliest: dict[str | None, datetime] = {}
    latest: dict[str | None, datetime] = {}
    for call in calls:
        first.setdefault(call.unique_key, call)
        start = instant(now, columns_of(call.options)["run_after"])
        earliest[call.unique_key] = min(start, earliest.get(call.unique_key, start))
        end = _NEVER if call.options.expires is None else instant(now, call.options.expires)
        latest[call.unique_key] = max(end, latest.get(call.unique_key, end))

    id_of_key = {}
    # Two callers that took the same keys in opposite orders would deadlock.
    in_order = (first[key] for key in sorted(first, key=str))
    for chunk in chain.from_iterable(map(batches, bulk.Chunks(in_order))):
        if new := _without_known_twins(chunk):
            _shield_other_inserts(new[0], now)
            bulk.insert(new, now, topics, keep_twins=True)
        sooner, longer = {}, {}
        for task_id, key, status, run_after, expires_at in _lock_twins(chunk):
            id_of_key[key] = task_id
            if status == Status.SCHEDULED and earliest[key] < clock.from_database(run_after):
                sooner[task_id] = earliest[key]
            # Otherwise the twin's expiry would cancel a call that is still wanted.
            if expires_at is not None and latest[key] > clock.from_database(expires_at):
                longer[task_id] = None if latest[key] is _NEVER else latest[key]
        if longer:
            expires_at = by_id(longer, InstantField())
            Task.rows.filter(pk__in=among(longer)).update(expires_at=expires_at)
        if sooner:
            run_after = by_id(sooner, InstantField())
            Task.rows.filter(pk__in=among(sooner)).update(run_after=run_after)
            topics.add(notify.HOUSEKEEPING)
    return id_of_key


def with_locked_keys(ids: list[int]) -> set[int]:
    """Return the tasks whose key cannot be cleared. MySQL can lock a key without its row."""
    if queue_connection().vendor != "mysql":
        return set()
    unique = Task.rows.filter(pk__in=among(ids), unique_key__isnull=False)
    if not (keys := dict(unique.values_list("pk", "unique_key"))):
        return set()
    sql = f"""
        SELECT id FROM {tasks_by("bgtasks_unique")}
        WHERE unique_key IN ({marks(keys)}) {for_update(skip_locked=True)}"""
    return keys.keys() - {pk for (pk,) in fetch(sql, list(keys.values()))}


def _without_known_twins(calls: list[Call]) -> list[Call]:
    """On MySQL an insert that meets its twin holds up every other insert until the commit."""
    if queue_connection().vendor != "mysql":
        return calls
    # Looked for before it is locked, as locking a key that is not there can lock a gap.
    twins = Task.rows.filter(unique_key__in=[call.unique_key for call in calls])
    seen = set(twins.values_list("unique_key", flat=True))
    likely = [call for call in calls if call.unique_key in seen]
    locked = {twin[1] for twin in _lock_twins(likely)} if likely else set()
    return [call for call in calls if call.unique_key not in locked]


def _shield_other_inserts(call: Call, now: datetime) -> None:
    """Keep MySQL from locking the place in the index where tasks without a key go.

    A key that was in use a moment ago is still in the index, and inserting it again locks the gap
    below it until the commit. Below the lowest key come the NULLs. A row that is inserted and
    deleted here leaves an entry between the two for just that long.
    """
    if queue_connection().vendor == "mysql":
        # Lower than any key, and than the entries of earlier transactions.
        key = f"!{2**63 - time_ns():019d}{token_hex(4)}"
        columns = with_instants(now, columns_of(call.options))
        ids = rows.insert_many(columns, {"payload": [""], "unique_key": [key]})
        deleting.by_id("bgtasks_task", ids)


def _lock_twins(calls: list[Call]) -> list[tuple[Any, ...]]:
    vendor = queue_connection().vendor
    instants = ", ".join(clock.utc_sql(vendor, name) for name in ("run_after", "expires_at"))
    sql = f"""
        SELECT id, unique_key, status, {instants} FROM {tasks_by("bgtasks_unique")}
        WHERE unique_key IN ({marks(calls)}) {for_update()}"""
    return fetch(sql, [call.unique_key for call in calls])
