"""Going through a queryset by key, a chunk at a time, with no cursor or transaction held open."""

import re
from collections.abc import Iterator
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models import Count, F, IntegerField, Max, query
from django.db.models.utils import create_namedtuple_class

from django_bgtasks import codec
from django_bgtasks.conf import settings
from django_bgtasks.context.sources import Chunk, Position, without_addresses
from django_bgtasks.exceptions import Unresumable, Unstorable
from django_bgtasks.store.sql import batches

_KEY = "bgtasks_key"
_CLOCK_READING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}")


class Rows:
    """A queryset in the order of its key, which is the mark. Memory stays flat."""

    def __init__(self, queryset: Any, chunk_size: int) -> None:
        self._queryset = queryset
        self._chunk_size = chunk_size
        sql = queryset.query
        is_grouped = sql.distinct or sql.group_by is not None
        if (
            sql.combinator
            or sql.distinct_fields
            or (is_grouped and self._queryset._fields is not None)
            or any(each.contains_over_clause for each in sql.annotations.values())
        ):
            raise Unresumable(
                "iterate() fetches rows by key, which would change the rows of a union(), a "
                "window, distinct(*fields) or grouped values(). Pass list(queryset) instead."
            )
        key = queryset.model._meta.pk
        orders = {(): "pk"} | {
            (sign + name,): f"{sign}pk" for sign in ("", "-") for name in ("pk", key.attname)
        }
        is_plain = sql.standard_ordering and not sql.is_sliced and not sql.extra_order_by
        # None if the queryset has an order of its own, or a slice.
        self.order = orders.get(tuple(sql.order_by)) if is_plain else None

    def identity(self) -> str:
        # Without the columns, which a deploy may add to, and with any reading of now() left out.
        keys = self._queryset.values("pk")
        try:
            sql, params = keys.query.get_compiler(keys.db).as_sql()
        except EmptyResultSet:
            return ""
        values = [_CLOCK_READING.sub("", without_addresses(str(each))) for each in params]
        # Sorted, since the members of a set come in another order in each process.
        return codec.fingerprint([keys.db, sql, sorted(values)])

    def resume(self, position: Position) -> tuple[Position, Iterator[Chunk]]:
        rows = self._queryset.order_by(self.order)
        remaining = self._after(rows, position.mark)
        if _is_integer(rows.model._meta.pk):
            left, highest = remaining.aggregate(left=Count("pk"), highest=Max("pk")).values()
            # A loop that adds rows to its own table must still come to an end.
            rows = rows.filter(pk__lte=highest) if left else rows.none()
        else:
            left = remaining.count()
        return position._replace(total=position.done + left), self._chunks(rows, position.mark)

    def _after(self, rows: Any, key: Any) -> Any:
        if key is None:
            return rows
        return rows.filter(pk__gt=key) if self.order == "pk" else rows.filter(pk__lt=key)

    def _chunks(self, rows: Any, last: Any) -> Iterator[Chunk]:
        all_keys = rows.prefetch_related(None).values_list("pk", flat=True)
        while keys := list(self._after(all_keys, last)[: self._chunk_size]):
            # By range, as a list of keys would cost the ORM microseconds for each.
            span = {"pk__lte" if self.order == "pk" else "pk__gte": keys[-1]}
            yield list(_by_key(self._after(rows, last).filter(**span)).items())
            last = keys[-1]


class PinnedRows(Rows):
    """A queryset with an order of its own, or a slice. The mark is an index into its keys.

    The loop's own work may change that order or refill that slice, so the first attempt's keys
    are stored, and later attempts go through those.
    """

    keys: list[Any]

    def list_keys(self) -> str:
        keys = self._queryset.prefetch_related(None).values_list("pk", flat=True)
        self.keys = list(dict.fromkeys(keys[: settings.MAX_PAYLOAD]))
        try:
            return codec.encode(self.keys)
        except Unstorable as error:
            raise Unresumable(
                "iterate() stores the keys of a sliced or ordered queryset, and these do not fit "
                "in MAX_PAYLOAD. Drop the slice and order_by(): by key, any size works."
            ) from error

    def resume(self, position: Position) -> tuple[Position, Iterator[Chunk]]:
        start = position.mark or 0
        total = position.done + len(self.keys) - start
        return position._replace(total=total), self._pinned_chunks(start)

    def _pinned_chunks(self, start: int) -> Iterator[Chunk]:
        rows = self._queryset.all()
        rows.query.clear_limits()
        for batch in batches(enumerate(self.keys[start:], start + 1), self._chunk_size):
            found = _by_key(rows.order_by().filter(pk__in=[key for _, key in batch]))
            yield [(mark, found[key]) for mark, key in batch if key in found]


def _is_integer(key: Any) -> bool:
    """The key of a model that inherits from another is a relation to that one's key."""
    return _is_integer(key.target_field) if key.is_relation else isinstance(key, IntegerField)


def _by_key(rows: Any) -> dict[Any, Any]:
    """Fetch rows. A filter across a join may repeat one, and then it counts once."""
    found: dict[Any, Any] = {}
    for key, row in _keyed(rows):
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


def _keyed(rows: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each row with its key, which `values()` may have left out."""
    shape = rows._iterable_class
    if rows._fields is None:
        yield from ((instance.pk, instance) for instance in rows)
        return
    rows = rows.annotate(**{_KEY: F("pk")})
    if shape is query.FlatValuesListIterable:
        rows._iterable_class = query.ValuesListIterable
    for row in rows:
        if shape is query.ValuesIterable:
            yield row.pop(_KEY), row
        elif shape is query.NamedValuesListIterable:
            yield row[-1], create_namedtuple_class(*row._fields[: len(row) - 1])(*row[:-1])
        else:
            yield row[-1], row[0] if shape is query.FlatValuesListIterable else row[:-1]
