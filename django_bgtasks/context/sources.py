"""Defines the `Source` that a loop gets its items from, and the source for lists."""

import pickle
from collections.abc import Collection, Iterator
from hashlib import blake2b
from itertools import islice
from secrets import token_hex
from typing import Any, NamedTuple, Protocol

from django_bgtasks import codec
from django_bgtasks.db.sql import batches
from django_bgtasks.exceptions import Unstorable

# Each item comes after its cursor, which identifies it and says where to go on after it.
Chunk = list[tuple[object, Any]]


class Position(NamedTuple):
    """Says how many items a loop has finished, out of how many, and the last one's cursor."""

    done: int = 0
    total: int = 0
    cursor: Any = None

    @property
    def is_end(self) -> bool:
        return 0 < self.total <= self.done


class Source(Protocol):
    """Gives a loop its items, from any position."""

    @property
    def given(self) -> Collection[Any]:
        """The list or queryset as the task passed it."""

    def identity(self) -> tuple[str, list[float]]:
        """Return a digest that holds across attempts, and any times that may come from now()."""

    def resume(self, position: Position) -> tuple[Position, Iterator[Chunk]]:
        """Return where the loop goes on, which may be the start, and the items from there."""


class Items:
    """Goes through a collection in memory. An item's cursor is a digest of the items up to it.

    An index would skip unfinished items when a retry builds another list, say of the files left.
    """

    def __init__(self, items: Collection[object], chunk_size: int) -> None:
        self.given, self._chunk_size = items, chunk_size

    def identity(self) -> tuple[str, list[float]]:
        return "".join(map(digest, islice(self.given, 1))), []

    def resume(self, position: Position) -> tuple[Position, Iterator[Chunk]]:
        items = self._with_cursors()
        if _skip(items, position.done) != position.cursor:
            position, items = Position(), self._with_cursors()
        return position._replace(total=len(self.given)), batches(items, self._chunk_size)

    def cursor_after(self, count: int) -> object:
        return _skip(self._with_cursors(), count)

    def _with_cursors(self) -> Iterator[tuple[object, object]]:
        so_far = blake2b(digest_size=16)
        for item in self.given:
            so_far.update(digest(item).encode())
            yield so_far.hexdigest(), item


def _skip(items: Iterator[tuple[object, object]], count: int) -> object:
    """Pass over so many items, and return the last one's cursor."""
    return next(islice(items, count - 1, None), (None, None))[0] if count else None


def digest(value: object) -> str:
    """Return text that two values share only if they are the same. A `repr()` may hide data."""
    try:
        return codec.fingerprint(value)
    except Unstorable:
        try:
            # It is only hashed, and never loaded.
            return blake2b(pickle.dumps(value, protocol=5), digest_size=16).hexdigest()
        except Exception:
            return token_hex(16)  # Nothing can show that it is the same, so it matches nothing.
