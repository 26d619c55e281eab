"""Writes what `admission` needs to apply `concurrency` and `rate`: requests, and recent starts.

A limit applies to each key apart. The key is the task's name, plus the call's own limit key if it
has one. Callers and workers only insert these rows, so they never wait for each other.
"""

from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from itertools import chain
from typing import NamedTuple

from django_bgtasks.db import notify, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import batches, delete_by_id, execute, id_list
from django_bgtasks.db.transactions import BATCH
from django_bgtasks.models import Limit, LimitStart, Task
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.calls import Call


class Request(NamedTuple):
    """The values of an `AdmissionRequest` row that is about to be inserted."""

    name: str
    key: str
    due_in: float = 0.0
    is_reminder: bool = False
    concurrency: int | None = None
    rate_starts: int | None = None
    rate_seconds: float | None = None


def key_of(call: Call) -> str:
    """Return the key that a call's limits apply to, made short and safe enough to store."""
    key = call.options.name if call.limit_key is None else f"{call.options.name} {call.limit_key}"
    if len(key) <= 255 and key.isprintable():
        return key
    digest = sha256(key.encode(errors="surrogatepass")).hexdigest()
    return f"{storable(key[:180], 180)[:180]}…{digest}"


def key_column() -> str:
    """Return the name of the column `key` for raw SQL. It is a reserved word on MySQL."""
    return queue_connection().ops.quote_name("key")


def declare(calls: Collection[Call]) -> list[str | None]:
    """Request admission for new calls, stating their tasks' limits. Return each call's key."""
    keys = [key_of(call) if call.options.is_limited else None for call in calls]
    by_key = {key: call.options for key, call in zip(keys, calls, strict=True) if key is not None}
    insert_requests(
        Request(options.name, key, 0.0, False, options.concurrency, *(options.rate or ()))
        for key, options in by_key.items()
    )
    return keys


def request_admission(names_by_key: Mapping[str, str]) -> None:
    """Have these keys looked at, as a task of each has become blocked or has freed its slot."""
    if names_by_key:
        insert_requests(Request(name, key) for key, name in names_by_key.items())
        notify.wake([notify.HOUSEKEEPING])


def request_for_blocked(**filters: object) -> None:
    """Request admission for all matching tasks that a limit blocks. This reads each of them."""
    blocked = Task.rows.filter(status=Status.WAITING, waiting_for=WaitingFor.LIMIT, **filters)
    keys = blocked.values_list("limit_key", "name").distinct()
    request_admission({key: name for key, name in keys if key})


def insert_requests(requests: Iterable[Request]) -> None:
    columns = f"name, {key_column()}, due_at, {', '.join(Request._fields[3:])}"
    row = f"(%s, %s, {queue_dialect().now_sql('%s')}, %s, %s, %s, %s)"
    for batch in batches(requests):
        values = ", ".join([row] * len(batch))
        execute(f"INSERT INTO bgtasks_limit_nudge ({columns}) VALUES {values}", [*chain(*batch)])


def log_starts(claimed_ids: Collection[int], margin: float) -> None:
    """Count claimed tasks against their rates, as if each began in `margin` seconds from now."""
    if not claimed_ids:
        return
    sql = f"""
        INSERT INTO bgtasks_limit_start (name, {key_column()}, task_id, claim, at)
        SELECT task.name, limit_key, id, claim, {queue_dialect().now_sql("%s")}
        FROM bgtasks_task AS task JOIN bgtasks_limit ON bgtasks_limit.name = task.name
        WHERE id IN ({id_list(claimed_ids)}) AND rate_starts IS NOT NULL"""
    execute(sql, [margin])


def refund_start(key: str | None, task_id: int, token: int | None) -> None:
    """Stop counting a task against its rate, if it has one, as it was claimed but never began."""
    if key is not None and token is not None:
        starts = LimitStart.objects.filter(key=key, task_id=task_id, claim=token)
        delete_by_id("bgtasks_limit_start", list(starts.values_list("pk", flat=True)))


def forget_old_starts() -> None:
    """Delete the starts that no longer count. Admission does so only for the keys in use."""
    for name, seconds in Limit.objects.values_list("name", "rate_seconds"):
        old = LimitStart.objects.filter(name=name, at__lt=Now(-(seconds or 0.0)))
        delete_by_id("bgtasks_limit_start", list(old.values_list("pk", flat=True)[: 20 * BATCH]))
