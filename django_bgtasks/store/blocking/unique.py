"""Applies `unique` and `debounce`: a call that equals a waiting task is merged into that task.

The task that has a call's unique key is its holder. A task loses its key when it is first claimed
or ends, so a call that is merged always has a run after it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import chain, product
from secrets import token_hex
from time import time_ns
from typing import Any, NamedTuple

from django.db.models import BooleanField

from django_bgtasks.db import clock, notify, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.fields import InstantField
from django_bgtasks.db.sql import (
    among,
    batches,
    by_id,
    delete_by_id,
    execute,
    fetch,
    has_id,
    marks,
    tasks_by,
)
from django_bgtasks.db.transactions import for_update
from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store import inserts
from django_bgtasks.store.blocking import limits, turns
from django_bgtasks.store.calls import Call

# Values of a task, by column. Times are aware.
Columns = dict[str, Any]

_FIELDS = {field.attname: field for field in Task._meta.concrete_fields}
_INSTANTS = {name for name, field in _FIELDS.items() if isinstance(field, InstantField)}
_FLAGS = {name for name, field in _FIELDS.items() if isinstance(field, BooleanField)}
# All that a merge needs to know of a holder.
_NEEDED = ("id", "unique_key", "status", "limit_key", "created_at", "run_after", "expires_at")


class EqualCalls(NamedTuple):
    """One or more calls with the same key, and the earliest start and latest expiry among them."""

    # The one whose arguments count: the first, or the last if they are debounced.
    call: Call
    start: datetime
    expiry: datetime | None

    @staticmethod
    def of(call: Call, now: datetime) -> "EqualCalls":
        options = call.options
        expiry = None if options.expires is None else inserts.instant(now, options.expires)
        return EqualCalls(call, inserts.instant(now, options.run_after or 0.0), expiry)

    def followed_by(self, later: "EqualCalls") -> "EqualCalls":
        expiry = _later(self.expiry, later.expiry)
        if later.call.options.is_debounced:
            return EqualCalls(later.call, later.start, expiry)
        return EqualCalls(self.call, min(self.start, later.start), expiry)


def merge(call: Call) -> Task | None:
    """Merge `call` into its holder with one write at most, and return that task.

    Return None if it has no holder, or if the merge takes more, as `insert_or_find` can do.
    """
    db = queue_connection()
    # The task must not start before the caller commits. Without a transaction it has done so.
    must_lock = not db.get_autocommit()
    if must_lock and queue_dialect().locks_index_entries and not _seen_keys([call]):
        return None
    if not (found := _read_holders([call], (*_FIELDS, "now"), lock=must_lock)):
        return None
    [holder] = found
    now = holder.pop("now")
    if call.options.is_debounced and (
        holder["status"] != Status.SCHEDULED or _is_closed(holder, call, now)
    ):
        return None
    if changes := _changes(holder, EqualCalls.of(call, now)):
        if not _update_if_unchanged(holder, changes, is_debounced=call.options.is_debounced):
            return None
        if _is_due_sooner(holder, changes):
            notify.wake([notify.HOUSEKEEPING], db)
    holder |= changes
    holder |= {name: holder[name] and clock.as_shown(holder[name]) for name in _INSTANTS}
    holder |= {name: bool(holder[name]) for name in _FLAGS}
    return inserts.as_task(holder, db)


def insert_or_find(calls: list[Call], now: datetime, topics: set[str]) -> dict[str | None, int]:
    """Merge the calls into their holders, inserting those that are missing. Return ids by key."""
    by_key: dict[str | None, EqualCalls] = {}
    for call in calls:
        equal, earlier = EqualCalls.of(call, now), by_key.get(call.unique_key)
        by_key[call.unique_key] = earlier.followed_by(equal) if earlier else equal

    id_of_key: dict[str | None, int] = {}
    for chunk in _chunks(_in_safe_order([equal.call for equal in by_key.values()], now)):
        changes_by_id, put_back = {}, []
        for holder in _open_holders(chunk, now, topics):
            equal = by_key[holder["unique_key"]]
            id_of_key[holder["unique_key"]] = holder["id"]
            changes = changes_by_id[holder["id"]] = _changes(holder, equal)
            if _is_due_sooner(holder, changes):
                topics.add(notify.HOUSEKEEPING)
            if equal.call.options.is_debounced and holder["status"] != Status.SCHEDULED:
                put_back.append((holder["id"], holder["limit_key"], equal.call.options.name))
        _update_all(changes_by_id)
        # A task that was due gives up its turn and its slot.
        turns.leave([task_id for task_id, _, _ in put_back])
        limits.request_admission({key: name for _, key, name in put_back if key})
    return id_of_key


def _in_safe_order(calls: list[Call], now: datetime) -> list[Call]:
    """Return the calls in an order in which inserting them cannot deadlock with another caller.

    That is the order of their keys, unless those are locked already.
    """
    if not queue_connection().features.has_select_for_update:
        return calls
    by_key = sorted(calls, key=lambda call: str(call.unique_key))
    must_keep_order = any(call.options.is_fair or call.options.is_limited for call in calls)
    # On MySQL, inserting a key for the second time would lock its neighbours, in no fixed order.
    if not must_keep_order or by_key == calls or queue_dialect().locks_index_entries:
        return by_key
    _lock_keys(by_key, now)
    return calls


def _lock_keys(calls: list[Call], now: datetime) -> None:
    """Lock keys until the commit, even those that no task has, by inserting and deleting rows."""
    # This payload tells the new rows from the holders, whose ids are returned too.
    marker = token_hex(8)
    for chunk in _chunks([Call(call.options, marker, call.unique_key) for call in calls]):
        ids = inserts.insert_chunk(chunk, now, set(), skips_duplicates=True)
        execute(f"DELETE FROM bgtasks_task WHERE {has_id(ids)} AND payload = %s", [marker])


def _chunks(calls: list[Call]) -> Iterator[list[Call]]:
    return chain.from_iterable(map(batches, inserts.Chunks(calls)))


def with_locked_keys(ids: list[int]) -> set[int]:
    """Return those of the tasks whose unique key another transaction has locked without its row.

    Only MySQL does that. Waiting to clear such a key could deadlock with an enqueue, which locks
    the key first and the row second.
    """
    if not (ids and queue_dialect().locks_index_entries):
        return set()
    unique = Task.rows.filter(pk__in=among(ids), unique_key__isnull=False)
    if not (keys := dict(unique.values_list("pk", "unique_key"))):
        return set()
    sql = f"""
        SELECT id FROM {tasks_by("bgtasks_unique")}
        WHERE unique_key IN ({marks(keys)}) {for_update(skip_locked=True)}"""
    return keys.keys() - {pk for (pk,) in fetch(sql, list(keys.values()))}


def _changes(holder: Columns, equal: EqualCalls) -> Columns:
    """Return what `equal` changes in its holder."""
    call = equal.call
    changes: Columns = {}
    if (expiry := _later(holder["expires_at"], equal.expiry)) != holder["expires_at"]:
        changes["expires_at"] = expiry
    if call.options.is_debounced:
        # The task becomes that of the last call, even if it was due already.
        changes |= inserts.template_of(call.options).all_columns | inserts.keys_of(call)
        changes["payload"] = call.payload
        changes["run_after"] = min(equal.start, _deadline(holder, call) or equal.start)
        del changes["unique_key"], changes["schedule_id"]
    elif holder["status"] == Status.SCHEDULED and equal.start < holder["run_after"]:
        changes["run_after"] = equal.start
    return changes


def _later(expiry: datetime | None, other: datetime | None) -> datetime | None:
    return expiry and other and max(expiry, other)


def _deadline(holder: Columns, call: Call) -> datetime | None:
    """Return the time beyond which `call` may not put off its holder, if there is one."""
    longest = call.options.stored.debounce_max
    return holder["created_at"] + timedelta(seconds=longest) if longest else None


def _is_closed(holder: Columns, call: Call, now: datetime) -> bool:
    """Return whether the holder's burst has lasted `debounce_max`, so that `call` begins the next.

    Workers skip a locked row. If calls went on merging, they could keep it locked for ever.
    """
    deadline = _deadline(holder, call)
    return deadline is not None and deadline < now


def _is_due_sooner(holder: Columns, changes: Columns) -> bool:
    """Return whether housekeeping may sleep past the start that `changes` give."""
    return "run_after" in changes and (
        holder["status"] != Status.SCHEDULED or changes["run_after"] < holder["run_after"]
    )


def _update_if_unchanged(holder: Columns, changes: Columns, *, is_debounced: bool) -> bool:
    """Apply `changes`, unless someone has changed what they rest on. Return whether it did."""
    db = queue_connection()
    expected = [name for name in _NEEDED if holder[name] is not None]
    if is_debounced:
        # Of two such calls at once, either may be the last.
        expected.remove("run_after")
    values = [*changes.values(), *(holder[name] for name in expected)]
    sql = f"""
        UPDATE {tasks_by("PRIMARY")} SET {", ".join(f"{name} = %s" for name in changes)}
        WHERE {" AND ".join(f"{name} = %s" for name in expected)}"""
    params = [clock.to_database(v, db) if isinstance(v, datetime) else v for v in values]
    return execute(sql, params) > 0


def _update_all(changes_by_id: Mapping[int, Columns]) -> None:
    """Apply changes to locked tasks, with one statement for each set of columns."""
    groups = defaultdict(list)
    for task_id, changes in changes_by_id.items():
        if changes:
            groups[tuple(changes)].append(task_id)
    for names, ids in groups.items():
        Task.rows.filter(pk__in=among(ids)).update(
            **{n: by_id({pk: changes_by_id[pk][n] for pk in ids}, _FIELDS[n]) for n in names}
        )


def _open_holders(calls: list[Call], now: datetime, topics: set[str]) -> list[Columns]:
    """Lock the holder of each call, after inserting one where there is none or it is closed."""
    _insert_missing(calls, now, topics)
    holders = _read_holders(calls)
    call_of = {call.unique_key: call for call in calls}
    closed = {
        holder["id"]: call
        for holder in holders
        if _is_closed(holder, call := call_of[holder["unique_key"]], now)
    }
    if not closed:
        return holders
    _update_all({task_id: {"unique_key": None} for task_id in closed})
    _insert_missing(list(closed.values()), now, topics)
    return _read_holders(calls)


def _insert_missing(calls: list[Call], now: datetime, topics: set[str]) -> None:
    """Insert the calls whose key no task has."""
    if queue_dialect().locks_index_entries:
        # There, an insert that meets a duplicate holds up every other insert until the commit.
        if not (calls := _without_known_duplicates(calls)):
            return
        _protect_keyless_inserts(calls[0], now)
    inserts.insert_chunk(calls, now, topics, skips_duplicates=True)


def _without_known_duplicates(calls: list[Call]) -> list[Call]:
    seen = _seen_keys(calls)
    likely = [call for call in calls if call.unique_key in seen]
    taken = {holder["unique_key"] for holder in _read_holders(likely)} if likely else set()
    return [call for call in calls if call.unique_key not in taken]


def _seen_keys(calls: list[Call]) -> set[str]:
    """Look for keys before locking them. On MySQL, locking one that is not there locks a gap."""
    return {holder["unique_key"] for holder in _read_holders(calls, ("unique_key",), lock=False)}


def _protect_keyless_inserts(call: Call, now: datetime) -> None:
    """Keep MySQL from locking the place in the index where tasks without a key go.

    A key that was in use a moment ago is still in the index, and inserting it again locks the gap
    below it until the commit. Below the lowest key come the NULLs. A row that is inserted and
    deleted here leaves an entry between the two for just that long.
    """
    # Lower than any key, and than the entries of earlier transactions.
    key = f"!{2**63 - time_ns():019d}{token_hex(4)}"
    delete_by_id("bgtasks_task", inserts.insert_blank(call.options, now, key))


def _read_holders(
    calls: Collection[Call], names: tuple[str, ...] = _NEEDED, *, lock: bool = True
) -> list[Columns]:
    """Read the holders of `calls`. Among `names`, "now" stands for the database's time."""
    selected, times = _select_list(names, queue_dialect())
    keys, among_keys = [str(call.unique_key) for call in calls], f"IN ({marks(calls)})"
    if len(keys) > 1 and queue_dialect().has_arrays:
        # psycopg is slow to split a query at many placeholders. A key has only hex digits.
        keys, among_keys = [",".join(keys)], "= ANY(string_to_array(%s, ','))"
    sql = f"""
        SELECT {selected} FROM {tasks_by("bgtasks_unique")}
        WHERE unique_key {among_keys} {for_update() if lock else ""}"""
    holders = [dict(zip(names, row, strict=True)) for row in fetch(sql, keys)]
    for holder, name in product(holders, times):
        holder[name] = holder[name] and clock.from_database(holder[name])
    return holders


@lru_cache(maxsize=16)
def _select_list(names: Sequence[str], dialect: Dialect) -> tuple[str, Collection[str]]:
    """Return the SQL that selects `names`, and which of them are times."""
    times = {name: name for name in names if name in _INSTANTS}
    if "now" in names:
        times["now"] = dialect.now_sql()
    return ", ".join(dialect.utc_sql(times[n]) if n in times else n for n in names), times
