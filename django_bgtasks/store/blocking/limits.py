"""What `concurrency` and `rate` keep a record of: keys that need a look, and recent starts.

Callers and workers only insert these rows, so they never wait for each other.
"""

from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from django_bgtasks.db import deleting, notify
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.clock import now_sql
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import batches, execute, id_list
from django_bgtasks.db.transactions import BATCH
from django_bgtasks.models import Limit, LimitStart, Task
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.calls import Call

if TYPE_CHECKING:
    from django_bgtasks.store.transitions import Locked


class Nudge(NamedTuple):
    name: str
    key: str
    due_in: float = 0.0
    is_reminder: bool = False
    concurrency: int | None = None
    rate_starts: int | None = None
    rate_seconds: float | None = None


def key_of(call: Call) -> str:
    key = call.options.name if call.limit_key is None else f"{call.options.name} {call.limit_key}"
    if len(key) <= 255 and key.isprintable():
        return key
    digest = sha256(key.encode(errors="surrogatepass")).hexdigest()
    return f"{storable(key[:180], 180)[:180]}…{digest}"


def declare(calls: Collection[Call]) -> list[str | None]:
    """Nudge each key of `calls`, stating its task's limits. Return the key of each call."""
    keys = [key_of(call) if call.options.is_limited else None for call in calls]
    plans = {key: call.options for key, call in zip(keys, calls, strict=True) if key is not None}
    insert_nudges(
        Nudge(options.name, key, 0.0, False, options.concurrency, *(options.rate or ()))
        for key, options in plans.items()
    )
    return keys


def nudge(names_by_key: Mapping[str, str]) -> None:
    """Say that a task began to wait for each key, or gave up its slot."""
    if names_by_key:
        insert_nudges(Nudge(name, key) for key, name in names_by_key.items())
        notify.wake([notify.HOUSEKEEPING])


def nudge_held(**which: object) -> None:
    """Nudge the key of every such task that a limit holds. It reads them all, so it is rare."""
    held = Task.rows.filter(status=Status.WAITING, waiting_for=WaitingFor.LIMIT, **which)
    nudge({key: name for key, name in held.values_list("limit_key", "name").distinct() if key})


def insert_nudges(nudges: Iterable[Nudge]) -> None:
    db = queue_connection()
    columns = f"name, {db.ops.quote_name('key')}, due_at, {', '.join(Nudge._fields[3:])}"
    row = f"(%s, %s, {now_sql(db.vendor, '%s')}, %s, %s, %s, %s)"
    for batch in batches(nudges):
        values = ", ".join([row] * len(batch))
        execute(f"INSERT INTO bgtasks_limit_nudge ({columns}) VALUES {values}", [*chain(*batch)])


def log_starts(claimed_ids: Collection[int], margin: float) -> None:
    """Count starts against their rates. Each task must begin within `margin` seconds, or not."""
    if not claimed_ids:
        return
    db = queue_connection()
    execute(
        f"""
        INSERT INTO bgtasks_limit_start (name, {db.ops.quote_name("key")}, task_id, claim, at)
        SELECT task.name, limit_key, id, claim, {now_sql(db.vendor, "%s")}
        FROM bgtasks_task AS task JOIN bgtasks_limit ON bgtasks_limit.name = task.name
        WHERE id IN ({id_list(claimed_ids)}) AND rate_starts IS NOT NULL""",
        [margin],
    )


def refund_starts(unbegun: "Iterable[Locked]") -> None:
    """Take back the starts of locked tasks that were claimed, but never began."""
    for row in unbegun:
        if row.limit_key is not None and row.claim is not None:
            starts = LimitStart.objects.filter(key=row.limit_key, task_id=row.id, claim=row.claim)
            deleting.by_id("bgtasks_limit_start", list(starts.values_list("pk", flat=True)))


def forget_old_starts() -> None:
    """Admission does this for the keys that it looks at. This is for keys that went quiet."""
    for name, seconds in Limit.objects.values_list("name", "rate_seconds"):
        old = LimitStart.objects.filter(name=name, at__lt=Now(-(seconds or 0.0)))
        deleting.by_id("bgtasks_limit_start", list(old.values_list("pk", flat=True)[: 20 * BATCH]))
