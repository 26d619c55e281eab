"""Finds the rows of Celery's tasks by Celery's ids, which are their `ref`, and rewrites them."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from django_bgtasks.db import clock, queue_dialect
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import fetch, marks
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Task
from django_bgtasks.store import inserts
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import Call


class Row(NamedTuple):
    """Holds the columns of a task from which its state in Celery follows."""

    id: int
    ref: str
    status: str
    error_type: str | None
    # These three are None until it has ended.
    terms: str | None
    encoded_result: str | None
    finished_at: datetime | None
    # When its latest run began, or may begin. What was stored before then is of an earlier run.
    since: datetime


def latest(celery_ids: Collection[str]) -> dict[str, Row]:
    """Return the newest row of each id that has one. A task that replaces another takes its id."""
    utc_sql = queue_dialect().utc_sql
    # Celery asks for the parts of a group one by one, and the ORM would take five times as long.
    sql = f"""
        SELECT id, ref, status, error_type, CASE WHEN finished_at IS NOT NULL THEN terms END,
            encoded_result, {utc_sql("finished_at")},
            {utc_sql("run_after")}, {utc_sql("coalesce(started_at, created_at)")}
        FROM bgtasks_task WHERE ref IN ({marks(celery_ids)}) AND terms IS NOT NULL"""
    found = {}
    for *columns, finished_at, due_at, began_at in sorted(fetch(sql, list(celery_ids))):
        since = clock.from_database(began_at if finished_at else due_at)
        row = Row._make([*columns, finished_at and clock.from_database(finished_at), since])
        found[row.ref] = row
    return found


@transactional
def rewrite(attempt: Attempt, call: Call) -> None:
    """Make a running task's next attempt that of `call`, if its claim still holds."""
    options = call.options
    expires, columns = options.expires, inserts.template_of(options).all_columns
    changed = Task.rows.filter(pk=attempt.id, claim=attempt.claim.token).update(
        payload=call.payload,
        terms=options.stored.encode(),
        ref=options.ref,
        queue_name=options.queue_name,
        priority=options.priority,
        claim_order=columns["claim_order"],
        expires_at=Now(expires) if isinstance(expires, float) else expires,
        limit_key=inserts.keys_of(call)["limit_key"],
        never_prefetch=options.rate is not None,
    )
    if changed and options.is_limited:
        limits.declare([call])
