"""Claims or finishes a whole batch of tasks with one PostgreSQL statement.

These are only faster ways to apply the store's rules. The store passes in which rows qualify and
which columns to set, and handles whatever a statement leaves out as it does on other databases.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from django.db import OperationalError

from django_bgtasks.db import errors
from django_bgtasks.db.postgres import Tuning
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import fetch_by_index

_HEAD = """(
    SELECT ctid, {stops} AS never_prefetch, {size} AS size FROM bgtasks_task
    WHERE {where} ORDER BY claim_order, id LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
) AS head"""

# If this leaves part of the head, it adds a last row: NULL, and then a `Shortfall`.
_CLAIM = """
    WITH summary AS (
        SELECT array_agg(ctid) AS ctids, sum(size) < %(byte_limit)s AS fits,
            array_position(array_agg(never_prefetch), true) AS stop
        FROM {head}
    ), claimed AS (
        UPDATE bgtasks_task SET {assignments} WHERE ctid = ANY((
            SELECT ctids[:coalesce(stop - 1, %(limit)s)] FROM summary WHERE fits
        )::tid[]) RETURNING {columns}
    )
    SELECT * FROM claimed
    UNION ALL SELECT NULL, CASE WHEN fits THEN 1 WHEN NOT fits THEN 2 ELSE 3 END{padding}
    FROM summary WHERE stop IS NOT NULL OR NOT fits OR ctids IS NULL AND NOT {may_run}"""

# Each claim has to skip the rows that the others have locked, so many large ones at once would
# keep the server busy with that. Four advisory locks a queue let four run, and turn the rest away.
_IS_NOT_CROWDED = """EXISTS (
    SELECT FROM generate_series(1, 4) AS slot WHERE pg_try_advisory_xact_lock(%(lock_key)s, slot)
)"""

# `width_bucket` finds a row's token by binary search. With a join and stale statistics, the planner
# could scan the table or pair every row with every token.
_END = """
    UPDATE bgtasks_task SET {assignments}, encoded_result = %(results)s::jsonb ->> id::text
    WHERE {ids} AND claim = (%(tokens)s::bigint[])[width_bucket(id, %(first_ids)s::bigint[])]"""
END_PARAMETERS = {
    "ids": "bigint[]",
    "first_ids": "bigint[]",
    "tokens": "bigint[]",
    "results": "jsonb",
}
_IN_RANGE = "id BETWEEN (%(ids)s::bigint[])[1] AND (%(ids)s::bigint[])[2]"
# The subquery hides the ids from the planner, which would estimate each of them.
_IN_LIST = "id = ANY((SELECT %(ids)s::bigint[])::bigint[])"
# No claim has this token.
_NO_TOKEN = -1
# SKIP LOCKED would write each row once more. Locked rows are rare, so the statement gives up
# instead. The wait must outlast another worker's claim, which can lock a row that it does not take.
# That claim is likely to be as large as this batch, and on a busy server takes as long.
_LEAST_WAIT_MS, _MOST_WAIT_MS, _WAIT_MS_PER_ROW = 20, 250, 0.5


class Shortfall(Enum):
    """Why a claim left tasks that qualify."""

    # It took the tasks before one that `stops` it.
    STOPPED = 1
    # It took none, as they reach `byte_limit` together.
    TOO_LARGE = 2
    # It took none, as it gave way to other claims.
    CROWDED = 3


class ClaimSQL(NamedTuple):
    """The store's rules for a claim, as pieces of SQL."""

    where: str
    assignments: str
    # The bytes of one task.
    size: str
    # What to return of each task, with its type. The first two are integers that are never NULL.
    columns: tuple[tuple[str, str], ...]
    # Whether a task is one that a batch statement must stop at, and leave to the store.
    stops: str
    # The name and the type of each placeholder that the pieces may have.
    parameters: tuple[tuple[str, str], ...]
    skips_if_crowded: bool = False


