"""Counting attempts, for the charts and the metrics."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import Any, Self

from django.db.models import Q

from django_bgtasks.db import clock, deleting
from django_bgtasks.db.fields import Now
from django_bgtasks.db.transactions import BATCH, locking, transactional
from django_bgtasks.models import Tally
from django_bgtasks.store.attempt import Attempt, Verdict
from django_bgtasks.store.transitions import Locked

# The values of `Tally.period`. A merged attempt is counted once under each of the last three.
UNMERGED, MINUTE, HOUR, ALL_TIME = 0, 60, 3600, -1
_KEPT_FOR = {MINUTE: 2 * HOUR, HOUR: 8 * 24 * HOUR}
_MERGE_BATCH = 5 * BATCH
# Multiples of this add up exactly in any order, so merging never lowers a total by a rounding.
_GRAIN = 2**-16


@dataclass(slots=True)
class Counts:
    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    run_seconds: float = 0.0
    longest_run: float = 0.0
    wait_seconds: float = 0.0

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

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


class Tallies(dict[tuple[str, str], Counts]):
    """Counts by task name and queue, gathered in memory between writes."""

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

    def count_failures(self, rows: Iterable[Locked]) -> None:
        """Count failures that no attempt reported itself, such as crashes."""
        for row in rows:
            self[row.name, row.queue_name].failed += 1

    def write(self) -> None:
        """Insert the counts as new rows, which no other worker touches, and start again."""
        tally = Tally
        for counts in self.values():
            counts.run_seconds = round(counts.run_seconds / _GRAIN) * _GRAIN
            counts.wait_seconds = round(counts.wait_seconds / _GRAIN) * _GRAIN
        Tally.objects.bulk_create(
            tally(start=Now(), name=name, queue_name=queue_name, **asdict(counts))
            for (name, queue_name), counts in self.items()
        )
        self.clear()


def floor(moment: datetime, seconds: int) -> datetime:
    """Return the start of the period that holds `moment`. All time starts at the epoch."""
    stamp = 0 if seconds == ALL_TIME else moment.timestamp() // seconds * seconds
    return datetime.fromtimestamp(stamp, UTC)


def merge() -> bool:
    """Fold a batch of the workers' rows into their periods. Return whether more may be left."""
    # Looking first spares an idle worker SQLite's write lock.
    return Tally.objects.filter(period=UNMERGED).exists() and _merge()


@transactional
def _merge() -> bool:
    """Rows are replaced, never updated, and a locked one is passed over. So hosts never wait for
    each other; at worst a period has two rows, which add up the same.
    """
    if not (fresh := _take(Q(period=UNMERGED), _MERGE_BATCH)):
        return False
    merged: dict[tuple[int, datetime, str, str], Counts] = defaultdict(Counts)
    for _, _, start, name, queue_name, counts in fresh:
        for period in (MINUTE, HOUR, ALL_TIME):
            merged[period, floor(start, period), name, queue_name].add(counts)
    replaced = [row[0] for row in fresh]
    earliest = min(row[2] for row in fresh)
    since = [Q(period=each, start__gte=floor(earliest, each)) for each in (MINUTE, HOUR, ALL_TIME)]
    periods = Q(*since, _connector=Q.OR)
    for row_id, period, start, name, queue_name, counts in _take(periods, None):
        if (total := merged.get((period, start, name, queue_name))) is not None:
            total.add(counts)
            replaced.append(row_id)
    tally = Tally
    Tally.objects.bulk_create(
        tally(period=period, start=start, name=name, queue_name=queue_name, **asdict(counts))
        for (period, start, name, queue_name), counts in merged.items()
    )
    expired = [Q(period=period, start__lt=Now(-kept)) for period, kept in _KEPT_FOR.items()]
    replaced += [row[0] for row in _take(Q(*expired, _connector=Q.OR), 2 * _MERGE_BATCH)]
    deleting.where_in(Tally.objects.all(), "id", replaced)
    return len(fresh) == _MERGE_BATCH


def _take(condition: Q, limit: int | None) -> list[tuple[int, int, datetime, str, str, Counts]]:
    rows: Any = locking(Tally.objects.filter(condition))
    columns = ("id", "period", "start", "name", "queue_name", *Counts.names())
    return [
        (row_id, period, clock.aware(start), name, queue_name, Counts(*counts))
        for row_id, period, start, name, queue_name, *counts in rows.values_list(*columns)[:limit]
    ]
