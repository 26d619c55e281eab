"""Inserting many calls, a statement for each chunk of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from django_bgtasks.store import rows
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import Call
from django_bgtasks.store.plans import (
    blank_row,
    characters_of,
    columns_of,
    topics_of,
    with_instants,
)

_FIRST_ROWS = 1000
CHUNK_ROWS = 5000
# Escaped, and at four bytes a character, this still fits MariaDB's default packet of 16 MB.
_CHUNK_CHARACTERS = 2_000_000


class Chunks:
    """The calls in lists. The first is short, so that the database soon has work to do."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = iter(calls)
        self._rows = _FIRST_ROWS
        self._next: list[Call] = []
        self.may_have_more = True

    def __iter__(self) -> Iterator[list[Call]]:
        while self.may_have_more or self._next:
            self.read_ahead()
            chunk, self._next = self._next, []
            if chunk:
                yield chunk

    def read_ahead(self) -> None:
        if self._next or not self.may_have_more:
            return
        add, characters, options, plan_characters = self._next.append, 0, None, 0
        for call in islice(self._calls, self._rows):
            if type(call) is not Call:
                raise TypeError(
                    f"enqueue_many() takes what `some_task.prepare()` returns, not {call!r:.100}."
                )
            add(call)
            if call.options is not options:
                options, plan_characters = call.options, characters_of(call.options)
            characters += len(call.payload) + plan_characters
            if characters > _CHUNK_CHARACTERS:
                return
        self.may_have_more = len(self._next) == self._rows
        # Preparing a call takes about a quarter as long as storing it.
        self._rows = min(4 * self._rows, CHUNK_ROWS)


def insert(
    calls: list[Call],
    now: datetime,
    topics: set[str],
    *,
    keep_twins: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> Sequence[int]:
    """Return the ids in order, and add to `topics` those to wake after the commit."""
    plans = {
        options: with_instants(now, columns_of(options))
        for options in {call.options for call in calls}
    }
    shared: dict[str, Any] = {}
    varying: dict[str, list[Any]] = {"payload": [call.payload for call in calls]}
    for name in {name: None for columns in plans.values() for name in columns}:
        default = blank_row()[name]
        if len(values := {columns.get(name, default) for columns in plans.values()}) == 1:
            shared[name] = values.pop()
        else:
            varying[name] = [plans[call.options].get(name, default) for call in calls]
    if keep_twins:
        varying["unique_key"] = [call.unique_key for call in calls]
    if any(options.is_limited for options in plans):
        varying["limit_key"] = limits.declare(calls)
    topics.update(*map(topics_of, plans))
    return rows.insert_many(shared, varying, keep_twins=keep_twins, meanwhile=meanwhile)
