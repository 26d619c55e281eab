"""Records successes and frees their dependants, in one round trip to PostgreSQL.

It is only a faster way to do what housekeeping would. It frees a task only if it has locked all
of that task's unmet edges, and has housekeeping check every other edge.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

from django_bgtasks.db import postgres
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.postgres_batches import END_PARAMETERS, end_params, end_sql, unless_locked
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import id_list
from django_bgtasks.db.transactions import transaction

# An edge becomes pending only under its parent's lock. So the statement that follows this one,
# with a newer snapshot, sees all such edges.
_LOCK = "SELECT FROM bgtasks_task WHERE id IN ({ids}) FOR NO KEY UPDATE"
_FINISH = """
    WITH ended AS (
        {end} AND limit_key IS NULL RETURNING id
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
    sql = _FINISH.format(end=end_sql(rules.succeeded), **rules._asdict())
    returns = ["bigint[]", "text[]", "bigint", "boolean"]
    return Routine("succeed_and_free", sql, END_PARAMETERS, returns)


def finish(rules: Rules, tokens: Mapping[int, int], results: Mapping[int, str]) -> Finished:
    """End the tasks that have no limit and still have their claim's token."""
    statements = [_LOCK.format(ids=id_list(sorted(tokens))), routine(rules).statement()]
    params, db = end_params(tokens, results), queue_connection()

    def fetch(tuning: postgres.Tuning) -> list[Any]:
        # On a worker's connection, statements that are sent together are one transaction.
        with nullcontext() if postgres.is_tuned(db) else transaction(), db.cursor() as cursor:
            postgres.execute_together(cursor, [*postgres.set_local(tuning), *statements], params)
            return list(cursor.fetchall())

    for row in unless_locked(fetch, len(tokens)):
        return Finished._make(row)
    return Finished([], [], 0, needs_housekeeping=False)
