"""Records limited tasks' successes and hands their slots on, with one PostgreSQL statement.

It is only a faster way to do what admission would. It needs no lock on the limit, as it never adds
to the slots that are in use. For any slot that it does not hand on, it requests an admission.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec
from django.db import OperationalError

from django_bgtasks.db import errors, notify
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import fetch_by_index, id_list

# All parts see the rows as they were before, so the count of used slots includes those just freed.
# It is above the limit only if that has been lowered. A key that begins with a space is shared.
_FINISH = """
    WITH ended AS (
        UPDATE bgtasks_task SET {succeeded}, encoded_result = %(results)s::jsonb ->> id::text
        WHERE id = ANY((SELECT %(ids)s::bigint[])::bigint[])
            AND claim = (%(tokens)s::bigint[])[width_bucket(id, %(ids)s::bigint[])]
            AND NOT has_dependants AND coalesce(limit_key, '') <> ''
        RETURNING id, limit_key AS key, CASE WHEN starts_with(limit_key, ' ')
            THEN ' ' || split_part(limit_key, ' ', 2) ELSE name END AS name
    ), freed AS (
        SELECT key, name, count(*) AS slots FROM ended GROUP BY key, name
    ), admitted AS (
        UPDATE bgtasks_task SET {admitted} WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM bgtasks_task WHERE ctid = ANY(ARRAY(
                SELECT heir.ctid FROM freed, LATERAL (
                    SELECT ctid FROM bgtasks_task WHERE limit_key = key AND {is_blocked}
                    ORDER BY claim_order, id LIMIT slots
                ) AS heir
                WHERE (
                    SELECT count(*) FROM bgtasks_task WHERE limit_key = key AND {has_slot}
                ) <= (
                    SELECT concurrency FROM bgtasks_limit
                    WHERE name = freed.name AND rate_starts IS NULL
                )
            )) AND waiting_for = 'limit' AND {may_inherit}
                AND queue_name NOT IN (SELECT name FROM bgtasks_queue WHERE paused)
            FOR NO KEY UPDATE SKIP LOCKED
        )) RETURNING limit_key AS key, queue_name
    ), requested AS (
        INSERT INTO bgtasks_limit_nudge (name, key, due_at, is_reminder)
        SELECT max(name), key, {now}, false FROM (
            SELECT name, key, slots FROM freed UNION ALL SELECT NULL, key, -1 FROM admitted
        ) AS change GROUP BY key HAVING sum(slots) > 0
        RETURNING id
    )
    SELECT ARRAY(SELECT id FROM ended), ARRAY(SELECT DISTINCT queue_name::text FROM admitted),
        EXISTS (SELECT FROM requested)"""
# As in `postgres_batches.finish`, a task that stays locked makes the statement give up.
_GIVE_UP_SOON = {"lock_timeout": "20ms"}


class Rules(NamedTuple):
    """The store's rules for ending and admitting tasks, as pieces of SQL."""

    # What is set in a task that has succeeded, and in one that is admitted.
    succeeded: str
    admitted: str
    is_blocked: str
    has_slot: str
    # Which blocked tasks may be given a slot because they come first.
    may_inherit: str
    now: str


@lru_cache(maxsize=4)
def routine(rules: Rules) -> Routine:
    parameters = {"ids": "bigint[]", "tokens": "bigint[]", "results": "jsonb"}
    return Routine(_FINISH.format_map(rules._asdict()), parameters, ["bigint[]", "text[]", "bool"])


def finish(
    rules: Rules, tokens: Mapping[int, int], results: Mapping[int, str]
) -> tuple[list[int], list[str]]:
    """End the limited tasks that have their claim's token. Return their ids, and whom to notify."""
    ids = sorted(tokens)
    params = {
        "ids": f"{{{id_list(ids)}}}",
        "tokens": f"{{{id_list(tokens[task_id] for task_id in ids)}}}",
        "results": msgspec.json.encode(results).decode(),
    }
    sql = routine(rules).statement()
    try:
        [(ended, queues, has_requests)] = fetch_by_index(sql, params, _GIVE_UP_SOON)
    except OperationalError as error:
        if not errors.is_lock_timeout(error):
            raise
        return [], []
    return ended, [*queues, notify.HOUSEKEEPING] if has_requests else queues