def claim(
    rules: ClaimSQL, params: Mapping[str, object]
) -> tuple[list[tuple[Any, ...]], Shortfall | None]:
    """Claim the first `limit` tasks that qualify. Return their rows, and why it left any."""
    rows = claim_routine(rules).fetch(params)
    shortfall = Shortfall(rows.pop()[1]) if rows and rows[-1][0] is None else None
    return rows, shortfall


@lru_cache(maxsize=64)
def claim_routine(rules: ClaimSQL) -> Routine:
    may_run = _IS_NOT_CROWDED if rules.skips_if_crowded else "true"
    sql = _CLAIM.format(
        head=_HEAD.format(size=rules.size, where=f"{rules.where} AND {may_run}", stops=rules.stops),
        may_run=may_run,
        assignments=rules.assignments,
        columns=", ".join(f"({column})::{kind}" for column, kind in rules.columns),
        padding=", NULL" * (len(rules.columns) - 2),
    )
    return Routine("claim", sql, dict(rules.parameters), [kind for _, kind in rules.columns])


def finish(
    assignments: str,
    where: str,
    tokens: Mapping[int, int],
    results: Mapping[int, str],
    *,
    wait: bool,
) -> list[int]:
    """Update the tasks that match `where` and still have their claim's token. Return their ids.

    Unless told to `wait`, it changes nothing if one of them stays locked.
    """
    # One scan of a nearly full range is quicker than a search of the index for each id.
    is_range = max(tokens) - min(tokens) < 1.5 * len(tokens)
    sql = finish_routine(assignments, where, is_range=is_range).statement()
    params = end_params(tokens, results, is_range=is_range)
    if wait:
        rows = fetch_by_index(sql, params, ends_transaction=True)
    else:
        rows = unless_locked(lambda tuning: fetch_by_index(sql, params, tuning), len(tokens))
    return [task_id for (task_id,) in rows]


@lru_cache(maxsize=8)
def finish_routine(assignments: str, where: str, *, is_range: bool) -> Routine:
    sql = f"{end_sql(assignments, is_range=is_range)} AND {where} RETURNING id"
    return Routine("succeed", sql, END_PARAMETERS, ["bigint"])


def end_sql(assignments: str, *, is_range: bool = False) -> str:
    """Return an UPDATE of the tasks that still have their claim's token. It ends in a WHERE."""
    return _END.format(assignments=assignments, ids=_IN_RANGE if is_range else _IN_LIST)


def end_params(
    tokens: Mapping[int, int], results: Mapping[int, str], *, is_range: bool = False
) -> dict[str, object]:
    """Return the values for `end_sql`, given each task's token and result by its id."""
    ids = range(min(tokens), max(tokens) + 1) if is_range else sorted(tokens)
    # Neighbours mostly share a claim, so a token is sent only for the first id of each run.
    first_ids = [next(run) for _, run in groupby(ids, tokens.get)]
    return {
        "ids": _array([ids[0], ids[-1]] if is_range else ids),
        "first_ids": _array(first_ids),
        "tokens": _array([tokens.get(task_id, _NO_TOKEN) for task_id in first_ids]),
        "results": msgspec.json.encode(results).decode() if results else None,
    }


def unless_locked(fetch: Callable[[Tuning], list[Any]], task_count: int) -> list[Any]:
    """Call `fetch` with the settings to run under. Return no rows if a task stays locked."""
    patience = min(_LEAST_WAIT_MS + _WAIT_MS_PER_ROW * task_count, _MOST_WAIT_MS)
    try:
        return fetch({"lock_timeout": round(patience)})
    except OperationalError as error:
        if not errors.is_lock_timeout(error):
            raise
        return []


def _array(numbers: Sequence[int]) -> str:
    """Return an array literal. psycopg would take far longer to adapt each item of a list."""
    return f"{{{msgspec.json.encode(numbers).decode()[1:-1]}}}"
