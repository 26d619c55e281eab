"""Makes blocked tasks ready, as far as their `concurrency` and `rate` allow.

A ready or running task uses one of its key's slots. The slots are counted from the tasks' own rows,
under the lock of their `Limit`, when a request for the key is due or a worker records a success.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

from django_bgtasks.db import notify, queue_dialect
from django_bgtasks.db.sql import (
    LONGEST_UNION,
    batches,
    delete_by_id,
    fetch,
    id_list,
    marks,
    tasks_by,
)
from django_bgtasks.db.transactions import BATCH, for_update, transactional
from django_bgtasks.models import Limit
from django_bgtasks.scheduling.durations import Rate
from django_bgtasks.store import transitions
from django_bgtasks.store.blocking import limits, turns
from django_bgtasks.store.blocking.limits import HAS_SLOT, IS_BLOCKED, Allowance, key_column

# Seconds until the next try at a task that another transaction has locked.
_LOCKED_DELAY = 0.25
_ALLOWANCE = ", ".join(Allowance._fields)


def admit() -> int:
    """Answer a batch of admission requests by filling the free slots. Return how many requests."""
    ids_by_name = defaultdict(list)
    for request_id, key, name in fetch(f"""
        SELECT id, {key_column()}, name FROM bgtasks_limit_nudge
        WHERE due_at <= {queue_dialect().now_sql()} ORDER BY due_at LIMIT {BATCH}"""):
        ids_by_name[limits.name_of(key, name)].append(request_id)
    return sum(_answer(name, ids) for name, ids in ids_by_name.items())


@contextmanager
def refilling(names_by_key: Mapping[str, str]) -> Iterator[set[str]]:
    """Fill the slots that the block frees, in its transaction. Each key comes with a task's name.

    It yields the keys that it will see to. The others need a request, as their limit is busy.
    """
    keys_by_name = defaultdict(list)
    for key, task_name in names_by_key.items():
        keys_by_name[limits.name_of(key, task_name)].append(key)
    sql = f"""
        SELECT name, {_ALLOWANCE} FROM bgtasks_limit WHERE name IN ({marks(keys_by_name)})
        AND concurrency IS NOT NULL {for_update(skip_locked=True)}"""
    rows = fetch(sql, list(keys_by_name)) if keys_by_name else []
    yield {key for name, *_ in rows for key in keys_by_name[name]}
    for name, *allowance in rows:
        _fill(name, Allowance(*allowance), keys_by_name[name])


@transactional
def _answer(name: str, request_ids: list[int]) -> int:
    allowance = _lock_allowance(name)
    # Read before the slots are counted, as any later change brings a request of its own.
    requests = fetch(f"""
        SELECT id, {key_column()}, is_reminder, {_ALLOWANCE} FROM bgtasks_limit_nudge
        WHERE id IN ({id_list(request_ids)})""")
    if not requests:
        return 0
    delete_by_id(
        "bgtasks_limit_nudge", [pk for pk, _, is_reminder, *_ in requests if not is_reminder]
    )
    # The newest enqueue knows best what the task's code says now.
    if declared := [request for request in requests if any(request[3:])]:
        allowance = _update_allowance(name, allowance, Allowance(*max(declared)[3:]))
    _fill(name, allowance, list({key for _, key, *_ in requests}))
    return len(requests)


def _fill(name: str, allowance: Allowance, keys: list[str]) -> None:
    """Admit what there is room for, under the limit's lock, and renew the keys' reminders."""
    old_reminders = _reminders_of(keys)
    delete_by_id("bgtasks_limit_nudge", old_reminders)
    paused, maybe_resumed = _lock_paused()
    chosen, delays = _choose(allowance, keys, paused)
    admitted = _make_ready(chosen, allowance)
    locked = Counter(key for task_id, key in chosen.items() if task_id not in admitted)
    # A locked task keeps its place for one reminder. After that, those behind it go first.
    for key in locked.keys() & old_reminders.values():
        admitted |= _make_ready(_lock_first(key, locked[key], paused), allowance)
    for key in {*locked, *_keys_blocked_in(maybe_resumed, keys)}:
        delays[key] = min(delays.get(key, _LOCKED_DELAY), _LOCKED_DELAY)
    limits.insert_requests(
        limits.Request(name, key, delay, is_reminder=True) for key, delay in delays.items()
    )
    queues = set(admitted.values())
    notify.wake([*queues, notify.HOUSEKEEPING] if delays else queues)


def _reminders_of(keys: list[str]) -> dict[int, str]:
    """Return the key of each request that an earlier admission left for these keys, by id."""
    sql = f"""
        SELECT id, {key_column()} FROM bgtasks_limit_nudge
        WHERE is_reminder = %s AND {key_column()} IN ({marks(keys)})"""
    return dict(fetch(sql, [True, *keys]))


def _lock_allowance(name: str) -> Allowance:
    """Lock and read a limit. Only the holder of this lock adds to the slots that are in use."""
    sql = f"SELECT {_ALLOWANCE} FROM bgtasks_limit WHERE name = %s {for_update()}"
    if not (rows := fetch(sql, [name])):
        Limit.objects.bulk_create([Limit(name=name)], ignore_conflicts=True)
        rows = fetch(sql, [name])
    return Allowance(*rows[0])


def _update_allowance(name: str, old: Allowance, new: Allowance) -> Allowance:
    if new != old:
        Limit.objects.filter(name=name).update(**new._asdict())
        if any(old):
            # Its other keys may have room now too.
            is_shared = name.startswith(" ")
            limits.request_for_blocked(**{"limit_key__startswith" if is_shared else "name": name})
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
        WHERE limit_key IN ({marks(keys)}) AND {IS_BLOCKED} AND queue_name IN ({marks(queues)})"""
    return [key for (key,) in fetch(sql, [*keys, *queues])]


