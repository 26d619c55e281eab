"""Applies `fair_key`: among the tasks that wait in one line, the keys take turns.

A line is the ready tasks of a queue, or the tasks that one limit key blocks, at one priority. Each
fair task in a line has a `Turn` row, which lists it under its key. A claim or an admission goes
round the keys from the `LastTurn` on. Callers only insert rows, so they never wait for each other.

A fair task's `claim_order` is shifted ahead of all others. Whoever reads the head of a line thus
learns at no cost whether there are turns to take, and the tasks without a key stay in one run.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b
from itertools import chain, islice, zip_longest
from math import ceil
from secrets import randbits
from typing import Any, NamedTuple

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.sql import (
    LONGEST_UNION,
    batches,
    delete_by_id,
    execute,
    fetch,
    has_id,
    id_list,
    tasks_by,
)
from django_bgtasks.db.transactions import BATCH, for_update
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import Call

_SHIFT = 1000
# The `claim_order` of each fair task is below this, and that of each other task above it.
FAIR_BELOW = -_SHIFT // 2
# The key of the tasks that have none. Each hash is higher, and at most `_LAST_KEY`.
_KEYLESS, _LAST_KEY = 0, 2**62
# Each line has this many cursors. Their ids are the line's number and those that follow it.
_CURSORS = 4
_INSERTED_AT_ONCE = 5000
_PLACE = "status, waiting_for, queue_name, limit_key, claim_order, fair_key"

# The columns that were asked for, of which the first is the task's id.
Row = tuple[Any, ...]


class Waiting(NamedTuple):
    """Describes the tasks of a queue or of a limit key, which form a line for each priority."""

    # A queue's name, or what `at_limit` returns.
    name: str
    # The condition for those that may be taken, and an index that has them by `claim_order, id`.
    where: str
    params: Mapping[str, object]
    index_name: str
    columns: str = "id"


class _Head(NamedTuple):
    """The oldest task of a line, with its `Turn` if it has one."""

    claim_order: int
    id: int
    line: int | None
    key: int | None


def claim_order(priority: int, *, is_fair: bool) -> int:
    return -priority - _SHIFT if is_fair else -priority


def key_of(call: Call) -> str | None:
    """Return a call's fair key, if it has one, made short and safe enough to store."""
    return limits.storable_key(call.fair_key or "") if call.options.is_fair else None


def at_limit(limit_key: str) -> str:
    """Return the name for the tasks that a limit key blocks. No queue's name has a comma."""
    return f",{limit_key}"


def enter(ids: Collection[int]) -> None:
    """Give a turn to those of the fair tasks that are in a line. The caller has locked them."""
    for batch in batches(ids, _INSERTED_AT_ONCE):
        sql = f"SELECT id, {_PLACE} FROM {tasks_by('PRIMARY')} WHERE {has_id(batch)}"
        values = [
            f"({row[0]},{line},{_hash(row[-1] or '')})"
            for row in fetch(sql)
            if (line := _line_of(*row[1:-1]))
        ]
        if values:
            execute(f"""
                INSERT INTO bgtasks_turn (id, line, key_hash) VALUES {",".join(values)}
                {queue_dialect().keep_existing_sql}""")


def leave(ids: Collection[int]) -> None:
    """Drop the turns of tasks that the caller has locked."""
    delete_by_id("bgtasks_turn", ids)


def move(ids: Collection[int]) -> None:
    """Bring the turns of locked tasks up to date with their status, queue and priority."""
    leave(ids)
    enter(ids)


def without_rivals(ids: Collection[int]) -> set[int]:
    """Return those of the fair tasks in whose line every fair task has the same key."""
    sql = f"""
        SELECT id FROM (SELECT id, line FROM bgtasks_turn WHERE {has_id(ids)}) AS own
        WHERE {_has_one_key_sql()}"""
    return {pk for (pk,) in fetch(sql)} if ids else set()


def no_rival_at_limit_sql() -> str:
    """Return the condition that only a blocked fair task's own key waits at its limit."""
    return f"""(
        SELECT {_has_one_key_sql()} FROM bgtasks_turn AS own WHERE own.id = bgtasks_task.id
    ) AND (
        SELECT id FROM bgtasks_task AS keyless WHERE limit_key = bgtasks_task.limit_key
        AND {limits.IS_BLOCKED} AND claim_order > {FAIR_BELOW} ORDER BY claim_order, id LIMIT 1
    ) IS NULL"""


