"""Reads the loop places that version 0.1 stored, so that its unfinished tasks go on from them.

It named a place by the loop's call site and its items. The names here must stay as it made them.
"""

import dis
import re
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from types import CodeType
from typing import NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db.models import QuerySet

from django_bgtasks import codec
from django_bgtasks.context.querysets import Rows
from django_bgtasks.context.scopes import Scope
from django_bgtasks.context.sources import Items, Position, Source
from django_bgtasks.exceptions import Unstorable

_CLOCK_READING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class OldPlace(NamedTuple):
    """Says where 0.1 left a loop, and how it named the rows of the item that was unfinished."""

    name: str
    position: Position
    # For a list, what stood for that item. A queryset's cursors have not changed.
    next_mark: str | None = None

    def item_path(self, cursor: object) -> object:
        return self.name, self.next_mark or cursor


def call_site() -> str:
    """Name the `iterate` call under way by its function, and its turn among that one's calls."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return _site(frame.f_code, frame.f_lasti)


def find(scope: Scope, site: str, source: Source) -> OldPlace | None:
    """Return the place that 0.1 stored for the loop that is about to begin, if it still fits."""
    label = f"loop {site}"
    kind = scope.row_name(label, _identity(source.given))
    turn = scope.turns[kind] = scope.turns.get(kind, 0) + 1
    name = scope.row_name(label, kind, turn)
    if (text := scope.storage.read(name)) is None:
        return None
    stored = codec.decode(text)
    position = Position(stored["done"], stored["total"], stored["mark"])
    if not isinstance(source, Items):
        return OldPlace(name, position)
    marks = [None, *islice(_marks(source.given), position.done + 1), None]
    if marks[position.done : position.done + 1] != [position.cursor]:
        return None
    next_mark = marks[position.done + 1] if len(marks) > position.done + 1 else None
    return OldPlace(name, position._replace(cursor=source.cursor_after(position.done)), next_mark)


@lru_cache(maxsize=1024)
def _site(code: CodeType, offset: int) -> str:
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    return f"{code.co_qualname}:{sum(each.argval in ('iterate', 'aiterate') for each in before)}"


def _identity(given: Rows | Collection[object]) -> str:
    if not isinstance(given, QuerySet):
        return "".join(islice(_marks(given), 1))
    keys = given.values("pk")
    try:
        sql, params = keys.query.get_compiler(keys.db).as_sql()
    except EmptyResultSet:
        return ""
    values = [_CLOCK_READING.sub("", _ADDRESS.sub("", str(each))) for each in params]
    return codec.fingerprint([keys.db, sql, sorted(values)])


def _marks(items: Collection[object]) -> Iterator[str]:
    so_far = blake2b(digest_size=16)
    for item in items:
        try:
            text = codec.fingerprint(item)
        except Unstorable:
            text = _ADDRESS.sub("", repr(item))
        so_far.update(text.encode(errors="surrogatepass") + b"\n")
        yield so_far.hexdigest()
