"""Claiming and finishing plain tasks on PostgreSQL, in one statement each.

Whatever these statements pass over takes the general path, which every database shares.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import msgspec
from django.db import OperationalError

from django_bgtasks.db.sql import fetch_by_index
from django_bgtasks.store.attempt import SUCCEEDED, Attempt

_LOCK_NOT_AVAILABLE = "55P03"

# A running total costs three times what a sum does, so only a claim that is too large has one.
_CLAIM = """
    WITH head AS (
        SELECT array_agg(ctid) AS places,
               array_position(array_agg(never_prefetch), true) AS stop,
               CASE WHEN sum(size) < %(byte_limit)s THEN count(*) ELSE (
                   SELECT count(*) + 1 FROM (
                       SELECT sum(one) OVER (ROWS UNBOUNDED PRECEDING) AS total
                       FROM unnest(array_agg(size)) AS one
                   ) AS running WHERE total < %(byte_limit)s
               ) END AS fitting
        FROM (
            SELECT ctid, never_prefetch, {size} AS size FROM bgtasks_task
            WHERE {where} ORDER BY claim_order, id LIMIT %(limit)s
            FOR NO KEY UPDATE SKIP LOCKED
        ) AS first
    ), claimed AS (
        UPDATE bgtasks_task
        SET status = 'running', claim = %(token)s, worker_id = %(worker_id)s, unique_key = NULL,
            attempts = attempts + 1, started_at = statement_timestamp()
        WHERE ctid = ANY((SELECT places[:least(stop - 1, fitting)] FROM head)::tid[])
        RETURNING {columns}
    )
    SELECT * FROM claimed
    UNION ALL
    SELECT {nulls} FROM head WHERE stop IS NOT NULL"""

# A claim walks the rows of all others that are under way, so a crowd of large ones would spend
# the server on that. Only four run at once for a queue. The rest find nothing, and come back later.
_HAS_A_LANE = """EXISTS (
    SELECT FROM generate_series(1, 4) AS lane WHERE pg_try_advisory_xact_lock(%(lanes)s, lane)
)"""

_SUCCEED = """
    WITH ended AS (
        UPDATE bgtasks_task
        SET status = 'succeeded', claim = NULL, cancel_requested = false,
            encoded_result = {result}, finished_at = statement_timestamp(),
            prune_at = statement_timestamp() + keep * interval '1 second'
        WHERE id = ANY(%(ids)s::bigint[]) AND claim = {token}
          AND NOT has_dependants AND limit_key IS NULL
          AND (SELECT set_config(
              'lock_timeout', coalesce(%(patience)s, current_setting('lock_timeout')), true
          )) IS NOT NULL
        RETURNING id
    )
    SELECT array_to_json(array_agg(id))::text FROM ended"""
_SUCCEED_ALIKE = _SUCCEED.format(result="NULL", token="%(token)s")
# Looked up by id. With a join, stale statistics could scan the table or pair each row with each.
_SUCCEED_EACH = _SUCCEED.format(
    result="%(results)s::jsonb ->> id::text", token="(%(tokens)s::jsonb -> id::text)::bigint"
)
# From this many on, the tasks of one claim that have no result are worth their own statement.
_MANY = 100


def claim(
    where: str, columns: list[str], size: str, params: dict[str, Any], *, gives_way: bool
) -> tuple[list[Any], bool]:
    """Claim up to the first task that is never prefetched. Also return whether there was one.

    `size` is the SQL for a task's bytes.
    """
    if gives_way:
        where = f"{where} AND {_HAS_A_LANE}"
        params = params | {"lanes": crc32(b"bgtasks " + params["queue_name"].encode()) >> 1}
    nulls = ", ".join(["NULL"] * len(columns))
    sql = _CLAIM.format(where=where, columns=", ".join(columns), size=size, nulls=nulls)
    rows = fetch_by_index(sql, params)
    if rows and rows[-1][0] is None:
        return rows[:-1], True
    return rows, False


def succeed(attempts: Sequence[Attempt], *, wait: bool) -> list[Attempt]:
    """Record the successes that nothing else hangs on. Return the other attempts."""
    alike: dict[int, list[Attempt]] = defaultdict(list)
    each, others = [], []
    for attempt in attempts:
        if attempt.outcome is SUCCEEDED:
            alike[attempt.claim.token].append(attempt)
        elif attempt.outcome.is_plain_success:
            each.append(attempt)
        else:
            others.append(attempt)
    for token, batch in alike.items():
        if len(batch) < _MANY and (each or len(alike) > 1):
            each += batch
            continue
        params = {"token": token, "ids": _array([attempt.id for attempt in batch])}
        if len(ended := _try(_SUCCEED_ALIKE, params, wait)) < len(batch):
            ended_ids = set(ended)
            others += [attempt for attempt in batch if attempt.id not in ended_ids]
    if each:
        # A stale claim and a fresh one on the same task may end together.
        by_id = {attempt.id: attempt for attempt in each}
        params = {
            "ids": _array(list(by_id)),
            "tokens": _json({attempt.id: attempt.claim.token for attempt in each}),
            "results": _json({attempt.id: attempt.outcome.result for attempt in each}),
        }
        recorded = {by_id[task_id] for task_id in _try(_SUCCEED_EACH, params, wait)}
        others += [attempt for attempt in each if attempt not in recorded]
    return others


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _array(numbers: list[int]) -> str:
    return f"{{{_json(numbers)[1:-1]}}}"


def _try(sql: str, params: dict[str, Any], wait: bool) -> list[int]:
    # SKIP LOCKED would write each row once more. Locked rows are rare, so give up on them instead.
    params = params | {"patience": None if wait else "20ms"}
    try:
        [(ended,)] = fetch_by_index(sql, params, ends_transaction=wait)
    except OperationalError as error:
        if wait or getattr(error.__cause__, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
            raise
        return []
    return msgspec.json.decode(ended or "[]", type=list[int])
