"""Reads a queryset for a loop: by key, in chunks, with no cursor or transaction held open.

Django documents no way to ask what a queryset selects or how it is ordered, so this reads `query`.
tests/context/test_sources.py fails if that changes.
"""

import re
from collections import namedtuple
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models import Count, F, ForeignKey, IntegerField, Max, QuerySet, Value

from django_bgtasks import codec
from django_bgtasks.conf import settings
from django_bgtasks.context.sources import Chunk, Position, digest
from django_bgtasks.db.sql import batches
from django_bgtasks.exceptions import Unresumable, Unstorable

Rows = QuerySet[Any, Any]

_KEY, _END = "bgtasks_key", "bgtasks_end"
_PLACEHOLDERS = re.compile(r"%%|%s|\bIN \((?:%s, )+%s\)")
_CLOCK_READING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}([+-]\d\d:\d\d)?")


def source_of_rows(rows: Rows, chunk_size: int) -> "RowsByKey | PinnedRows":
    query = rows.query
    is_grouped = query.distinct or query.group_by is not None
    if (
        query.combinator
        or query.distinct_fields
        or (is_grouped and _selects_values(rows))
        or any(each.contains_over_clause for each in query.annotations.values())
    ):
        raise Unresumable(
            "iterate() fetches rows by key, which would change the rows of a union(), a "
            "window, distinct(*fields) or grouped values(). Pass list(queryset) instead."
        )
    if query.standard_ordering and not query.is_sliced and not query.extra_order_by:
        key, order = rows.model._meta.pk.attname, tuple(query.order_by)
        if order in ((), ("pk",), (key,)):
            return RowsByKey(rows, chunk_size, is_descending=False)
        if order in (("-pk",), (f"-{key}",)):
            return RowsByKey(rows, chunk_size, is_descending=True)
    return PinnedRows(rows, chunk_size)


class RowsByKey:
    """Goes through a queryset in the order of its key, which is the cursor."""

    def __init__(self, rows: Rows, chunk_size: int, *, is_descending: bool) -> None:
        self.given, self._chunk_size = rows, chunk_size
        self._rows = rows.order_by("-pk" if is_descending else "pk")
        self._beyond, self._up_to = ("lt", "gte") if is_descending else ("gt", "lte")

    def identity(self) -> tuple[str, list[float]]:
        return _identity(self._rows, "by key")

    def resume(self, position: Position) -> tuple[Position, Iterator[Chunk]]:
        rows, remaining = self._rows, self._after(self._rows, position.cursor)
        if _is_integer(rows.model._meta.pk):
            left, highest = remaining.aggregate(left=Count("pk"), highest=Max("pk")).values()
            # A loop that adds rows to its own table must still come to an end.
            rows = rows.filter(pk__lte=highest) if left else rows.none()
        else:
            left = remaining.count()
        return position._replace(total=position.done + left), self._chunks(rows, position.cursor)

    def _after(self, rows: Rows, key: object) -> Rows:
        return rows if key is None else rows.filter(**{f"pk__{self._beyond}": key})

    def _chunks(self, rows: Rows, last: object) -> Iterator[Chunk]:
        while keys := list(_keys(self._after(rows, last))[: self._chunk_size]):
            # By range, as a list of keys would cost the ORM microseconds for each.
            chunk = self._after(rows, last).filter(**{f"pk__{self._up_to}": keys[-1]})
            yield list(_fetch(chunk).items())
            last = keys[-1]


