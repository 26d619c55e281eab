"""Taking ready tasks. Each claim has a token, which every later write checks."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import starmap, takewhile
from secrets import randbits
from time import monotonic
from typing import Any, NamedTuple

import msgspec
from django.db.models import F

from django_bgtasks.conf import settings
from django_bgtasks.db import clock
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import (
    batches,
    distinct_sql,
    fetch,
    fetch_by_index,
    for_update,
    id_list,
    tasks_by,
)
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store import postgres, transitions
from django_bgtasks.store.attempt import ISOLATE_AFTER, Attempt, Claim
from django_bgtasks.store.blocking import limits

Position = tuple[int, int]

LARGEST_CLAIM_BYTES = 8 * 2**20
# MySQL and SQLite read a value to tell its length, so they measure only this many tasks at a time.
_MEASURED_AT_ONCE = 200
# The search for a suspect ends this many ids after the last, so that it never walks a long queue.
_SUSPECTS_WITHIN = 10_000


class Candidate(msgspec.Struct, gc=False):
    id: int
    name: str
    never_prefetch: bool
    crashes: int
    limit_key: str | None
    unique_key: str | None


class Batch(NamedTuple):
    attempts: list[Attempt]
    # Whether tasks that are never prefetched are at the head of the queue.
    needs_care: bool


@dataclass(frozen=True, kw_only=True)
class Request:
    queue_name: str
    limit: int
    # The claim ends with the task that reaches this many bytes, so one of any size can be taken.
    byte_limit: int = LARGEST_CLAIM_BYTES
    # Without a live heartbeat a worker gets nothing. None is for a test, which has no heartbeat.
    worker_id: int | None = None
    # Resume from here, so as not to walk the dead index entries that an old snapshot keeps.
    after: Position | None = None
    only_id: int | None = None
    # A suspect is a task that has been in so many crashes that it must run alone.
    skips_suspects: bool = False
    # Take only suspects that have this task's priority, and an id that is not far above its own.
    suspects_near: int | None = None
    # Whether to take nothing while several other such claims are under way.
    gives_way: bool = False
    # Picks from the first `limit` tasks. By default, all up to the first that is never prefetched.
    choose: Callable[[list[Candidate]], list[Candidate]] | None = None
    # A rate-limited task must begin within this many seconds of `Claim.at`.
    start_margin: float = 0.0


def claim(request: Request) -> Batch:
    """Claim tasks by priority, then id, passing over those that are locked."""
    now = monotonic()
    held = Claim(randbits(63), request.queue_name, now, now + request.start_margin)
    vendor = queue_connection().vendor
    params = {
        "queue_name": request.queue_name,
        "limit": request.limit,
        "byte_limit": request.byte_limit,
        "near": request.suspects_near,
        "worker_id": request.worker_id,
        "only_id": request.only_id,
        "token": held.token,
        "dead_after": -settings.DEAD_AFTER,
        **dict(zip(("after_order", "after_id"), request.after or (), strict=False)),
    }
    where = _conditions(request, vendor)
    if vendor == "postgresql" and request.choose is None:
        rows, needs_care = postgres.claim(
            where, _attempt_columns(vendor), _size_sql(vendor), params, gives_way=request.gives_way
        )
    else:
        ids, needs_care = _claim_chosen(request, where, params)
        # Read after the commit, which on SQLite frees the one lock for the recorder.
        rows = _read_attempts(ids, held.token) if ids else []
    rows.sort()
    return Batch([Attempt(held, *row) for row in rows], needs_care)


def ready_queues() -> dict[str, bool]:
    """Return each queue that has ready tasks or is paused, and whether it is paused."""
    ready = distinct_sql("queue_name", "status = 'ready'")
    sql = f"""
        SELECT value, 0 FROM ({ready}) AS ready
        UNION ALL SELECT name, 1 FROM bgtasks_queue WHERE paused"""
    return {name: bool(paused) for name, paused in sorted(fetch_by_index(sql))}


def standing(attempts: Collection[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
    """Return the attempts that were asked to cancel, and those whose claim is gone."""
    sql = "SELECT id, claim, cancel_requested FROM bgtasks_task WHERE id IN ({})"
    rows = {
        row[:2]: row[2] for row in fetch(sql.format(id_list(attempt.id for attempt in attempts)))
    }
    return (
        [attempt for attempt in attempts if rows.get((attempt.id, attempt.claim.token))],
        [attempt for attempt in attempts if (attempt.id, attempt.claim.token) not in rows],
    )


def _conditions(request: Request, vendor: str) -> str:
    ready = "status = 'ready' AND queue_name = %(queue_name)s"
    conditions = [
        ready,
        "NOT EXISTS (SELECT 1 FROM bgtasks_queue WHERE name = %(queue_name)s AND paused)",
    ]
    if request.worker_id is not None:
        conditions.append(f"""EXISTS (
            SELECT 1 FROM bgtasks_worker
            WHERE id = %(worker_id)s AND heartbeat_at > {clock.now_sql(vendor, "%(dead_after)s")}
        )""")
    if request.only_id is not None:
        conditions.append("id = %(only_id)s")
    if request.skips_suspects:
        conditions.append(f"crashes < {ISOLATE_AFTER}")
    if request.suspects_near is not None:
        conditions.append(f"""crashes >= {ISOLATE_AFTER} AND id < %(near)s + {_SUSPECTS_WITHIN}
            AND claim_order = (SELECT claim_order FROM bgtasks_task WHERE id = %(near)s)""")
    if request.after is not None and vendor == "postgresql":
        # With more urgent work waiting this finds nothing, and the caller starts from the top.
        conditions.append(f"""(claim_order, id) > (%(after_order)s, %(after_id)s) AND (
            SELECT id FROM bgtasks_task WHERE {ready} AND claim_order < %(after_order)s
            ORDER BY claim_order, id LIMIT 1
        ) IS NULL""")
    return " AND ".join(conditions)


@cache
def _attempt_columns(vendor: str) -> list[str]:
    """The fields of `Attempt` after its claim."""
    times = [clock.until_sql(vendor, column) for column in ("run_after", "expires_at")]
    stored = ["claim_order", "id", "name", "payload", "terms", "attempts", "failures"]
    return [*stored, *times, _size_sql(vendor)]


def _size_sql(vendor: str) -> str:
    """The bytes that a worker gets with a task. PostgreSQL knows them without reading the text."""
    length = "length(CAST({} AS BLOB))" if vendor == "sqlite" else "octet_length({})"
    return f"{length.format('payload')} + coalesce({length.format('terms')}, 0)"


@transactional
def _claim_chosen(request: Request, where: str, params: dict[str, Any]) -> tuple[list[int], bool]:
    db = queue_connection()
    head = _lock_head(where, params)
    needs_care = any(candidate.never_prefetch for candidate in head)
    if db.vendor == "mysql":
        head = _without_contested_keys(head)
    chosen = (request.choose or _prefetchable)(head)
    if len(chosen) > 1:
        chosen = list(_within(request.byte_limit, chosen))
    if not chosen:
        return [], needs_care
    ids = [candidate.id for candidate in chosen]
    transitions.update(
        ids,
        status=Status.RUNNING,
        claim=params["token"],
        worker_id=request.worker_id,
        unique_key=None,
        attempts=F("attempts") + 1,
        started_at=Now(),
    )
    limits.log_starts([each.id for each in chosen if each.limit_key], request.start_margin)
    return ids, needs_care


def _within(byte_limit: int, chosen: list[Candidate]) -> Iterator[Candidate]:
    """Yield tasks up to and including the one that reaches `byte_limit`."""
    select = f"SELECT id, {_size_sql(queue_connection().vendor)} FROM {tasks_by('PRIMARY')}"
    for batch in batches(chosen, _MEASURED_AT_ONCE):
        sizes = dict(fetch(f"{select} WHERE id IN ({id_list(each.id for each in batch)})"))
        for candidate in batch:
            yield candidate
            byte_limit -= sizes[candidate.id]
            if byte_limit <= 0:
                return


def _read_attempts(ids: list[int], token: int) -> list[Any]:
    columns = ", ".join(_attempt_columns(queue_connection().vendor))
    mine = f"id IN ({id_list(ids)}) AND claim = %s"
    return fetch(f"SELECT {columns} FROM {tasks_by('PRIMARY')} WHERE {mine}", [token])


def _lock_head(where: str, params: dict[str, Any]) -> list[Candidate]:
    sql = f"""
        SELECT {", ".join(Candidate.__struct_fields__)} FROM {tasks_by("bgtasks_ready")}
        WHERE {where} ORDER BY claim_order, id LIMIT %(limit)s {for_update(skip_locked=True)}"""
    return list(starmap(Candidate, fetch(sql, params)))


def _prefetchable(head: list[Candidate]) -> list[Candidate]:
    return list(takewhile(lambda candidate: not candidate.never_prefetch, head))


def _without_contested_keys(head: list[Candidate]) -> list[Candidate]:
    """An enqueue on MySQL locks the key and then the row. Waiting for the key would deadlock."""
    if not (keys := [candidate.unique_key for candidate in head if candidate.unique_key]):
        return head
    free = set(locking(Task.rows.filter(unique_key__in=keys)).values_list("id", flat=True))
    return [candidate for candidate in head if not candidate.unique_key or candidate.id in free]
