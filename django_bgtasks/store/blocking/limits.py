"""Writes what `admission` needs to apply `concurrency` and `rate`: requests, and recent starts.

A limit applies to each key apart. The key is the limit's name, plus the call's own limit key if it
has one. A limit has its task's name, or else a space and its `limit_name`: no task's name begins
with a space. Callers and workers only insert these rows, so they never wait for each other.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple

import msgspec

from django_bgtasks.db import notify, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import batches, delete_by_id, execute, fetch, id_list, marks
from django_bgtasks.db.transactions import BATCH
from django_bgtasks.models import Limit, LimitStart, Task
from django_bgtasks.scheduling.durations import Rate
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.calls import Call, EnqueueOptions

# The subquery keeps PostgreSQL from the index of all waiting tasks, which it would read in full for
# each key whenever its statistics are older than those tasks.
IS_BLOCKED = "status = (SELECT 'waiting') AND waiting_for = 'limit' AND finished_at IS NULL"
# No other status sorts between these. Given IN, PostgreSQL may read all of a key's blocked tasks.
HAS_SLOT = "status BETWEEN 'ready' AND 'running' AND finished_at IS NULL"


class Allowance(NamedTuple):
    """How many tasks of one key may run at once, and how many may start in how long."""

    concurrency: int | None = None
    rate_starts: int | None = None
    rate_seconds: float | None = None
    more_rates: str | None = None

    @property
    def rates(self) -> list[Rate]:
        """All of its rates, of which the first has the longest period."""
        if self.rate_starts is None or self.rate_seconds is None:
            return []
        more = msgspec.json.decode(self.more_rates or "[]", type=list[Rate])
        return [Rate(self.rate_starts, self.rate_seconds), *more]


class Request(NamedTuple):
    """The values of an `AdmissionRequest` row that is about to be inserted."""

    name: str
    key: str
    due_in: float = 0.0
    is_reminder: bool = False
    # What an enqueue has read from the task's code.
    declared: Allowance = Allowance()


def name_of(key: str, task_name: str) -> str:
    """Return the name of the limit that a task's key belongs to."""
    return f" {key.split(' ')[1]}" if key.startswith(" ") else task_name


def key_of(call: Call) -> str:
    """Return the key that a call's limits apply to."""
    options = call.options
    name = options.name if options.limit_name is None else f" {options.limit_name}"
    return storable_key(name if call.limit_key is None else f"{name} {call.limit_key}")


def storable_key(key: str) -> str:
    """Make a key short and safe enough to store, and keep it distinct."""
    if len(key) <= 255 and key.isprintable():
        return key
    digest = sha256(key.encode(errors="surrogatepass")).hexdigest()
    return f"{storable(key[:180], 180)[:180]}…{digest}"


def key_column() -> str:
    """Return the name of the column `key` for raw SQL. It is a reserved word on MySQL."""
    return queue_connection().ops.quote_name("key")


def declare(calls: Collection[Call]) -> None:
    """Request admission for new calls, stating their tasks' limits."""
    keys = [key_of(call) if call.options.is_limited else None for call in calls]
    by_key = {key: call.options for key, call in zip(keys, calls, strict=True) if key is not None}
    insert_requests(
        Request(name_of(key, options.name), key, declared=_allowance_of(options))
        for key, options in by_key.items()
    )


def _allowance_of(options: EnqueueOptions) -> Allowance:
    starts, seconds = options.rate or (None, None)
    more_rates = msgspec.json.encode(options.more_rates).decode() if options.more_rates else None
    return Allowance(options.concurrency, starts, seconds, more_rates)


def request_admission(names_by_key: Mapping[str, str]) -> None:
    """Have these keys looked at, as a task of each has become blocked or has freed its slot."""
    if names_by_key:
        insert_requests(Request(name_of(key, name), key) for key, name in names_by_key.items())
        notify.wake([notify.HOUSEKEEPING])


def request_for_blocked(**filters: object) -> None:
    """Request admission for all matching tasks that a limit blocks. This reads each of them."""
    blocked = Task.rows.filter(status=Status.WAITING, waiting_for=WaitingFor.LIMIT, **filters)
    keys = blocked.values_list("limit_key", "name").distinct()
    request_admission({key: name for key, name in keys if key})


def insert_requests(requests: Iterable[Request]) -> None:
    columns = f"name, {key_column()}, due_at, is_reminder, {', '.join(Allowance._fields)}"
    row = f"(%s, %s, {queue_dialect().now_sql('%s')}, %s, {marks(Allowance._fields)})"
    for batch in batches(requests):
        values = ", ".join([row] * len(batch))
        params = [value for request in batch for value in (*request[:-1], *request.declared)]
        execute(f"INSERT INTO bgtasks_limit_nudge ({columns}) VALUES {values}", params)


def log_starts(claimed_ids: Collection[int], margin: float) -> None:
    """Count claimed tasks against their rates, as if each began in `margin` seconds from now."""
    if not claimed_ids:
        return
    ids_by_name = defaultdict(list)
    sql = f"SELECT id, limit_key, name FROM bgtasks_task WHERE id IN ({id_list(claimed_ids)})"
    for task_id, key, task_name in fetch(sql):
        ids_by_name[name_of(key, task_name)].append(task_id)
    for name, ids in ids_by_name.items():
        sql = f"""
            INSERT INTO bgtasks_limit_start (name, {key_column()}, task_id, claim, at)
            SELECT bgtasks_limit.name, limit_key, id, claim, {queue_dialect().now_sql("%s")}
            FROM bgtasks_task JOIN bgtasks_limit ON bgtasks_limit.name = %s
            WHERE id IN ({id_list(ids)}) AND rate_starts IS NOT NULL"""
        execute(sql, [margin, name])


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
