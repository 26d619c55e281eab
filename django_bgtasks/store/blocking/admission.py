"""Letting held tasks into the ready index, as far as their `concurrency` and `rate` allow."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from django_bgtasks.db import deleting, notify
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.clock import now_sql, until_sql
from django_bgtasks.db.sql import batches, execute, fetch, for_update, id_list, marks, tasks_by
from django_bgtasks.db.transactions import BATCH, transactional
from django_bgtasks.models import Limit
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.blocking.limits import Nudge

# When to come back to a task that another transaction has locked.
_LOCKED_DELAY = 0.25
_HELD = "status = 'waiting' AND waiting_for = 'limit' AND finished_at IS NULL"


class Allowance(NamedTuple):
    concurrency: int | None
    rate_starts: int | None
    rate_seconds: float | None


_ALLOWANCE = ", ".join(Allowance._fields)


def admit() -> int:
    """Fill the free slots of a batch of nudged keys. Return how many nudges that answered."""
    names = {name for (name,) in fetch(f"SELECT name {_due_nudges()}")}
    return sum(map(_admit, names))


@transactional
def _admit(name: str) -> int:
    allowance = _lock_allowance(name)
    # Read before counting: what happens after this brings a nudge of its own.
    nudges = fetch(f"SELECT id, {_key()}, {_ALLOWANCE} {_due_nudges('AND name = %s')}", [name])
    if not nudges:
        return 0
    keys = list({key for _, key, *_ in nudges})
    earlier = _reminders_of(keys)
    deleting.by_id("bgtasks_limit_nudge", [*(nudge[0] for nudge in nudges), *earlier])
    if stated := [nudge for nudge in nudges if any(nudge[2:])]:
        allowance = _restate(name, allowance, Allowance(*max(stated)[2:]))

    paused, resuming = _lock_paused()
    chosen, reminders = _choose(allowance, keys, paused)
    admitted = _make_ready(chosen)
    locked = Counter(key for task_id, key in chosen.items() if task_id not in admitted)
    # A locked task keeps its turn until the second look. Then those behind it go first.
    for key in locked.keys() & earlier.values():
        admitted |= _make_ready(_first_held(key, locked[key], paused, skip_locked=True))
    for key in {*locked, *_held_in(resuming, keys)}:
        reminders[key] = min(reminders.get(key, _LOCKED_DELAY), _LOCKED_DELAY)
    queues = set(admitted.values())
    limits.insert_nudges(Nudge(name, key, delay, True) for key, delay in reminders.items())
    notify.wake([*queues, notify.HOUSEKEEPING] if reminders else queues)
    return len(nudges)


def _lock_allowance(name: str) -> Allowance:
    """Whoever holds this lock is the only one to admit tasks of this name."""
    sql = f"SELECT {_ALLOWANCE} FROM bgtasks_limit WHERE name = %s {for_update()}"
    if not (rows := fetch(sql, [name])):
        Limit.objects.bulk_create([Limit(name=name)], ignore_conflicts=True)
        rows = fetch(sql, [name])
    return Allowance(*rows[0])


def _restate(name: str, old: Allowance, new: Allowance) -> Allowance:
    if new != old:
        Limit.objects.filter(name=name).update(**new._asdict())
        if any(old):
            limits.nudge_held(name=name)
    return new


def _lock_paused() -> tuple[list[str], list[str]]:
    """Return the paused queues, and those of them that another transaction may be resuming.

    A resume that comes after the lock finds the tasks that this admission passes over.
    """
    sql = "SELECT name FROM bgtasks_queue WHERE paused"
    paused = {name for (name,) in fetch(sql)}
    mine = {name for (name,) in fetch(f"{sql} {for_update(skip_locked=True)}")} if paused else ()
    return list(paused), list(paused.difference(mine))


def _held_in(queues: list[str], keys: list[str]) -> list[str]:
    """Return the keys that hold a task in one of `queues`."""
    if not queues:
        return []
    sql = f"""
        SELECT DISTINCT limit_key FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key IN ({marks(keys)}) AND {_HELD} AND queue_name IN ({marks(queues)})"""
    return [key for (key,) in fetch(sql, [*keys, *queues])]


def _choose(
    allowance: Allowance, keys: list[str], paused: list[str]
) -> tuple[dict[int, str], dict[str, float]]:
    """Return the tasks to admit with their keys, and when to look at a key again."""
    concurrency, rate_starts, period = allowance
    # Counted before the starts, so that a claim in between is counted twice rather than never.
    slots = _count_slots(keys)
    window = {} if period is None else _recent_starts(keys, period)

    chosen, reminders = {}, {}
    for key in keys:
        ready, running = slots[key, "ready"], slots[key, "running"]
        started, oldest_ends_in = window.get(key, (0, period or 0.0))
        free_slots = concurrency - ready - running if concurrency else BATCH + 1
        free_starts = rate_starts - ready - started if rate_starts else BATCH
        if free_slots <= 0:
            continue
        room = max(0, min(free_slots, free_starts, BATCH))
        held = _first_held(key, room + 1, paused)
        chosen.update(dict.fromkeys(held[:room], key))
        # A task that gives up its slot nudges the key. The passing of time does not.
        if len(held) > room and room < free_slots:
            reminders[key] = 0.0 if room == BATCH else max(oldest_ends_in, 0.001)
    return chosen, reminders


def _count_slots(keys: list[str]) -> Counter[tuple[str, str]]:
    sql = f"""
        SELECT limit_key, status, COUNT(*) FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key IN ({marks(keys)}) AND status IN ('ready', 'running')
          AND finished_at IS NULL
        GROUP BY limit_key, status"""
    return Counter({(key, status): count for key, status, count in fetch(sql, keys)})


def _recent_starts(keys: list[str], period: float) -> dict[str, tuple[int, float]]:
    """Return how many starts count against each key, and in how long the oldest ceases to."""
    vendor = queue_connection().vendor
    starts = f"FROM bgtasks_limit_start WHERE {_key()} IN ({marks(keys)})"
    old = fetch(f"SELECT id {starts} AND at <= {now_sql(vendor, '%s')}", [*keys, -period])
    deleting.by_id("bgtasks_limit_start", [start_id for (start_id,) in old])
    sql = f"SELECT {_key()}, COUNT(*), {until_sql(vendor, 'MIN(at)')} {starts} GROUP BY {_key()}"
    return {key: (count, float(oldest) + period) for key, count, oldest in fetch(sql, keys)}


def _first_held(key: str, count: int, paused: list[str], *, skip_locked: bool = False) -> list[int]:
    # A task in a paused queue would sit on a slot that another queue's task could use.
    not_paused = f"AND queue_name NOT IN ({marks(paused)})" if paused else ""
    sql = f"""
        SELECT id FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key = %s AND {_HELD} {not_paused}
        ORDER BY claim_order, id LIMIT %s {for_update(skip_locked=True) if skip_locked else ""}"""
    return [task_id for (task_id,) in fetch(sql, [key, *paused, count])]


def _make_ready(ids: Iterable[int]) -> dict[int, str]:
    """Return the queue of each task that was still held, and that nobody had locked."""
    admitted = {}
    for batch in batches(ids):
        # By id alone, so that no planner goes through all the waiting tasks instead.
        rows = fetch(f"""
            SELECT id, queue_name, waiting_for FROM {tasks_by("PRIMARY")}
            WHERE id IN ({id_list(batch)}) {for_update(skip_locked=True)}""")
        if held := {pk: queue for pk, queue, waiting_for in rows if waiting_for == "limit"}:
            execute(f"""
                UPDATE bgtasks_task SET status = 'ready', waiting_for = NULL,
                    run_after = {now_sql(queue_connection().vendor)}
                WHERE id IN ({id_list(held)})""")
            admitted.update(held)
    return admitted


def _reminders_of(keys: list[str]) -> dict[int, str]:
    sql = f"""
        SELECT id, {_key()} FROM bgtasks_limit_nudge
        WHERE is_reminder = %s AND {_key()} IN ({marks(keys)})"""
    return dict(fetch(sql, [True, *keys]))


def _due_nudges(condition: str = "") -> str:
    now = now_sql(queue_connection().vendor)
    return (
        f"FROM bgtasks_limit_nudge WHERE due_at <= {now} {condition} ORDER BY due_at LIMIT {BATCH}"
    )


def _key() -> str:
    return queue_connection().ops.quote_name("key")
