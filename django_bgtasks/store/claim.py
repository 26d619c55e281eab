"""Claims ready tasks in batches. Each claim has a random token, which every later write checks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import starmap, takewhile
from secrets import randbits
from time import monotonic
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from django_bgtasks.conf import settings
from django_bgtasks.db import postgres_batches, queue_dialect, routines
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.postgres_batches import ClaimSQL, Shortfall
from django_bgtasks.db.sql import (
    batches,
    distinct_sql,
    execute,
    fetch,
    has_id,
    id_list,
    tasks_by,
)
from django_bgtasks.db.transactions import for_update, transactional
from django_bgtasks.store.attempt import ISOLATE_AFTER, Attempt, Claim
from django_bgtasks.store.blocking import limits, turns, unique

# A task's place in its queue: its `claim_order`, then its id.
Position = tuple[int, int]

LARGEST_CLAIM_BYTES = 8 * 2**20
# MySQL and SQLite read a value to tell its length, so they measure only this many tasks at a time.
_MEASURED_AT_ONCE = 200
# The search for a suspect ends this many ids after the last, so that it never walks a long queue.
_SUSPECTS_WITHIN = 10_000

_IS_READY = "status = 'ready' AND queue_name = %(queue_name)s"
_NONE_MORE_URGENT = f"""(
    SELECT id FROM bgtasks_task WHERE {_IS_READY} AND claim_order < %(last_order)s
    ORDER BY claim_order, id LIMIT 1
) IS NULL"""
_IS_AFTER = "(claim_order, id) > (%(last_order)s, %(last_id)s)"
_PARAMETERS = {
    "queue_name": "text",
    "limit": "integer",
    "byte_limit": "bigint",
    "worker_id": "bigint",
    "token": "bigint",
    "dead_after": "double precision",
    "last_order": "integer",
    "last_id": "bigint",
    "lock_key": "integer",
}


class Candidate(msgspec.Struct, gc=False):
    """A ready task that a claim has locked, and may take or leave."""

    id: int
    name: str
    never_prefetch: bool
    crashes: int
    limit_key: str | None
    unique_key: str | None
    claim_order: int

    @property
    def is_fair(self) -> bool:
        return self.claim_order < turns.FAIR_BELOW


_CANDIDATE = ", ".join(Candidate.__struct_fields__)
# The queues in which this process last found fair tasks. There, a claim begins with the turns.
_fair_queues: set[str] = set()


class Batch(NamedTuple):
    """What a claim took."""

    attempts: list[Attempt]
    # Whether it met a task that is never prefetched, or the queue's first fair one. Only a claim
    # with `choose` can take that.
    met_never_prefetch: bool
    # Whether it took nothing because of `skips_if_crowded`.
    was_crowded: bool


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a worker asks of one claim."""

    queue_name: str
    limit: int
    # The claim ends with the task that reaches this many bytes, so one of any size can be taken.
    byte_limit: int = LARGEST_CLAIM_BYTES
    # Without a live heartbeat a worker gets nothing. None is for a test, which has no heartbeat.
    worker_id: int | None = None
    # Where the last claim ended. Resuming there skips the dead index entries that an old snapshot
    # keeps. If more urgent work is waiting this finds nothing, so the caller starts from the top.
    after: Position | None = None
    # Take only the tasks after this place, and of its priority, that have never been tried.
    first_attempts_after: Position | None = None
    only_id: int | None = None
    # A suspect is a task that has been in so many crashes that it must run alone.
    skips_suspects: bool = False
    # Take only suspects that have this task's priority, and an id that is not far above its own.
    suspects_near: int | None = None
    # Whether to take nothing while several other such claims are under way.
    skips_if_crowded: bool = False
    # Picks from the first `limit` tasks. By default, all up to the first that is never prefetched.
    choose: Callable[[list[Candidate]], list[Candidate]] | None = None
    # Set if `choose` has room for one kind of task only: True for async, and False for sync.
    only_async: bool | None = None
    # A rate-limited task must begin within this many seconds of `Claim.at`.
    start_margin: float = 0.0