def _choose(
    allowance: Allowance, keys: list[str], paused: list[str]
) -> tuple[dict[int, str], dict[str, float]]:
    """Return the key of each task to admit by id, and the seconds until a key's next look."""
    concurrency, rates = allowance.concurrency, allowance.rates
    # Counted before the starts, so that a claim in between is counted twice rather than never.
    slots = _count_slots(keys)
    if rates:
        _forget_starts(keys, older_than=rates[0].seconds)
    starts = {rate: _recent_starts(keys, rate) for rate in rates}

    rooms, waits = {}, {}
    for key in keys:
        ready, running = slots[key, "ready"], slots[key, "running"]
        free_slots = concurrency - ready - running if concurrency else BATCH + 1
        if free_slots <= 0:
            continue
        # For each rate: how many more may start, and the seconds until that number grows.
        windows = [
            (max(0, rate.starts - ready - started), oldest_ends_in)
            for rate in rates
            for started, oldest_ends_in in [starts[rate].get(key, (0, rates[-1].seconds))]
        ]
        room = rooms[key] = min(free_slots, BATCH, *(free for free, _ in windows))
        # A task that frees its slot makes a request. A rate that frees a start needs a reminder.
        if room < free_slots:
            wait = max((seconds for free, seconds in windows if free == room), default=0.0)
            waits[key] = 0.0 if room == BATCH else max(wait, 0.001)

    blocked = _first_blocked({key: room + (key in waits) for key, room in rooms.items()}, paused)
    delays = {key: wait for key, wait in waits.items() if len(blocked[key]) > rooms[key]}
    first = {key: tasks[: rooms[key]] for key, tasks in blocked.items() if rooms[key]}
    ids = {key: [task_id for _, task_id in tasks] for key, tasks in first.items()}
    for key in _keys_with_turns(first, paused):
        ids[key] = _lock_in_turns(key, len(first[key]), paused)
        if len(ids[key]) < len(first[key]):
            delays[key] = min(delays.get(key, _LOCKED_DELAY), _LOCKED_DELAY)
    return {task_id: key for key in ids for task_id in ids[key]}, delays


def _keys_with_turns(first: Mapping[str, list[tuple[int, int]]], paused: list[str]) -> set[str]:
    """Return the limit keys whose first tasks may not be next, as several fair keys wait there.

    Finding them in bulk keeps admission quick where each limit key has one fair key.
    """
    fair = {
        task_id: key
        for key, tasks in first.items()
        for claim_order, task_id in tasks
        if claim_order < turns.FAIR_BELOW
    }
    keyless = _first_blocked(dict.fromkeys(fair.values(), 1), paused, after=turns.FAIR_BELOW)
    return {*keyless, *(fair[task_id] for task_id in fair.keys() - turns.without_rivals(fair))}