def _has_one_key_sql() -> str:
    keys = f"SELECT key_hash FROM {_turns_in_order()} WHERE line = own.line ORDER BY key_hash"
    return f"({keys} LIMIT 1) = ({keys} DESC LIMIT 1)"


def forget_empty_lines() -> None:
    """Delete the last turn of each line that has no fair task left."""
    empty = fetch(f"""
        SELECT id FROM bgtasks_last_turn WHERE (
            SELECT line FROM bgtasks_turn WHERE line = (bgtasks_last_turn.id & ~{_CURSORS - 1})
            ORDER BY line, key_hash LIMIT 1
        ) IS NULL LIMIT {20 * BATCH}""")
    delete_by_id("bgtasks_last_turn", [line for (line,) in empty])


class Round:
    """Locks the next waiting tasks, by priority and then in turns, inside one transaction.

    `refuse` is given the rows that were locked, and returns the ids of those to pass over. A round
    that can take only some kinds of task has a `cursor` of its own, so as to skip nobody's turn.
    """

    def __init__(
        self,
        waiting: Waiting,
        refuse: Callable[[list[Row]], Collection[int]] = lambda rows: (),
        cursor: int = 0,
    ) -> None:
        self._waiting, self._refuse, self._cursor = waiting, refuse, cursor
        self.has_fair_tasks = False
        # The id of the `LastTurn` and the key of each locked task, by id.
        self._turns: dict[int, tuple[int, int]] = {}
        # For each `LastTurn` that this round may write, by id, whether it exists already.
        self._has_last_turn: dict[int, bool] = {}

    def lock(self, count: int) -> list[Row]:
        """Return up to `count` tasks that nobody else has locked, or none if none is fair."""
        rows: list[Row] = []
        fair = self._head(-2 * _SHIFT, FAIR_BELOW)
        self.has_fair_tasks = fair is not None
        plain = fair and self._head(FAIR_BELOW, _SHIFT)
        while heads := [head for head in (fair, plain) if head]:
            order = min(map(_unshifted, heads))
            here = [head if head and _unshifted(head) == order else None for head in (fair, plain)]
            rows += self._lock_line(order, *here, count=count - len(rows))
            if len(rows) == count:
                break
            if here[0]:
                fair = self._head(order - _SHIFT, FAIR_BELOW)
            if here[1]:
                plain = self._head(order, _SHIFT)
        return rows

    def take(self, ids: Collection[int]) -> None:
        """Record that these of the locked tasks, in the order given, have had their turns."""
        for last_id, key in dict(self._turns[pk] for pk in ids).items():
            if self._has_last_turn.get(last_id):
                execute(f"UPDATE bgtasks_last_turn SET key_hash = {key} WHERE id = {last_id}")
            elif last_id in self._has_last_turn:
                execute(f"""
                    INSERT INTO bgtasks_last_turn (id, key_hash) VALUES ({last_id}, {key})
                    {queue_dialect().keep_existing_sql}""")

    def _select(self, columns: str, condition: str, limit: int, lock: str = "") -> list[Row]:
        waiting = self._waiting
        sql = f"""
            SELECT {columns} FROM {tasks_by(waiting.index_name)}
            WHERE {waiting.where} AND {condition} ORDER BY claim_order, id LIMIT {limit} {lock}"""
        return fetch(sql, waiting.params)

    def _head(self, above: int, below: int) -> _Head | None:
        turn = "(SELECT {} FROM bgtasks_turn WHERE bgtasks_turn.id = bgtasks_task.id)".format
        columns = f"claim_order, id, {turn('line')}, {turn('key_hash')}"
        rows = self._select(columns, f"claim_order > {above} AND claim_order < {below}", 1)
        return _Head(*rows[0]) if rows else None

    def _lock_line(
        self, order: int, fair: _Head | None, plain: _Head | None, *, count: int
    ) -> list[Row]:
        line = _line(self._waiting.name, order - _SHIFT)
        last_id, last_key = line + self._cursor, _KEYLESS
        if fair:
            if fair.line != line:
                # A worker that knows nothing of turns has put it here, and maybe others.
                condition = _is_between("claim_order", fair.claim_order)
                oldest = self._select("id", condition, BATCH, for_update(skip_locked=True))
                move([pk for (pk,) in oldest])
            is_oldest = plain is None or fair.id < plain.id
            before_oldest = fair.key - 1 if fair.key and is_oldest else _LAST_KEY
            last_key = self._lock_last_turn(last_id, default=before_oldest)

        def keyless(after: int, limit: int) -> list[int]:
            condition = f"{_is_between('claim_order', order)} AND id + 0 > {after}"
            return [pk for (pk,) in self._select("id", condition, limit)]

        rotation = _Rotation(line, last_key, keyless if plain else None)
        rows: list[Row] = []
        passed = 0
        while len(rows) < count:
            # The more were passed over, the further it looks, so that a long run takes few queries.
            if not (keys := rotation.next(count - len(rows) + min(passed, BATCH))):
                break
            locked = self._lock_ids(keys, order)
            rows += [locked[pk] for pk in keys if pk in locked]
            self._turns |= {pk: (last_id, keys[pk]) for pk in locked}
            if missed := keys.keys() - locked.keys():
                passed += len(missed)
                _drop_stale(missed, line)
        return rows[:count]

    def _lock_last_turn(self, last_id: int, *, default: int) -> int:
        sql = f"SELECT key_hash FROM bgtasks_last_turn WHERE id = {last_id}"
        rows = fetch(f"{sql} {for_update(skip_locked=True)}")
        if not rows and fetch(sql):
            # Another claim is going on from there. Any other place is as fair, and out of its way.
            return randbits(62)
        self._has_last_turn[last_id] = bool(rows)
        return int(rows[0][0]) if rows else default

    def _lock_ids(self, ids: Collection[int], order: int) -> dict[int, Row]:
        waiting = self._waiting
        # As a truth value, the condition cannot lead the planner to scan the whole line.
        sql = f"""
            SELECT {waiting.columns} FROM {tasks_by("PRIMARY")} WHERE {has_id(ids)}
            AND coalesce({waiting.where} AND claim_order IN ({order}, {order - _SHIFT}), false)
            {for_update(skip_locked=True)}"""
        rows = fetch(sql, waiting.params)
        refused = self._refuse(rows)
        return {row[0]: row for row in rows if row[0] not in refused}


