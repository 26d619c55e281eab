"""Reading the tallies. Each figure is one statement, so a merge never shows as a dip or a jump."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Max, QuerySet, Sum

from django_bgtasks.db import clock
from django_bgtasks.models import Tally
from django_bgtasks.store.stats import ALL_TIME, HOUR, MINUTE, UNMERGED, Counts, floor


class Span(NamedTuple):
    """The latest `points` steps of time, the last of them unfinished."""

    step: int
    points: int

    def start(self, now: datetime) -> datetime:
        return floor(now, self.step) - timedelta(seconds=self.step * (self.points - 1))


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
        if (counts := steps.get(floor(clock.aware(start), span.step))) is not None:
            counts.add(Counts(*sums))
    return list(steps.items())


def by_name(span: Span, now: datetime) -> dict[str, Counts]:
    return {name: Counts(*sums) for name, *sums in _sums(_within(span, now), "name")}


def _within(span: Span, now: datetime) -> "QuerySet[Any]":
    period = MINUTE if span.step < HOUR else HOUR
    return Tally.objects.filter(period__in=(UNMERGED, period), start__gte=span.start(now))


def _sums(rows: "QuerySet[Any]", *keys: str) -> list[Any]:
    figures = {
        f"all_{name}": Max(name) if name == "longest_run" else Sum(name) for name in Counts.names()
    }
    return list(rows.values_list(*keys).annotate(**figures))
