"""Inserting many calls, a statement for each chunk of them."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from django_bgtasks.calls import Call
from django_bgtasks.store import limits, rows
from django_bgtasks.store.plans import (
    blank_row,
    characters_of,
    columns_of,
    topics_of,
    with_instants,
)

CHUNK_ROWS = 5000
# Escaped, and at four bytes a character, this still fits MariaDB's default packet of 16 MB.
_CHUNK_CHARACTERS = 2_000_000


def chunks(calls: Iterable[Call]) -> Iterator[list[Call]]:
    """Yield the calls in lists that each fit one statement."""
    remaining = iter(calls)
    while chunk := _next_chunk(remaining):
        yield chunk


def _next_chunk(calls: Iterator[Call]) -> list[Call]:
    chunk: list[Call] = []
    characters, plan, plan_characters = 0, None, 0
    for call in islice(calls, CHUNK_ROWS):
        if type(call) is not Call:
            raise TypeError(
                f"enqueue_many() takes what `some_task.prepare()` returns, not {call!r:.100}."
            )
        chunk.append(call)
        if call.plan is not plan:
            plan, plan_characters = call.plan, characters_of(call.plan)
        characters += len(call.payload) + plan_characters
        if characters > _CHUNK_CHARACTERS:
            break
    return chunk


# The name that `twins.py` calls it by.
Chunks = chunks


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
