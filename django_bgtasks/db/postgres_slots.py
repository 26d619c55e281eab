"""Records limited tasks' successes and hands their slots on, with one PostgreSQL statement.

It is only a faster way to do what admission and a claim would. It needs no lock on the limit, as it
never adds to the slots in use. For any slot that it does not hand on, it requests an admission.
"""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec

from django_bgtasks.db.postgres_batches import (
    END_PARAMETERS,
    ClaimSQL,
    end_params,
    end_sql,
    unless_locked,
)
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import fetch_by_index

# All parts see the rows as they were before, so the count of used slots includes those just freed.
# It is above the limit only if that has been lowered. A key that begins with a space is shared.
_FINISH = """
    WITH ended AS (
        {end} AND NOT has_dependants AND coalesce(limit_key, '') <> ''
        RETURNING id, limit_key AS key, CASE WHEN starts_with(limit_key, ' ')
            THEN ' ' || split_part(limit_key, ' ', 2) ELSE name END AS name
    ), freed AS (
        SELECT key, name, count(*) AS slots FROM ended GROUP BY key, name
    ), successors AS (
        SELECT ctid AS place, limit_key AS key, queue_name AS queue, is_claimed
        FROM bgtasks_task, LATERAL (
            SELECT coalesce({claim.where} AND NOT ({claim.stops}), false) AS is_claimed
        ) AS claimable WHERE ctid = ANY(ARRAY(
            SELECT successor.ctid FROM freed, LATERAL (
                SELECT ctid FROM bgtasks_task WHERE limit_key = key AND {is_blocked}
                ORDER BY claim_order, id LIMIT slots
            ) AS successor
            WHERE (
                SELECT count(*) FROM bgtasks_task WHERE limit_key = key AND {has_slot}
            ) <= (
                SELECT concurrency FROM bgtasks_limit
                WHERE name = freed.name AND rate_starts IS NULL
            )
        )) AND waiting_for = 'limit' AND (NOT {is_fair} OR is_claimed AND {has_no_rival})
            AND queue_name NOT IN (SELECT name FROM bgtasks_queue WHERE paused)
        FOR NO KEY UPDATE OF bgtasks_task SKIP LOCKED
    ), admitted AS (
        UPDATE bgtasks_task SET status = 'ready', {unblocked}
        WHERE ctid = ANY(ARRAY(SELECT place FROM successors WHERE NOT is_claimed))
    ), claimed AS (
        UPDATE bgtasks_task SET {claim.assignments}, {unblocked}
        WHERE ctid = ANY(ARRAY(SELECT place FROM successors WHERE is_claimed))
        RETURNING id, {is_fair} AS is_fair, json_build_array({columns}) AS task
    ), used_turns AS (
        DELETE FROM bgtasks_turn WHERE id = ANY(ARRAY(SELECT id FROM claimed WHERE is_fair))
    ), requested AS (
        INSERT INTO bgtasks_limit_nudge (name, key, due_at, is_reminder)
        SELECT max(name), key, {now}, false FROM (
            SELECT name, key, slots FROM freed UNION ALL SELECT NULL, key, -1 FROM successors
        ) AS change GROUP BY key HAVING sum(slots) > 0
        RETURNING id
    )
    SELECT json_build_array(
        ARRAY(SELECT id FROM ended), ARRAY(SELECT task FROM claimed),
        ARRAY(SELECT DISTINCT queue FROM successors WHERE NOT is_claimed),
        EXISTS (SELECT FROM requested)
    )::text"""


class Rules(NamedTuple):
    """The store's rules for ending, admitting and claiming tasks, as pieces of SQL."""

    # What is set in a task that has succeeded and, besides its status, in one that gets a slot.
    succeeded: str
    unblocked: str
    is_blocked: str
    has_slot: str
    # A fair task gets a slot only if its turn is certain, and it needs none in its queue.
    is_fair: str
    has_no_rival: str
    # Which tasks are claimed as they get a slot. The others become ready.
    claim: ClaimSQL
    now: str


class Finished(NamedTuple):
    """The tasks that were ended, and what became of their slots."""

    ids: list[int]
    # The claim's columns, for each successor that was claimed.
    claimed: list[list[Any]]
    ready_queues: list[str]
    needs_housekeeping: bool


@lru_cache(maxsize=4)
def routine(rules: Rules) -> Routine:
    columns = ", ".join(column for column, _ in rules.claim.columns)
    sql = _FINISH.format(end=end_sql(rules.succeeded), columns=columns, **rules._asdict())
    parameters = END_PARAMETERS | dict(rules.claim.parameters)
    return Routine("succeed_and_hand_on", sql, parameters, ["text"])


def finish(
    rules: Rules,
    tokens: Mapping[int, int],
    results: Mapping[int, str],
    claim_params: Mapping[str, object],
) -> Finished:
    """End the limited tasks that still have their claim's token."""
    params = {**end_params(tokens, results), **claim_params}
    fetch = partial(fetch_by_index, routine(rules).statement(), params)
    for (reply,) in unless_locked(fetch, len(tokens)):
        return Finished._make(msgspec.json.decode(reply))
    return Finished([], [], [], needs_housekeeping=False)