class PinnedRows:
    """Goes through an ordered or sliced queryset. The cursor is an index into its keys.

    The loop's own work may change that order or refill that slice, so the first attempt's keys
    are stored, and later attempts go through those.
    """

    def __init__(self, rows: Rows, chunk_size: int) -> None:
        self.given, self._chunk_size = rows, chunk_size
        self.keys: list[object] = []

    def identity(self) -> tuple[str, list[float]]:
        return _identity(self.given, "pinned")

    def pin(self) -> str:
        """Read the keys as they are now, and return the text to store for them."""
        self.keys = list(dict.fromkeys(_keys(self.given)[: settings.MAX_PAYLOAD]))
        try:
            return codec.encode(self.keys)
        except Unstorable as error:
            raise Unresumable(
                "iterate() stores the keys of a sliced or ordered queryset, and these do not fit "
                "in MAX_PAYLOAD. Drop the slice and order_by(): by key, any size works."
            ) from error

    def resume(self, position: Position) -> tuple[Position, Iterator[Chunk]]:
        start = position.cursor or 0
        total = position.done + len(self.keys) - start
        return position._replace(total=total), self._chunks(self.keys[start:], start)

    def _chunks(self, keys: list[object], start: int) -> Iterator[Chunk]:
        rows = self.given.all()
        rows.query.clear_limits()
        for batch in batches(enumerate(keys, start + 1), self._chunk_size):
            found = _fetch(rows.order_by().filter(pk__in=[key for _, key in batch]))
            yield [(cursor, found[key]) for cursor, key in batch if key in found]


def _identity(rows: Rows, kind: str) -> tuple[str, list[float]]:
    try:
        # Without the columns, which a deploy may add to.
        sql, params = _keys(rows).query.get_compiler(rows.db).as_sql()
    except EmptyResultSet:
        return "", []
    remaining = iter(params)
    values: list[object] = []
    times = []
    for placeholders in _PLACEHOLDERS.findall(sql):
        group = list(islice(remaining, placeholders.count("%s")))
        if len(group) == 1 and (time := _clock_reading(group[0])) is not None:
            times.append(time)
            values.append(None)
        else:
            # Only IN has several, and a set gives them in another order in each process.
            values.append(sorted(map(digest, group)))
    return codec.fingerprint([kind, rows.db, sql, values]), times


def _clock_reading(param: object) -> float | None:
    """Return a parameter in seconds, if it is a time with microseconds, as now() has."""
    # PostgreSQL is sent a datetime, and the other databases its text.
    if isinstance(param, datetime | str) and _CLOCK_READING.fullmatch(str(param)):
        with suppress(ValueError):
            return to_timestamp(datetime.fromisoformat(str(param)))
    return None


def to_timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _keys(rows: Rows) -> Rows:
    return rows.prefetch_related(None).values_list("pk", flat=True)


def _is_integer(key: object) -> bool:
    # The key of a model that inherits from another is a relation to that one's key.
    if isinstance(key, ForeignKey):
        return _is_integer(key.target_field)
    return isinstance(key, IntegerField)


def _selects_values(rows: Rows) -> bool:
    return bool(rows.query.selected or rows.query.values_select)


def _fetch(rows: Rows) -> dict[object, object]:
    """Return rows by key. A filter across a join may repeat one, and then it counts once."""
    found: dict[object, object] = {}
    pairs = _values_with_keys(rows) if _selects_values(rows) else ((row.pk, row) for row in rows)
    for key, row in pairs:
        first = found.setdefault(key, row)
        if first is not row and (
            first != row
            or any(getattr(first, n, 0) != getattr(row, n, 0) for n in rows.query.annotation_select)
        ):
            raise Unresumable(
                f"iterate() keeps its place by key, but this queryset has different rows for the "
                f"key {key!r}. Iterate over the related model, or pass list(queryset)."
            )
    return found


def _values_with_keys(rows: Rows) -> list[tuple[object, object]]:
    """Fetch `values()` or `values_list()` with the key as one more column, and take it off."""
    keyed = rows.annotate(**{_KEY: F("pk")})
    # The constant tells a row of columns from a flat value, which may be a tuple or a dict too.
    found = list(keyed.annotate(**{_END: Value(_END)}))
    first = next(iter(found), None)
    if isinstance(first, dict) and _END in first:
        for row in found:
            del row[_END]
        return [(row.pop(_KEY), row) for row in found]
    if isinstance(first, tuple) and first[-1:] == (_END,):
        names = getattr(first, "_fields", ())[: len(first) - 2]
        make = namedtuple("Row", names)._make if names else tuple  # type: ignore[attr-defined]
        return [(row[-2], make(row[:-2])) for row in found]
    column = next(iter(rows.query.selected or rows.query.values_select))
    return list(keyed.values_list(_KEY, column))
