"""Counts attempts for the charts and the metrics. No other module writes `Tally` rows.

Workers count in memory and insert unmerged rows, which `merge` folds into minutes, hours and
all time. Each figure is read in one statement, so a merge never shows as a dip or a jump.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

from django.db.models import Max, Q, QuerySet, Sum

from django_bgtasks.db import clock
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import delete_where_in
from django_bgtasks.db.transactions import BATCH, locking, transactional
from django_bgtasks.models import Tally
from django_bgtasks.store.attempt import Attempt, Verdict
from django_bgtasks.store.transitions import LockedTask

# The values of `Tally.period`. A merged attempt is counted once under each of the last three.
UNMERGED, MINUTE, HOUR, ALL_TIME = 0, 60, 3600, -1
_PERIODS = (MINUTE, HOUR, ALL_TIME)
_KEPT_FOR = {MINUTE: 2 * HOUR, HOUR: 8 * 24 * HOUR}
_MERGE_BATCH = 5 * BATCH
# Multiples of this add up exactly in any order, so merging never lowers a total by a rounding.
_RESOLUTION = 2**-16


@dataclass(slots=True)
class Counts:
    """Sums up a group of attempts. Its fields are the figures of a `Tally`."""

    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    run_seconds: float = 0.0
    longest_run: float = 0.0
    wait_seconds: float = 0.0

    @property
    def attempts(self) -> int:
        return self.succeeded + self.failed + self.retried

    @property
    def mean_run(self) -> float:
        return self.run_seconds / (self.attempts or 1)

    @property
    def mean_wait(self) -> float:
        return self.wait_seconds / (self.attempts or 1)

    @property
    def percent_unsuccessful(self) -> float:
        return 100 * (self.failed + self.retried) / (self.attempts or 1)

    def add(self, other: Self) -> None:
        self.succeeded += other.succeeded
        self.failed += other.failed
        self.retried += other.retried
        self.run_seconds += other.run_seconds
        self.longest_run = max(self.longest_run, other.longest_run)
        self.wait_seconds += other.wait_seconds


_FIGURES = [field.name for field in fields(Counts)]


class Tallies(dict[tuple[str, str], Counts]):
    """Gathers a worker's counts in memory, by task name and queue, until `write` is called."""

    def __missing__(self, key: tuple[str, str]) -> Counts:
        return self.setdefault(key, Counts())

    def count(self, attempts: Iterable[Attempt]) -> None:
        succeeded, retry, failed = Verdict.SUCCEEDED, Verdict.RETRY, Verdict.FAILED
        for attempt in attempts:
            verdict = attempt.outcome.verdict
            if verdict is succeeded:
                (counts := self[attempt.name, attempt.claim.queue_name]).succeeded += 1
            elif verdict is retry:
                (counts := self[attempt.name, attempt.claim.queue_name]).retried += 1
            elif verdict is failed:
                (counts := self[attempt.name, attempt.claim.queue_name]).failed += 1
            else:
                continue
            if attempt.due_in < 0:
                counts.wait_seconds -= attempt.due_in
            counts.run_seconds += attempt.duration
            if attempt.duration > counts.longest_run:
                counts.longest_run = attempt.duration

    def count_failures(self, rows: Iterable[LockedTask]) -> None:
        """Count failures that no attempt reported itself, such as crashes."""
        for row in rows:
            self[row.name, row.queue_name].failed += 1

    def write(self) -> None:
        """Insert the counts as new rows, which no other worker touches, and start again."""
        for counts in self.values():
            counts.run_seconds = round(counts.run_seconds / _RESOLUTION) * _RESOLUTION
            counts.wait_seconds = round(counts.wait_seconds / _RESOLUTION) * _RESOLUTION
        Tally.objects.bulk_create(
            Tally(start=Now(), name=name, queue_name=queue_name, **asdict(counts))
            for (name, queue_name), counts in self.items()
        )
        self.clear()


def _floor(moment: datetime, seconds: int) -> datetime:
    """Return the start of the period that holds `moment`. All time starts at the epoch."""
    stamp = 0 if seconds == ALL_TIME else moment.timestamp() // seconds * seconds
    return datetime.fromtimestamp(stamp, UTC)