class _Rotation:
    """Goes round the keys of one line, and gives each task's id once. It locks nothing.

    `keyless` returns so many ids, above a given one, of the line's tasks that have no key.
    """

    def __init__(
        self, line: int, last_key: int, keyless: Callable[[int, int], list[int]] | None
    ) -> None:
        self._line, self._last_key, self._keyless = line, last_key, keyless
        self._last_ids: dict[int, int] = {}
        self._used_up: set[int] = set() if keyless else {_KEYLESS}

    def next(self, count: int) -> dict[int, int]:
        """Return the key of each of the next tasks by id: at most `count`, and none at the end."""
        while keys := list(islice(self._keys(count + len(self._used_up)), count)):
            share = ceil(count / len(keys))
            ids = self._ids_of(keys, share)
            key_of = {pk: key for key in keys for pk in ids[key]}
            in_turns = filter(None, chain(*zip_longest(*(ids[key] for key in keys))))
            given = {pk: key_of[pk] for pk in islice(in_turns, count)}
            self._last_ids |= {key: pk for pk, key in given.items()}
            self._used_up.update(
                key for key in keys if len(ids[key]) < share and given.keys() >= {*ids[key][-1:]}
            )
            if given:
                self._last_key = next(reversed(given.values()))
                return given
        return {}

    def _keys(self, limit: int) -> Iterator[int]:
        """Return the keys that may have more tasks, from the one after the last, once round."""

        def between(above: int, up_to: int) -> Iterator[int]:
            yield from chain(*fetch(_keys_sql(self._line, above, up_to, limit)))

        last = self._last_key
        keys = chain(between(last, _LAST_KEY), [_KEYLESS], between(_KEYLESS, last))
        return (key for key in keys if key not in self._used_up)

    def _ids_of(self, keys: list[int], share: int) -> dict[int, list[int]]:
        """Return the next `share` ids of each key."""
        ids: dict[int, list[int]] = defaultdict(list)
        after = {key: self._last_ids.get(key, 0) for key in keys}
        if self._keyless and _KEYLESS in after:
            ids[_KEYLESS] = self._keyless(after.pop(_KEYLESS), share)
        for sql in _ids_sql(self._line, after, share):
            for key, pk in sorted(fetch(sql)):
                ids[key].append(pk)
        return ids