class Offer(NamedTuple):
    """Says that a worker can at once begin the successor of each task that it is recording."""

    queue_name: str
    worker_id: int
    # Is given the attempts that were claimed, if there are any.
    submit: Callable[[list[Attempt]], None]


class Successors:
    """The claim of the tasks that a finishing statement frees. Without an offer, it takes none."""

    def __init__(self, offer: Offer | None) -> None:
        self._offer, self._token, self._at = offer, randbits(63), monotonic()
        self.params = {
            "queue_name": offer and offer.queue_name,
            "worker_id": offer and offer.worker_id,
            "token": self._token,
            "dead_after": settings.DEAD_AFTER,
        }

    @staticmethod
    @cache
    def rules(dialect: Dialect) -> ClaimSQL:
        """Return the claim's rules. The queue must have no ready task for it to overtake."""
        where = f"""queue_name = %(queue_name)s AND {_is_alive(dialect)} AND (
            SELECT id FROM bgtasks_task WHERE {_IS_READY} ORDER BY claim_order, id LIMIT 1
        ) IS NULL"""
        # No queue's turns are at stake, so a fair task need not stop this claim.
        stops = "never_prefetch"
        names = ("queue_name", "worker_id", "token", "dead_after")
        parameters = tuple((name, _PARAMETERS[name]) for name in names)
        return _shared_rules(dialect)._replace(where=where, stops=stops, parameters=parameters)

    def submit(self, rows: list[list[Any]]) -> None:
        if rows and (offer := self._offer):
            new_claim = Claim(self._token, offer.queue_name, self._at, self._at)
            offer.submit([Attempt(new_claim, *row) for row in sorted(rows)])


def claim(request: Request) -> Batch:
    """Claim tasks by priority, then in turns if any are fair, and then by id.

    It skips those that are locked.
    """
    now = monotonic()
    new_claim = Claim(randbits(63), request.queue_name, now, now + request.start_margin)
    dialect = queue_dialect()
    rules = _rules(request, dialect)
    last_order, last_id = request.first_attempts_after or request.after or (None, None)
    params = {
        "queue_name": request.queue_name,
        "limit": request.limit,
        "byte_limit": request.byte_limit,
        "worker_id": request.worker_id,
        "token": new_claim.token,
        "dead_after": settings.DEAD_AFTER,
        "last_order": last_order,
        "last_id": last_id,
        "lock_key": crc32(f"bgtasks {request.queue_name}".encode()) >> 1,
    }
    is_plain = request.choose is None and request.queue_name not in _fair_queues
    is_batch = dialect.has_batch_statements and is_plain
    rows, shortfall = postgres_batches.claim(rules, params) if is_batch else ([], None)
    if not is_batch or shortfall is Shortfall.TOO_LARGE:
        ids, met_never_prefetch = _claim_in_steps(request, rules, params)
        # Read after the commit, which on SQLite frees the one write lock sooner.
        sql = f"""
            SELECT {", ".join(column for column, _ in rules.columns)} FROM {tasks_by("PRIMARY")}
            WHERE {has_id(ids)} AND claim = %(token)s"""
        row_of = {row[1]: row for row in fetch(sql, params)} if ids else {}
        rows = [row_of[task_id] for task_id in ids if task_id in row_of]
    else:
        met_never_prefetch = shortfall is Shortfall.STOPPED
        rows.sort()
    attempts = list(starmap(partial(Attempt, new_claim), rows))
    return Batch(attempts, met_never_prefetch, was_crowded=shortfall is Shortfall.CROWDED)


def usual_routines(dialect: Dialect) -> list[routines.Routine]:
    """Return a PostgreSQL routine for each of the claims that a worker usually makes."""
    requests = [
        Request(queue_name="", limit=1, worker_id=0, after=after, skips_if_crowded=skips)
        for after in (None, (0, 0))
        for skips in (False, True)
    ]
    return [postgres_batches.claim_routine(_rules(request, dialect)) for request in requests]


