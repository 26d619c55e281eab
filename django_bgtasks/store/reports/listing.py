"""Finds a page of tasks, at a cost that does not grow with the table.

Where no index serves a filter, a page searches one window of rows and says how far it got.
"""

from bisect import bisect_left
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Q, QuerySet

from django_bgtasks.db import clock
from django_bgtasks.db.sql import among, batches
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.status import IN_STATUS_INDEX, Status, status_in
from django_bgtasks.store.reports import scans
from django_bgtasks.store.reports.scans import Scan
from django_bgtasks.store.reports.search import Redact, Search
from django_bgtasks.validators import LARGEST_ID

# How many rows of one index a page may look at. Matching text costs more for each row.
WINDOW = 50_000
_SEARCH_COST = 3
_NOT_COLUMNS = ("statuses", "search", "redact", "span")
# With more groups of ready tasks than this, one scan of all ids is quicker than one for each.
_MOST_READY_GROUPS = 8
# Ids follow creation times to within the length of one INSERT.
_ID_DISORDER = timedelta(minutes=5)
HEAVY_FIELDS = ("payload", "encoded_result", "terms")

# No index has these orders, so they are only offered for up to `MOST_SORTED` tasks.
SORTED_IN_MEMORY = ("priority", "run_after", "started_at", "finished_at")
MOST_SORTED = 5000
ORDERINGS = [sign + name for name in ("id", "created_at", *SORTED_IN_MEMORY) for sign in ("", "-")]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NULLS_LAST = 10**20


@dataclass(frozen=True, kw_only=True)
class Filters:
    """Says which tasks to list. A task must match every filter that is set."""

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
    search: str = ""
    # These two say how `search` is read. See `Search`.
    redact: Redact | None = None
    span: tuple[datetime, datetime] | None = None

    @property
    def text_search(self) -> Search:
        return Search(self.search, self.redact, self.span)

    def as_q(self) -> Q:
        lookups = {"created_after": "created_at__gte", "created_before": "created_at__lt"}
        q = status_in(*map(Status, self.statuses))
        for name in (each.name for each in fields(self)):
            if name not in _NOT_COLUMNS and (value := getattr(self, name)) is not None:
                q &= Q((lookups.get(name, name), value))
        return q & self.text_search.as_q()


class Page(NamedTuple):
    """Holds one page of tasks, and says where the next one begins."""

    tasks: list[Task]
    # Pass it as `cursor` to go on. None means that nothing further matches.
    next_cursor: int | None
    # The window ended before the page was full: it may be short, or empty, with more to come.
    stopped_early: bool


def matching(filters: Filters) -> QuerySet[Task]:
    """Return every match, to act on. Unlike a page, this has no bound on its cost."""
    tasks = Task.rows.filter(filters.as_q())
    if not filters.search:
        return tasks
    with_errors = tasks.filter(error_type__isnull=False).values_list("id", flat=True)
    false = list(filters.text_search.false_matches(with_errors))
    return tasks.exclude(pk__in=among(false)) if false else tasks


def page(
    filters: Filters, *, cursor: int | None = None, size: int = 50, oldest_first: bool = False
) -> Page:
    """Return the next tasks past `cursor` in the order of their ids, without `HEAVY_FIELDS`.

    A task whose id is searched for comes before all others.
    """
    first = _named(filters) if cursor is None else []
    room = size - len(first)
    search = _Search(filters, cursor, room + 1, oldest_first)
    ids = search.run()
    tasks = _load(first + ids[:room])
    if len(ids) > room:
        before_next = ids[0] + (-1 if oldest_first else 1)
        return Page(tasks, ids[room - 1] if room else before_next, stopped_early=False)
    return Page(tasks, search.stopped_at, stopped_early=search.stopped_at is not None)


def page_until(filters: Filters, last: int, *, size: int = 50, oldest_first: bool = False) -> Page:
    """Return the page that led to the cursor `last`. Its `next_cursor` goes further back."""
    step = 1 if oldest_first else -1
    found = page(filters, cursor=last + step, size=size, oldest_first=not oldest_first)
    if found.next_cursor is None:
        return found._replace(tasks=_load(_named(filters)) + found.tasks[::-1])
    return found._replace(tasks=found.tasks[::-1], next_cursor=found.next_cursor - step)


def sorted_page(
    filters: Filters, ordering: str, after: tuple[int, ...], size: int
) -> tuple[list[Task], tuple[int, ...]]:
    """Return the tasks past the position `after` in one of `ORDERINGS`, and the last position.

    A position is a task's id, preceded by its sort value if the order is sorted in memory. It is
    empty before the first page and after the last. Null values come last.
    """
    field, sign = ordering.removeprefix("-"), -1 if ordering.startswith("-") else 1
    if field not in SORTED_IN_MEMORY:
        found = page(filters, cursor=after[0] if after else None, size=size, oldest_first=sign > 0)
        return found.tasks, () if found.next_cursor is None else (found.next_cursor,)
    search = _Search(filters, None, MOST_SORTED + 1, oldest_first=False)
    ids = _named(filters) + search.run()
    if search.stopped_at is not None or len(ids) > MOST_SORTED:
        raise InvalidOption(
            f"Only up to {MOST_SORTED:,} tasks can be sorted by {ordering}. Narrow the list by "
            "status, ref or schedule_id, or order it by id or created_at.",
            "ordering",
        )
    positions = sorted(
        (_NULLS_LAST if value is None else sign * _as_number(value), task_id)
        for batch in batches(ids)
        for value, task_id in Task.rows.filter(pk__in=among(batch)).values_list(field, "id")
    )
    rest = [position for position in positions if position > after]
    tasks = _load([task_id for _, task_id in rest[:size]])
    return tasks, rest[size - 1] if len(rest) > size else ()