def _keys_sql(line: int, above: int, up_to: int, limit: int) -> str:
    """Return a query for a line's first keys in a range, which reads one turn of each."""
    turns = f"FROM {_turns_in_order()} WHERE line = {line} AND key_hash <= {up_to}"
    if queue_dialect().has_loose_index_scan:
        return f"""
            SELECT key_hash {turns} AND key_hash > {above}
            GROUP BY line, key_hash ORDER BY line, key_hash LIMIT {limit}"""
    after = f"(SELECT key_hash {turns} AND key_hash > {{}} ORDER BY key_hash LIMIT 1)".format
    return f"""
        WITH RECURSIVE hop(value, number) AS (
            SELECT {after(above)}, 1
            UNION ALL
            SELECT {after("hop.value")}, number + 1 FROM hop
            WHERE value IS NOT NULL AND number < {limit}
        )
        SELECT value FROM hop WHERE value IS NOT NULL ORDER BY value"""


def _ids_sql(line: int, after: Mapping[int, int], share: int) -> Iterator[str]:
    """Yield the queries for the next turns of each key, past the id that `after` has for it."""

    def of_key(key: object, last_id: object) -> str:
        return f"""
            SELECT key_hash, id FROM {_turns_in_order()}
            WHERE line = {line} AND {_is_between("key_hash", key)} AND id + 0 > {last_id}
            ORDER BY key_hash, id LIMIT {share}"""

    if not queue_dialect().has_arrays:
        for batch in batches(after.items(), LONGEST_UNION):
            yield " UNION ALL ".join(f"SELECT * FROM ({of_key(*each)}) AS turn" for each in batch)
    elif after:
        arrays = ", ".join(f"'{{{id_list(each)}}}'::bigint[]" for each in (after, after.values()))
        yield f"""
            SELECT turn.* FROM unnest({arrays}) AS given(hash, last_id),
            LATERAL ({of_key("given.hash", "given.last_id")}) AS turn"""


def _turns_in_order() -> str:
    return queue_dialect().table_by_index_sql("bgtasks_turn", "bgtasks_turn_order")


def _is_between(column: str, value: object) -> str:
    """Return `column = value` in a form for which PostgreSQL does not walk the primary key."""
    return f"{column} BETWEEN {value} AND {value}"


def _drop_stale(ids: Collection[int], line: int) -> None:
    """Correct the turns of those tasks that are no longer in `line`, or no longer exist."""
    rows = fetch(f"""
        SELECT bgtasks_turn.id, {_PLACE}
        FROM bgtasks_turn LEFT JOIN bgtasks_task ON bgtasks_task.id = bgtasks_turn.id
        WHERE bgtasks_turn.id IN ({id_list(ids)})""")
    leave([pk for pk, status, *_ in rows if status is None])
    if stale := [row[0] for row in rows if row[1] and _line_of(*row[1:-1]) != line]:
        sql = f"SELECT id FROM {tasks_by('PRIMARY')} WHERE id IN ({id_list(stale)})"
        move([pk for (pk,) in fetch(f"{sql} {for_update(skip_locked=True)}")])


def _unshifted(head: _Head) -> int:
    return head.claim_order + _SHIFT if head.claim_order < FAIR_BELOW else head.claim_order


@lru_cache(maxsize=256)
def _line_of(
    status: str, waiting_for: str | None, queue_name: str, limit_key: str, order: int
) -> int | None:
    """Return the line in which a task with these columns takes turns, if it does."""
    if order < FAIR_BELOW and status == Status.READY:
        return _line(queue_name, order)
    if order < FAIR_BELOW and waiting_for == WaitingFor.LIMIT:
        return _line(at_limit(limit_key), order)
    return None


def _line(name: str, order: int) -> int:
    return _hash(f"{order} {name}") & -_CURSORS


def _hash(text: str) -> int:
    return (int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 2) + 1