def ready_queues() -> dict[str, bool]:
    """Return each queue that has ready tasks or is paused, and whether it is paused."""
    return {name: bool(paused) for name, paused in sorted(scan_routine(queue_dialect()).fetch({}))}


@lru_cache(maxsize=4)
def scan_routine(dialect: Dialect) -> routines.Routine:
    ready = distinct_sql("queue_name", "status = 'ready'")
    sql = f"""
        SELECT value, 0 FROM ({ready}) AS ready
        UNION ALL SELECT name, 1 FROM bgtasks_queue WHERE paused"""
    return routines.Routine("ready_queues", sql, {}, ["varchar", "integer"])


def cancelled_and_lost(attempts: Collection[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
    """Return the attempts that were asked to cancel, and those whose claim is gone."""
    ids = id_list(attempt.id for attempt in attempts)
    rows = fetch(f"SELECT id, claim, cancel_requested FROM bgtasks_task WHERE id IN ({ids})")
    must_cancel = {(task_id, token): requested for task_id, token, requested in rows}
    return (
        [attempt for attempt in attempts if must_cancel.get((attempt.id, attempt.claim.token))],
        [attempt for attempt in attempts if (attempt.id, attempt.claim.token) not in must_cancel],
    )


def _rules(request: Request, dialect: Dialect) -> ClaimSQL:
    where = _conditions(request, dialect)
    return _shared_rules(dialect)._replace(where=where, skips_if_crowded=request.skips_if_crowded)


def _conditions(request: Request, dialect: Dialect) -> str:
    """Return the SQL for which tasks a claim may take."""
    conditions = [
        _IS_READY,
        "NOT EXISTS (SELECT 1 FROM bgtasks_queue WHERE name = %(queue_name)s AND paused)",
    ]
    if request.worker_id is not None:
        conditions.append(_is_alive(dialect))
    if request.only_id is not None:
        conditions.append(f"id = {request.only_id:d}")
    if request.skips_suspects:
        conditions.append(f"crashes < {ISOLATE_AFTER}")
    if (near := request.suspects_near) is not None:
        conditions.append(f"""crashes >= {ISOLATE_AFTER} AND id < {near + _SUSPECTS_WITHIN:d}
            AND claim_order = (SELECT claim_order FROM bgtasks_task WHERE id = {near:d})""")
    if request.after is not None and dialect.seeks_by_row_comparison:
        conditions += [_IS_AFTER, _NONE_MORE_URGENT]
    if request.first_attempts_after is not None:
        conditions.append(
            # Given a plain `=`, PostgreSQL orders by id alone and may walk the primary key.
            f"{_IS_AFTER} AND claim_order <= %(last_order)s"
            if dialect.seeks_by_row_comparison
            else "claim_order = %(last_order)s AND id > %(last_id)s"
        )
        conditions += ["attempts = 0", _NONE_MORE_URGENT]
    return " AND ".join(conditions)


def _is_alive(dialect: Dialect) -> str:
    return f"""EXISTS (
        SELECT 1 FROM bgtasks_worker
        WHERE id = %(worker_id)s AND heartbeat_at > {dialect.now_sql("-%(dead_after)s")}
    )"""


@cache
def _shared_rules(dialect: Dialect) -> ClaimSQL:
    """Return the rules that are the same for every claim, which is all but `where`."""
    # Clearing the unique key lets an equal call be enqueued from now on, even if this one retries.
    assignments = f"""
        status = 'running', claim = %(token)s, worker_id = %(worker_id)s, unique_key = NULL,
        attempts = attempts + 1, started_at = {dialect.now_sql()}"""
    size = f"{dialect.byte_length_sql('payload')} + coalesce({dialect.byte_length_sql('terms')}, 0)"
    columns = {
        "-priority": "integer",
        "id": "bigint",
        "name": "text",
        "payload": "text",
        "terms": "text",
        "attempts": "integer",
        "failures": "integer",
        dialect.until_sql("run_after"): "double precision",
        dialect.until_sql("expires_at"): "double precision",
        size: "integer",
    }
    stops = f"never_prefetch OR claim_order < {turns.FAIR_BELOW}"
    return ClaimSQL("", assignments, size, (*columns.items(),), stops, (*_PARAMETERS.items(),))


@transactional
def _claim_in_steps(
    request: Request, rules: ClaimSQL, params: Mapping[str, object]
) -> tuple[list[int], bool]:
    """Lock the head of the queue, choose from it, and mark those running. Any database can."""
    head, fair_round = _lock_next(request, rules.where, params)
    chosen = (request.choose or _prefetchable)(head)
    if len(chosen) > 1:
        chosen = list(_within(request.byte_limit, chosen, rules.size))
    if ids := [task.id for task in chosen]:
        execute(f"UPDATE bgtasks_task SET {rules.assignments} WHERE {has_id(ids)}", params)
        limits.log_starts([task.id for task in chosen if task.limit_key], request.start_margin)
        turns.leave([task.id for task in chosen if task.is_fair])
        if fair_round is not None:
            # A task that was passed over is next. With room for one kind, that could be for hours.
            taken = set(ids)
            in_order = [task.id for task in takewhile(lambda task: task.id in taken, head)]
            fair_round.take(in_order if request.only_async is None else ids)
    return ids, any(task.never_prefetch for task in head)


def _lock_next(
    request: Request, where: str, params: Mapping[str, object]
) -> tuple[list[Candidate], turns.Round | None]:
    """Lock the tasks that come next. If some are fair, also return the round that chose them."""
    name = request.queue_name
    if request.only_id is not None or request.suspects_near is not None:
        return _lock_head(where, params), None
    if name not in _fair_queues:
        head = _lock_head(where, params)
        if not (head and head[0].is_fair):
            return head, None
    whole_queue = replace(request, after=None, first_attempts_after=None)
    conditions = _conditions(whole_queue, queue_dialect())
    waiting = turns.Waiting(name, conditions, params, "bgtasks_ready", _CANDIDATE)
    fair_round = turns.Round(
        waiting,
        refuse=lambda rows: _with_locked_keys(starmap(Candidate, rows)),
        cursor=[None, False, True].index(request.only_async),
    )
    head = list(starmap(Candidate, fair_round.lock(request.limit)))
    if fair_round.has_fair_tasks:
        _fair_queues.add(name)
        return head, fair_round
    _fair_queues.discard(name)
    return _lock_next(request, where, params)


def _lock_head(where: str, params: Mapping[str, object]) -> list[Candidate]:
    """Lock the first tasks that qualify. One whose unique key is locked counts as locked itself."""
    while True:
        sql = f"""
            SELECT {_CANDIDATE} FROM {tasks_by("bgtasks_ready")}
            WHERE {where} ORDER BY claim_order, id LIMIT %(limit)s {for_update(skip_locked=True)}"""
        head = list(starmap(Candidate, fetch(sql, params)))
        if not (skipped := _with_locked_keys(head)):
            return head
        where += f" AND id NOT IN ({id_list(skipped)})"


def _with_locked_keys(tasks: Iterable[Candidate]) -> set[int]:
    return unique.with_locked_keys([task.id for task in tasks if task.unique_key])


def _prefetchable(head: list[Candidate]) -> list[Candidate]:
    return list(takewhile(lambda task: not task.never_prefetch, head))


def _within(byte_limit: int, tasks: list[Candidate], size_sql: str) -> Iterator[Candidate]:
    """Yield tasks up to and including the one that reaches `byte_limit`."""
    select = f"SELECT id, {size_sql} FROM {tasks_by('PRIMARY')}"
    at_once = len(tasks) if queue_dialect().has_batch_statements else _MEASURED_AT_ONCE
    for batch in batches(tasks, at_once):
        sizes = dict(fetch(f"{select} WHERE {has_id(task.id for task in batch)}"))
        for task in batch:
            yield task
            byte_limit -= sizes[task.id]
            if byte_limit <= 0:
                return
