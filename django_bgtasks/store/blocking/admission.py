"""Makes blocked tasks ready, as far as their `concurrency` and `rate` allow.

A ready or running task uses one of its key's slots. The slots are counted from the tasks' own rows,
under the lock of the task's `Limit`, whenever an admission request for the key is due.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from django_bgtasks.db import notify, queue_dialect
from django_bgtasks.db.sql import batches, delete_by_id, fetch, marks, tasks_by
from django_bgtasks.db.transactions import BATCH, for_update, transactional
from django_bgtasks.models import Limit
from django_bgtasks.store import transitions
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.blocking.limits import key_column

# Seconds until the next try at a task that another transaction has locked.
_LOCKED_DELAY = 0.25
_IS_BLOCKED = "status = 'waiting' AND waiting_for = 'limit' AND finished_at IS NULL"


class Allowance(NamedTuple):
    """How many tasks of one key may run at once, and how many may start in how long."""

    concurrency: int | None
    rate_starts: int | None
    rate_seconds: float | None


_ALLOWANCE = ", ".join(Allowance._fields)


def admit() -> int:
    """Answer a batch of admission requests by filling the free slots. Return how many requests."""
    names = {name for (name,) in fetch(_due_requests_sql("name"))}
    return sum(map(_admit, names))


@transactional
def _admit(name: str) -> int:
    allowance = _lock_allowance(name)
    # Read before the slots are counted, as any later change brings a request of its own.
    sql = _due_requests_sql(f"id, {key_column()}, {_ALLOWANCE}", "AND name = %s")
    if not (requests := fetch(sql, [name])):
        return 0
    keys = list({key for _, key, *_ in requests})
    old_reminders = _reminders_of(keys)
    delete_by_id("bgtasks_limit_nudge", [*(request[0] for request in requests), *old_reminders])
    # The newest enqueue knows best what the task's code says now.
    if declared := [request for request in requests if any(request[2:])]:
        allowance = _update_allowance(name, allowance, Allowance(*max(declared)[2:]))

    paused, maybe_resumed = _lock_paused()
    chosen, delays = _choose(allowance, keys, paused)
    admitted = _make_ready(chosen)
    locked = Counter(key for task_id, key in chosen.items() if task_id not in admitted)
    # A locked task keeps its place for one reminder. After that, those behind it go first.
    for key in locked.keys() & old_reminders.values():
        admitted |= _make_ready(_first_blocked(key, locked[key], paused, skip_locked=True))
    for key in {*locked, *_keys_blocked_in(maybe_resumed, keys)}:
        delays[key] = min(delays.get(key, _LOCKED_DELAY), _LOCKED_DELAY)
    limits.insert_requests(
        limits.Request(name, key, delay, is_reminder=True) for key, delay in delays.items()
    )
    queues = set(admitted.values())
    notify.wake([*queues, notify.HOUSEKEEPING] if delays else queues)
    return len(requests)


def _due_requests_sql(columns: str, condition: str = "") -> str:
    return f"""
        SELECT {columns} FROM bgtasks_limit_nudge
        WHERE due_at <= {queue_dialect().now_sql()} {condition} ORDER BY due_at LIMIT {BATCH}"""


def _reminders_of(keys: list[str]) -> dict[int, str]:
    """Return the key of each request that an earlier admission left for these keys, by id."""
    sql = f"""
        SELECT id, {key_column()} FROM bgtasks_limit_nudge
        WHERE is_reminder = %s AND {key_column()} IN ({marks(keys)})"""
    return dict(fetch(sql, [True, *keys]))


def _lock_allowance(name: str) -> Allowance:
    """Lock and read a task's limits. Only the holder of this lock admits tasks of that name."""
    sql = f"SELECT {_ALLOWANCE} FROM bgtasks_limit WHERE name = %s {for_update()}"
    if not (rows := fetch(sql, [name])):
        Limit.objects.bulk_create([Limit(name=name)], ignore_conflicts=True)
        rows = fetch(sql, [name])
    return Allowance(*rows[0])


def _update_allowance(name: str, old: Allowance, new: Allowance) -> Allowance:
    if new != old:
        Limit.objects.filter(name=name).update(**new._asdict())
        if any(old):
            # The task's other keys may have room now too.
            limits.request_for_blocked(name=name)
    return new


