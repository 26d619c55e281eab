"""Reads the loop places that version 0.1 stored, so that its unfinished tasks go on from them.

It named a place by the loop's name or call site, and by a digest of its items that some other
loops shared. In doubt a loop starts over. The names here must stay as 0.1 made them.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from django.core.exceptions import EmptyResultSet
from django.db.models import QuerySet

from django_bgtasks import codec
from django_bgtasks.context.scopes import Scope
from django_bgtasks.context.sources import Items, Position, Source
from django_bgtasks.exceptions import Unstorable

# The name of an unnamed loop's row, which begins with its function and its turn in that.
_UNNAMED = re.compile(r"(loop [\w.<>]+:\d+) \w{32}")


class OldPlace(NamedTuple):
    """Says where 0.1 left a loop, and how it named the rows of the item that was unfinished."""

    name: str
    position: Position
    # For a list, what stood for that item. A queryset's cursors have not changed.
    next_mark: str | None = None

    def item_path(self, cursor: object) -> object:
        return self.name, self.next_mark or cursor


def find(scope: Scope, name: str | None, source: Source) -> OldPlace | None:
    """Return the place that 0.1 stored for the loop that is about to begin, unless in doubt."""
    if not scope.storage.old_places or (identity := _identity(source.given)) is None:
        return None
    if name is None:
        labels = {found[1] for row in scope.storage.old_places if (found := _UNNAMED.match(row))}
    else:
        labels = {f"loop {name}"}
    rows = [
        scope.row_name(label, scope.row_name(label, identity), turn)
        for label in labels
        for turn in (1, 2)
    ]
    rows = [row for row in rows if row in scope.storage.old_places]
    # Each place goes to one loop at most.
    places = [codec.decode(scope.storage.old_places.pop(row)) for row in rows]
    if len(places) != 1:
        return None
    position = Position(places[0]["done"], places[0]["total"], places[0]["mark"])
    if name is None and position.is_end:
        return None  # The retry may have passed over the loop that finished.
    if not isinstance(source, Items):
        return OldPlace(rows[0], position)
    marks = dict(islice(enumerate(_marks(source.given), 1), position.done + 1))
    if marks.get(position.done) != position.cursor:
        return None
    position = position._replace(cursor=source.cursor_after(position.done))
    return OldPlace(rows[0], position, marks.get(position.done + 1))


def _identity(given: Collection[object]) -> str | None:
    """Return the digest that 0.1 made of a loop's items, if no other items could have had it."""
    if not isinstance(given, QuerySet):
        return next(_marks(given), None)
    keys = given.values("pk")
    try:
        sql, params = keys.query.get_compiler(keys.db).as_sql()
    except EmptyResultSet:
        return None
    # It sorted the parameters, so two of one type may have changed places. It also erased times
    # and addresses. Those stay in here, so that such a query matches no place.
    if len({type(each) for each in params}) < len(set(map(repr, params))):
        return None
    return codec.fingerprint([keys.db, sql, sorted(map(str, params))])


def _marks(items: Collection[object]) -> Iterator[str]:
    """Yield a digest of the items so far, up to one that 0.1 knew only by how it prints."""
    so_far = blake2b(digest_size=16)
    with suppress(Unstorable):
        for item in items:
            so_far.update(f"{codec.fingerprint(item)}\n".encode())
            yield so_far.hexdigest()
