"""Pages of tasks that cost the same however many there are.

Where no index serves a filter, a page looks at one window of rows and says how far it got.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Q, QuerySet, Value
from django.db.models.functions import Lower
from django.db.models.lookups import Contains

from django_bgtasks.db import clock
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import among
from django_bgtasks.models import Task
from django_bgtasks.options import LARGEST_ID
from django_bgtasks.status import Status, status_in
from django_bgtasks.store.reports import scans
from django_bgtasks.store.reports.scans import Scan

# How many rows of one index a page may look at. Matching text costs more for each row.
WINDOW = 50_000
_SEARCH_COST = 3
_SEARCHED = ("name", "title", "ref", "error_type")
_MOST_LANES = 8
# Ids follow creation times to within the length of one INSERT.
_ID_DISORDER = timedelta(minutes=5)
HEAVY_FIELDS = ("payload", "encoded_result", "terms")


@dataclass(frozen=True, kw_only=True)
class Filters:
    """Each one that is set narrows the list."""

    statuses: tuple[str, ...] = ()
    name: str | None = None
    queue_name: str | None = None
    error_type: str | None = None
    ref: str | None = None
    schedule_id: int | None = None
    worker_id: int | None = None
    priority: int | None = None
    # From the first, inclusive, to the second, exclusive.
    created_after: datetime | None = None
    created_before: datetime | None = None
    # Words that must each be in the name, title, ref or error type. Never in the arguments.
    search: str = ""

    def as_q(self) -> Q:
        lookups = {"created_after": "created_at__gte", "created_before": "created_at__lt"}
        q = status_in(*map(Status, self.statuses))
        for name in (each.name for each in fields(self)):
            if name not in ("statuses", "search") and (value := getattr(self, name)) is not None:
                q &= Q((lookups.get(name, name), value))
        for word in self.search.split():
            q &= containing(word, _SEARCHED)
        return q


def containing(text: str, columns: Iterable[str]) -> Q:
    """Match the rows that have `text` in any of `columns`, whatever its case."""
    if queue_connection().vendor == "sqlite" and not text.isascii():
        # SQLite knows the case of ASCII letters only. Its patterns are matched by Python.
        return Q(*((f"{column}__iregex", re.escape(text)) for column in columns), _connector=Q.OR)
    # On MySQL these columns compare as bytes, so `icontains` would mind the case.
    return Q(*(Contains(Lower(column), Lower(Value(text))) for column in columns), _connector=Q.OR)


class Page(NamedTuple):
    tasks: "list[Task]"
    # Pass it as `cursor` to go on. None means that nothing further matches.
    next_cursor: int | None
    # The window ended before the page was full: it may be short, or empty, with more to come.
    stopped_early: bool


def matching(filters: Filters) -> "QuerySet[Task]":
    """All that matches, with no bound on the cost: for acting on, not for showing."""
    return Task.rows.filter(filters.as_q())


def page(
    filters: Filters, *, cursor: int | None = None, size: int = 50, oldest_first: bool = False
) -> Page:
    """Return the next tasks past `cursor` in the order of their ids, without `HEAVY_FIELDS`."""
    walk = _Walk(filters, cursor, size + 1, oldest_first)
    walk.run()
    ids = walk.certain_ids()
    tasks = Task.rows.filter(pk__in=among(ids[:size])).defer(*HEAVY_FIELDS)
    shown = list(tasks.order_by("id" if oldest_first else "-id"))
    if len(ids) > size:
        return Page(shown, ids[size - 1], stopped_early=False)
    return Page(shown, walk.horizon, stopped_early=walk.horizon is not None)


def all_ids(filters: Filters, most: int) -> list[int] | None:
    """Return every match, or None if there are more than `most` or one window cannot tell."""
    walk = _Walk(filters, None, most + 1, oldest_first=False)
    walk.run()
    return None if walk.horizon is not None or len(walk.ids) > most else sorted(walk.ids)


class _Walk:
    """Gathers ids from the indexes that together hold every match."""

    def __init__(
        self, filters: Filters, cursor: int | None, wanted: int, oldest_first: bool
    ) -> None:
        self.filters, self.wanted, self.oldest_first = filters, wanted, oldest_first
        self.window = WINDOW // _SEARCH_COST if filters.search else WINDOW
        self.remaining = _id_range(filters)
        if cursor is not None:
            self.remaining &= Q(id__gt=cursor) if oldest_first else Q(id__lt=cursor)
        self.ids: set[int] = set()
        # The last id up to which every index was read, if one was left unfinished.
        self.horizon: int | None = None

    def run(self) -> None:
        filters = self.filters
        statuses = set(filters.statuses or Status.values)
        if filters.ref is not None:
            self._follow(scans.by_id_within("ref", filters.ref))
        elif filters.schedule_id is not None:
            self._follow(scans.by_id_within("schedule_id", filters.schedule_id))
        elif (Status.SUCCEEDED in statuses and not self._take_succeeded()) or (
            Status.READY in statuses and not self._take_ready()
        ):
            self._follow(Scan())
        else:
            if Status.RUNNING in statuses:
                self._take(scans.running())
            self._follow(*(scans.aside(status) for status in scans.ASIDE if status in statuses))

    def certain_ids(self) -> list[int]:
        """The ids in order, up to where no match can have been missed."""
        sign = 1 if self.oldest_first else -1
        last = LARGEST_ID if self.horizon is None else sign * self.horizon
        return sorted((id for id in self.ids if sign * id <= last), reverse=not self.oldest_first)

    def _take_succeeded(self) -> bool:
        name = self.filters.name
        return name is not None and self._take_if_few(scans.ended(name))

    def _take_ready(self) -> bool:
        queue_name = self.filters.queue_name
        if self._take_if_few(scans.ready(queue_name)):
            return True
        lanes = [lane for lane in scans.ready_lanes() if queue_name in (None, lane.queue_name)]
        if len(lanes) > _MOST_LANES:
            return False
        self._follow(*(scans.ready(lane.queue_name, lane.claim_order) for lane in lanes))
        return True

    def _take_if_few(self, scan: Scan) -> bool:
        few = self.window // 2
        if scans.read(scan.rows().values_list(scan.order[0])[few : few + 1]):
            return False
        self._take(scan)
        return True

    def _take(self, scan: Scan) -> None:
        """Sort all of an index that is not in the order of ids."""
        # The sum keeps the database from walking the primary key instead.
        order = F("id") + 0
        rows = scan.rows().alias(place=order).filter(self.remaining)
        self._add(rows.order_by("place" if self.oldest_first else "-place"))

    def _follow(self, *indexes: Scan) -> None:
        """Read on in indexes that are in the order of ids. They share one window."""
        for scan in indexes:
            self._read(scan, max(1, self.window // len(indexes)))

    def _read(self, scan: Scan, window: int) -> None:
        rows = scan.rows(backwards=not self.oldest_first).filter(self.remaining)
        edge = scans.read(rows.values_list("id")[window - 1 : window + 1])
        if len(edge) < 2:
            self._add(rows)
            return
        last = edge[0][0]
        self._add(rows.filter(Q(id__lte=last) if self.oldest_first else Q(id__gte=last)))
        nearest = min if self.oldest_first else max
        self.horizon = last if self.horizon is None else nearest(self.horizon, last)

    def _add(self, rows: "QuerySet[Task]") -> None:
        found = rows.filter(self.filters.as_q()).values_list("id")[: self.wanted]
        self.ids.update(id for (id,) in scans.read(found))


def _id_range(filters: Filters) -> Q:
    """Narrow the ids to those around the dates, which have no index, by bisecting the table."""
    if filters.created_after is None and filters.created_before is None:
        return Q()
    ids = Task.rows.order_by("id").values_list("id", flat=True)
    first, last = ids.first() or 0, ids.last() or 0
    if last - first < WINDOW:
        return Q()
    marks = range(first, last + 1, max(WINDOW // 10, 1))

    def marks_before(moment: datetime, shift: timedelta) -> int:
        def has_reached(mark: int) -> bool:
            created = ids.filter(id__gte=mark).values_list("created_at", flat=True).first()
            return created is None or clock.aware(created) - shift >= clock.aware(moment)

        return bisect_left(marks, True, key=has_reached)

    q = Q()
    if filters.created_after and (index := marks_before(filters.created_after, -_ID_DISORDER)):
        q &= Q(id__gte=marks[index - 1])
    if filters.created_before:
        if (index := marks_before(filters.created_before, _ID_DISORDER)) < len(marks):
            q &= Q(id__lt=marks[index])
    return q