def _lock_paused() -> tuple[list[str], list[str]]:
    """Return the paused queues, and those of them that another transaction may be resuming.

    A resume that comes after this lock finds the tasks that this admission skips.
    """
    sql = "SELECT name FROM bgtasks_queue WHERE paused"
    paused = {name for (name,) in fetch(sql)}
    mine = {name for (name,) in fetch(f"{sql} {for_update(skip_locked=True)}")} if paused else ()
    return list(paused), list(paused.difference(mine))


def _keys_blocked_in(queues: list[str], keys: list[str]) -> list[str]:
    """Return those of `keys` that have a blocked task in one of `queues`."""
    if not queues:
        return []
    sql = f"""
        SELECT DISTINCT limit_key FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key IN ({marks(keys)}) AND {_IS_BLOCKED} AND queue_name IN ({marks(queues)})"""
    return [key for (key,) in fetch(sql, [*keys, *queues])]


def _choose(
    allowance: Allowance, keys: list[str], paused: list[str]
) -> tuple[dict[int, str], dict[str, float]]:
    """Return the key of each task to admit by id, and the seconds until a key's next look."""
    concurrency, rate_starts, period = allowance
    # Counted before the starts, so that a claim in between is counted twice rather than never.
    slots = _count_slots(keys)
    starts = {} if period is None else _recent_starts(keys, period)

    chosen, delays = {}, {}
    for key in keys:
        ready, running = slots[key, "ready"], slots[key, "running"]
        started, oldest_ends_in = starts.get(key, (0, period or 0.0))
        free_slots = concurrency - ready - running if concurrency else BATCH + 1
        free_starts = rate_starts - ready - started if rate_starts else BATCH
        if free_slots <= 0:
            continue
        room = max(0, min(free_slots, free_starts, BATCH))
        blocked = _first_blocked(key, room + 1, paused)
        chosen.update(dict.fromkeys(blocked[:room], key))
        # A task that frees its slot makes a request. A rate that frees a start needs a reminder.
        if len(blocked) > room and room < free_slots:
            delays[key] = 0.0 if room == BATCH else max(oldest_ends_in, 0.001)
    return chosen, delays


def _count_slots(keys: list[str]) -> Counter[tuple[str, str]]:
    """Count the ready and the running tasks, by key and status."""
    sql = f"""
        SELECT limit_key, status, COUNT(*) FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key IN ({marks(keys)}) AND status IN ('ready', 'running')
          AND finished_at IS NULL
        GROUP BY limit_key, status"""
    return Counter({(key, status): count for key, status, count in fetch(sql, keys)})


def _recent_starts(keys: list[str], period: float) -> dict[str, tuple[int, float]]:
    """Return how many starts count against each key, and the seconds that the oldest has left."""
    dialect, column = queue_dialect(), key_column()
    starts = f"FROM bgtasks_limit_start WHERE {column} IN ({marks(keys)})"
    old = fetch(f"SELECT id {starts} AND at <= {dialect.now_sql('%s')}", [*keys, -period])
    delete_by_id("bgtasks_limit_start", [start_id for (start_id,) in old])
    sql = f"SELECT {column}, COUNT(*), {dialect.until_sql('MIN(at)')} {starts} GROUP BY {column}"
    return {key: (count, float(oldest) + period) for key, count, oldest in fetch(sql, keys)}


def _first_blocked(
    key: str, count: int, paused: list[str], *, skip_locked: bool = False
) -> list[int]:
    # A task in a paused queue would take up a slot that a task in another queue could use.
    not_paused = f"AND queue_name NOT IN ({marks(paused)})" if paused else ""
    sql = f"""
        SELECT id FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key = %s AND {_IS_BLOCKED} {not_paused}
        ORDER BY claim_order, id LIMIT %s {for_update(skip_locked=True) if skip_locked else ""}"""
    return [task_id for (task_id,) in fetch(sql, [key, *paused, count])]


def _make_ready(ids: Iterable[int]) -> dict[int, str]:
    return {pk: queue for batch in batches(ids) for pk, queue in transitions.admit(batch).items()}
