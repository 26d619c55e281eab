"""Inserting many calls, a statement for each chunk of them."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from django_bgtasks.calls import Call
from django_bgtasks.store import limits, rows
from django_bgtasks.store.plans import blank_row, columns_of, topics_of, with_instants

CHUNK_ROWS = 5000
# Escaped, and at four bytes a character, this still fits MariaDB's default packet of 16 MB.
_CHUNK_CHARACTERS = 2_000_000


def chunks(calls: Iterable[Call]) -> Iterator[list[Call]]:
    chunk: list[Call] = []
    characters = 0
    for call in calls:
        if type(call) is not Call:
            raise TypeError(
                f"enqueue_many() takes what `some_task.prepare(...)` returns, not {call!r:.100}."
            )
        chunk.append(call)
        characters += len(call.payload)
        if characters > _CHUNK_CHARACTERS or len(chunk) == CHUNK_ROWS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def insert(
    calls: list[Call], now: datetime, topics: set[str], *, keep_twins: bool = False
) -> Sequence[int]:
    """Return the ids in order, and add to `topics` those to wake after the commit."""
    plans = {plan: with_instants(now, columns_of(plan)) for plan in {call.plan for call in calls}}
    shared: dict[str, Any] = {}
    varying: dict[str, list[Any]] = {"payload": [call.payload for call in calls]}
    for name in {name: None for columns in plans.values() for name in columns}:
        default = blank_row()[name]
        if len(values := {columns.get(name, default) for columns in plans.values()}) == 1:
            shared[name] = values.pop()
        else:
            varying[name] = [plans[call.plan].get(name, default) for call in calls]
    if keep_twins:
        varying["unique_key"] = [call.unique_key for call in calls]
    if any(plan.is_limited for plan in plans):
        varying["limit_key"] = limits.declare(calls)
    topics.update(*map(topics_of, plans))
    return rows.insert_many(shared, varying, keep_twins=keep_twins)
