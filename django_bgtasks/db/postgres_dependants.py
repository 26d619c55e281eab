"""Records successes and frees their dependants, in one round trip to PostgreSQL.

It is only a faster way to do what housekeeping would. It frees a task only if it has locked all
of that task's unmet edges, and has housekeeping check every other edge.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

import msgspec
from django.db import OperationalError

from django_bgtasks.db import errors, postgres
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import id_list
from django_bgtasks.db.transactions import transaction

# An edge becomes pending only under its parent's lock. So the statement that follows this one,
# with a newer snapshot, sees all such edges.
_LOCK = "SELECT FROM bgtasks_task WHERE id IN ({ids}) FOR NO KEY UPDATE"
_FINISH = """
    WITH ended AS (
        UPDATE bgtasks_task SET {succeeded}, encoded_result = %(results)s::jsonb ->> id::text
        WHERE id = ANY((SELECT %(ids)s::bigint[])::bigint[]) AND limit_key IS NULL
            AND claim = (%(tokens)s::bigint[])[width_bucket(id, %(ids)s::bigint[])]
        RETURNING id
    ), edges AS (
        SELECT edge.* FROM ended, LATERAL (
            SELECT id, task_id FROM bgtasks_dependency
            WHERE parent_id = ended.id AND state = 'pending' FOR NO KEY UPDATE SKIP LOCKED
        ) AS edge
    ), freed AS (
        UPDATE bgtasks_task SET {freed} WHERE id = ANY(ARRAY(
            SELECT id FROM bgtasks_task WHERE id = ANY(ARRAY(
                SELECT task_id FROM (
                    SELECT task_id, count(*) AS met FROM edges GROUP BY task_id
                ) AS dependant WHERE (
                    SELECT 1 FROM bgtasks_dependency
                    WHERE task_id = dependant.task_id AND state IN ('pending', 'unchecked')
                    OFFSET met LIMIT 1
                ) IS NULL
            )) AND {may_be_freed} FOR NO KEY UPDATE SKIP LOCKED
        )) RETURNING id, queue_name
    ), marked AS (
        UPDATE bgtasks_dependency
        SET state = CASE WHEN task_id IN (SELECT id FROM freed) THEN 'met' ELSE 'unchecked' END
        WHERE id = ANY(ARRAY(SELECT id FROM edges)) RETURNING state
    ), reminded AS (
        INSERT INTO bgtasks_dependency (task_id, parent_id, state)
        SELECT {reminder}, id, 'unchecked' FROM ended WHERE (
            SELECT 1 FROM bgtasks_dependency
            WHERE parent_id = ended.id AND state = 'pending' AND id NOT IN (SELECT id FROM edges)
            LIMIT 1
        ) IS NOT NULL RETURNING id
    )
    SELECT ARRAY(SELECT id FROM ended), ARRAY(SELECT DISTINCT queue_name::text FROM freed),
        (SELECT count(*) FROM freed),
        EXISTS (SELECT FROM marked WHERE state <> 'met') OR EXISTS (SELECT FROM reminded)"""
# As in `postgres_batches.finish`, a task that stays locked makes the statement give up.
_GIVE_UP_SOON = postgres.set_local({"lock_timeout": "20ms"})


class Rules(NamedTuple):
    """The store's rules for ending tasks and freeing their dependants, as pieces of SQL."""

    # What is set in a task that has succeeded, and in one that is freed.
    succeeded: str
    freed: str
    # Which tasks wait for their parents and for nothing else.
    may_be_freed: str
    # The `task_id` of the row that stands in for edges which others have locked.
    reminder: int


class Finished(NamedTuple):
    """The tasks that were ended, and what became of their dependants."""

    ids: list[int]
    ready_queues: list[str]
    freed_count: int
    needs_housekeeping: bool


@lru_cache(maxsize=4)
def routine(rules: Rules) -> Routine:
    parameters = {"ids": "bigint[]", "tokens": "bigint[]", "results": "jsonb"}
    returns = ["bigint[]", "text[]", "bigint", "boolean"]
    return Routine(_FINISH.format_map(rules._asdict()), parameters, returns)


def finish(rules: Rules, tokens: Mapping[int, int], results: Mapping[int, str]) -> Finished:
    """End the tasks that have no limit and still have their claim's token."""
    ids = sorted(tokens)
    params = {
        "ids": f"{{{id_list(ids)}}}",
        "tokens": f"{{{id_list(tokens[task_id] for task_id in ids)}}}",
        "results": msgspec.json.encode(results).decode(),
    }
    statements = [*_GIVE_UP_SOON, _LOCK.format(ids=id_list(ids)), routine(rules).statement()]
    db = queue_connection()
    try:
        # On a worker's connection, statements that are sent together are one transaction.
        with nullcontext() if postgres.is_tuned(db) else transaction(), db.cursor() as cursor:
            postgres.execute_together(cursor, statements, params)
            return Finished._make(cursor.fetchone())
    except OperationalError as error:
        if not errors.is_lock_timeout(error):
            raise
        return Finished([], [], 0, needs_housekeeping=False)