def _count_slots(keys: list[str]) -> Counter[tuple[str, str]]:
    """Count the ready and the running tasks, by key and status."""
    sql = f"""
        SELECT limit_key, status, COUNT(*) FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key IN ({marks(keys)}) AND {HAS_SLOT} GROUP BY limit_key, status"""
    return Counter({(key, status): count for key, status, count in fetch(sql, keys)})


def _forget_starts(keys: list[str], *, older_than: float) -> None:
    sql = f"""
        SELECT id FROM bgtasks_limit_start
        WHERE {key_column()} IN ({marks(keys)}) AND at <= {queue_dialect().now_sql("%s")}"""
    delete_by_id("bgtasks_limit_start", [pk for (pk,) in fetch(sql, [*keys, -older_than])])


def _recent_starts(keys: list[str], rate: Rate) -> dict[str, tuple[int, float]]:
    """Return how many starts count against each key, and the seconds that the oldest has left."""
    dialect, column = queue_dialect(), key_column()
    sql = f"""
        SELECT {column}, COUNT(*), {dialect.until_sql("MIN(at)")} FROM bgtasks_limit_start
        WHERE {column} IN ({marks(keys)}) AND at > {dialect.now_sql("%s")} GROUP BY {column}"""
    rows = fetch(sql, [*keys, -rate.seconds])
    return {key: (count, float(oldest) + rate.seconds) for key, count, oldest in rows}


def _is_admissible(key_sql: str, paused_sql: str) -> str:
    # A task in a paused queue would take up a slot that a task in another queue could use.
    not_paused = f"AND queue_name NOT IN ({paused_sql})" if paused_sql else ""
    return f"limit_key = {key_sql} AND {IS_BLOCKED} {not_paused}"


def _first_sql(key_sql: str, count_sql: str, paused: list[str], after: int | None = None) -> str:
    is_after = "" if after is None else f"AND claim_order > {after:d}"
    return f"""
        SELECT limit_key, claim_order, id FROM {tasks_by("bgtasks_limited")}
        WHERE {_is_admissible(key_sql, marks(paused))} {is_after}
        ORDER BY claim_order, id LIMIT {count_sql}"""


def _first_blocked(
    counts: Mapping[str, int], paused: list[str], *, after: int | None = None
) -> dict[str, list[tuple[int, int]]]:
    """Return the `claim_order` and the id of so many of each key's first tasks, in that order."""
    rows = []
    if not queue_dialect().has_arrays:
        of_key = f"SELECT * FROM ({_first_sql('%s', '%s', paused, after)}) AS task"
        for batch in batches(counts, LONGEST_UNION):
            params = chain(*([key, *paused, counts[key]] for key in batch))
            rows += fetch(" UNION ALL ".join([of_key] * len(batch)), list(params))
    elif counts:
        sql = f"""
            SELECT task.* FROM unnest(%s::text[], %s::int[]) AS given(key, count),
            LATERAL ({_first_sql("given.key", "given.count", paused, after)}) AS task"""
        rows = fetch(sql, [list(counts), list(counts.values()), *paused])
    blocked = defaultdict(list)
    for key, claim_order, task_id in sorted(rows):
        blocked[key].append((claim_order, task_id))
    return blocked


def _lock_first(key: str, count: int, paused: list[str]) -> list[int]:
    sql = f"{_first_sql('%s', '%s', paused)} {for_update(skip_locked=True)}"
    return [task_id for _, _, task_id in fetch(sql, [key, *paused, count])]


def _lock_in_turns(key: str, count: int, paused: list[str]) -> list[int]:
    queues = {f"paused_{number}": name for number, name in enumerate(paused)}
    where = _is_admissible("%(key)s", ", ".join(f"%({name})s" for name in queues))
    waiting = turns.Waiting(turns.at_limit(key), where, {"key": key, **queues}, "bgtasks_limited")
    next_round = turns.Round(waiting)
    ids = [task_id for (task_id,) in next_round.lock(count)]
    next_round.take(ids)
    return ids


def _make_ready(ids: Iterable[int], allowance: Allowance) -> dict[int, str]:
    queues: dict[int, str] = {}
    for batch in batches(ids):
        queues |= transitions.admit(batch, has_rate=allowance.rate_starts is not None)
    return queues