def _named(filters: Filters) -> list[int]:
    """Return the id that the search names, if its task matches. `_Search` leaves that one out."""
    if not (task_id := filters.text_search.task_id):
        return []
    tasks = Task.rows.filter(filters.as_q(), pk=task_id)
    return filters.text_search.true_matches(list(tasks.values_list("id", flat=True)))


def _load(ids: list[int]) -> list[Task]:
    """Return the tasks that still exist, in the order of `ids`."""
    tasks = {task.pk: task for task in Task.rows.filter(pk__in=among(ids)).defer(*HEAVY_FIELDS)}
    return [tasks[task_id] for task_id in ids if task_id in tasks]


def _as_number(value: int | datetime) -> int:
    if isinstance(value, int):
        return value
    return (clock.aware(value) - _EPOCH) // timedelta(microseconds=1)


class _Search:
    """Finds the ids of the first `wanted` matches, in indexes that together hold every match."""

    def __init__(
        self, filters: Filters, cursor: int | None, wanted: int, oldest_first: bool
    ) -> None:
        self.filters, self.wanted, self.oldest_first = filters, wanted, oldest_first
        self.window = WINDOW // _SEARCH_COST if filters.search else WINDOW
        self.id_range = _id_range(filters)
        if cursor is not None:
            self.id_range &= Q(id__gt=cursor) if oldest_first else Q(id__lt=cursor)
        if named_id := filters.text_search.task_id:
            self.id_range &= ~Q(id=named_id)
        self.ids: set[int] = set()
        # If a window ended before its index did: the id up to which every index was read.
        self.stopped_at: int | None = None

    def run(self) -> list[int]:
        """Return the ids in order. Those past `stopped_at` are left out, as they may have gaps."""
        filters = self.filters
        statuses = set(filters.statuses or Status.values)
        if filters.ref is not None:
            self._scan(scans.with_value("ref", filters.ref))
        elif filters.schedule_id is not None:
            self._scan(scans.with_value("schedule_id", filters.schedule_id))
        elif (Status.SUCCEEDED in statuses and not self._try_succeeded()) or (
            Status.READY in statuses and not self._try_ready()
        ):
            self._scan(Scan())
        else:
            if Status.RUNNING in statuses:
                self._sort(scans.running())
            indexed = [status.value for status in IN_STATUS_INDEX if status in statuses]
            self._scan(*(scans.with_value("status", status) for status in indexed))
        sign = 1 if self.oldest_first else -1
        last = LARGEST_ID if self.stopped_at is None else sign * self.stopped_at
        return sorted((id for id in self.ids if sign * id <= last), reverse=not self.oldest_first)

    def _try_succeeded(self) -> bool:
        """Find the succeeded tasks by an index. Return False if none is cheap enough."""
        name = self.filters.name
        return name is not None and self._sort_if_few(scans.ended(name))

    def _try_ready(self) -> bool:
        """Find the ready tasks by their index. Return False if that would cost too much."""
        queue_name = self.filters.queue_name
        if self._sort_if_few(scans.ready(queue_name)):
            return True
        groups = [each for each in scans.ready_groups() if queue_name in (None, each.queue_name)]
        if len(groups) > _MOST_READY_GROUPS:
            return False
        self._scan(*(scans.ready(each.queue_name, each.claim_order) for each in groups))
        return True

    def _sort_if_few(self, scan: Scan) -> bool:
        few = self.window // 2
        if scans.read(scan.rows().values_list(scan.order[0])[few : few + 1]):
            return False
        self._sort(scan)
        return True

    def _sort(self, scan: Scan) -> None:
        """Search the whole of a range that is not in id order."""
        # Adding zero keeps the database from walking the primary key instead.
        rows = scan.rows().alias(place=F("id") + 0).filter(self.id_range)
        self._add_matches(rows.order_by("place" if self.oldest_first else "-place"))

    def _scan(self, *ranges: Scan) -> None:
        """Search ranges that are in id order, each as far as its share of the window."""
        for scan in ranges:
            share = max(1, self.window // len(ranges))
            rows = scan.rows(backwards=not self.oldest_first).filter(self.id_range)
            window_end = scans.read(rows.values_list("id")[share - 1 : share + 1])
            if len(window_end) == 2:
                [last] = window_end[0]
                rows = rows.filter(Q(id__lte=last) if self.oldest_first else Q(id__gte=last))
                nearest = min if self.oldest_first else max
                self.stopped_at = (
                    last if self.stopped_at is None else nearest(self.stopped_at, last)
                )
            self._add_matches(rows)

    def _add_matches(self, rows: QuerySet[Task]) -> None:
        found = rows.filter(self.filters.as_q()).values_list("id")
        ids = [id for (id,) in scans.read(found[: self.wanted])]
        matches = self.filters.text_search.true_matches(ids)
        if len(matches) < len(ids):
            # Rare, and `rows` is no longer than a window.
            matches = self.filters.text_search.true_matches([id for (id,) in scans.read(found)])
        self.ids.update(matches[: self.wanted])


def _id_range(filters: Filters) -> Q:
    """Turn the creation times, which have no index, into a range of ids by bisecting the table."""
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
