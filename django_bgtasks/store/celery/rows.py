"""Finds the rows of Celery's tasks by Celery's ids, which are their `ref`, and rewrites them."""

from collections.abc import Collection

from django_bgtasks.db.fields import Now
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Task
from django_bgtasks.store import inserts
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import Call


def latest(celery_ids: Collection[str], *columns: str) -> dict[str, Task]:
    """Return the newest row of each id that has one. A task that replaces another takes its id."""
    found = Task.rows.filter(ref__in=celery_ids, terms__isnull=False).only("ref", *columns)
    return {str(row.ref): row for row in sorted(found, key=lambda row: row.pk)}


@transactional
def rewrite(attempt: Attempt, call: Call) -> None:
    """Make a running task's next attempt that of `call`, if its claim still holds."""
    options = call.options
    expires = options.expires
    changed = Task.rows.filter(pk=attempt.id, claim=attempt.claim.token).update(
        payload=call.payload,
        terms=options.stored.encode(),
        ref=options.ref,
        queue_name=options.queue_name,
        priority=options.priority,
        claim_order=-options.priority,
        expires_at=Now(expires) if isinstance(expires, float) else expires,
        limit_key=inserts.keys_of(call)["limit_key"],
        never_prefetch=options.is_limited,
    )
    if changed and options.is_limited:
        limits.declare([call])