def merge() -> bool:
    """Fold a batch of the workers' rows into their periods. Return whether more may be left."""
    # Check first, so that an idle worker does not take SQLite's write lock.
    return Tally.objects.filter(period=UNMERGED).exists() and _merge()


@transactional
def _merge() -> bool:
    # Rows are replaced rather than updated, and locked ones are skipped, so that hosts never wait
    # for each other. At worst a period has two rows, which add up to the same.
    if not (unmerged := _lock([Q(period=UNMERGED)], _MERGE_BATCH)):
        return False
    merged: dict[_Key, Counts] = defaultdict(Counts)
    for _, key, counts in unmerged:
        for period in _PERIODS:
            merged[_Key(period, _floor(key.start, period), key.name, key.queue_name)].add(counts)
    replaced = [row_id for row_id, _, _ in unmerged]
    earliest = min(key.start for _, key, _ in unmerged)
    recent = [Q(period=period, start__gte=_floor(earliest, period)) for period in _PERIODS]
    for row_id, key, counts in _lock(recent):
        if key in merged:
            merged[key].add(counts)
            replaced.append(row_id)
    Tally.objects.bulk_create(
        Tally(**key._asdict(), **asdict(counts)) for key, counts in merged.items()
    )
    expired = [Q(period=period, start__lt=Now(-kept)) for period, kept in _KEPT_FOR.items()]
    replaced += [row_id for row_id, _, _ in _lock(expired, 2 * _MERGE_BATCH)]
    delete_where_in(Tally.objects.all(), "id", replaced)
    return len(unmerged) == _MERGE_BATCH


class _Key(NamedTuple):
    period: int
    start: datetime
    name: str
    queue_name: str


def _lock(any_of: list[Q], limit: int | None = None) -> list[tuple[int, _Key, Counts]]:
    """Lock and read the rows that match any of the conditions, with their ids."""
    rows = locking(Tally.objects.filter(Q(*any_of, _connector=Q.OR)))
    values = rows.values_list("id", *_Key._fields, *_FIGURES)[:limit]
    return [
        (row_id, _Key(period, clock.aware(start), name, queue_name), Counts(*figures))
        for row_id, period, start, name, queue_name, *figures in values
    ]


class Span(NamedTuple):
    """Describes a chart's range: the latest `points` steps of `step` seconds, up to now."""

    step: int
    points: int

    def start(self, now: datetime) -> datetime:
        return _floor(now, self.step) - timedelta(seconds=self.step * (self.points - 1))


SPANS = {"hour": Span(MINUTE, 60), "day": Span(HOUR, 24), "week": Span(3 * HOUR, 56)}


def totals() -> dict[tuple[str, str], Counts]:
    """Return all attempts ever, by task name and queue. No figure ever goes down."""
    rows = Tally.objects.filter(period__in=(UNMERGED, ALL_TIME))
    return {
        (name, queue): Counts(*sums) for name, queue, *sums in _sums(rows, "name", "queue_name")
    }


def series(span: Span, now: datetime) -> list[tuple[datetime, Counts]]:
    """Return the start of each step, oldest first, with the attempts that ended in it."""
    first = span.start(now)
    steps = {first + timedelta(seconds=span.step * n): Counts() for n in range(span.points)}
    for start, *sums in _sums(_within(span, now), "start"):
        if (counts := steps.get(_floor(clock.aware(start), span.step))) is not None:
            counts.add(Counts(*sums))
    return list(steps.items())


def by_name(span: Span, now: datetime) -> dict[str, Counts]:
    """Return the attempts that ended within `span`, by task name."""
    return {name: Counts(*sums) for name, *sums in _sums(_within(span, now), "name")}


def _within(span: Span, now: datetime) -> QuerySet[Tally]:
    period = MINUTE if span.step < HOUR else HOUR
    return Tally.objects.filter(period__in=(UNMERGED, period), start__gte=span.start(now))


def _sums(rows: QuerySet[Tally], *keys: str) -> list[tuple[Any, ...]]:
    figures = {
        f"all_{name}": Max(name) if name == "longest_run" else Sum(name) for name in _FIGURES
    }
    return list(rows.values_list(*keys).annotate(**figures))
