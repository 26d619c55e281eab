"""Lays out the overview's bar charts, each an SVG that is one unit wide for each time step."""

from collections.abc import Callable
from datetime import datetime
from math import floor, log10
from typing import NamedTuple

from django.utils import dateformat, timezone
from django.utils.translation import gettext as _

from django_bgtasks.presentation import formatting
from django_bgtasks.store.stats import HOUR, Counts, Span

HEIGHT = 100
_MIN_BAR_HEIGHT = 1.5


class Series(NamedTuple):
    """Describes a figure to plot, in the colour of the status that `colour` names."""

    colour: str
    label: str
    value: Callable[[Counts], float]


class Bar(NamedTuple):
    """Holds the rectangle of one series in one time step."""

    colour: str
    top: str
    height: str


class Column(NamedTuple):
    """Holds the stacked bars of one time step."""

    tooltip: str
    bars: list[Bar]


class Chart(NamedTuple):
    """Holds all that the template needs to draw one chart."""

    title: str
    # The colour, label and total of each series.
    legend: list[tuple[str, str, str]]
    columns: list[Column]
    # The value at the top edge, or empty if there is nothing to draw.
    maximum: str
    ticks: list[str]


def build(span: Span, steps: list[tuple[datetime, Counts]]) -> list[Chart]:
    succeeded = Series("succeeded", _("succeeded"), lambda counts: counts.succeeded)
    failed = Series("failed", _("failed"), lambda counts: counts.failed)
    retried = Series("scheduled", _("retried"), lambda counts: counts.retried)
    waited = Series("running", _("on average"), lambda counts: counts.mean_wait)
    return [
        _chart(_("Throughput"), [succeeded], formatting.number, span, steps),
        _chart(_("Failures"), [failed, retried], formatting.number, span, steps),
        _chart(_("Waiting time"), [waited], formatting.duration, span, steps),
    ]


def _chart(
    title: str,
    stack: list[Series],
    format_value: Callable[[float], str],
    span: Span,
    steps: list[tuple[datetime, Counts]],
) -> Chart:
    maximum = _round_up(max(sum(each.value(counts) for each in stack) for _, counts in steps))
    ticks, tick_format = (7, "D") if span.step > HOUR else (4, "H:i")
    total, columns = Counts(), []
    for start, counts in steps:
        total.add(counts)
        bars, top = [], float(HEIGHT)
        for each in stack:
            if value := each.value(counts):
                height = max(HEIGHT * value / maximum, _MIN_BAR_HEIGHT)
                top -= height
                bars.append(Bar(each.colour, f"{top:.1f}", f"{height:.1f}"))
        values = ", ".join(f"{format_value(each.value(counts))} {each.label}" for each in stack)
        columns.append(Column(f"{_format_time(start, 'D H:i')} · {values}", bars))
    return Chart(
        title,
        [(each.colour, each.label, format_value(each.value(total))) for each in stack],
        columns,
        format_value(maximum) if maximum else "",
        [_format_time(start, tick_format) for start, _ in steps[:: len(steps) // ticks]],
    )


def _round_up(value: float) -> float:
    """Return the next round number, for the top of an axis."""
    if value <= 0:
        return 0
    unit: float = 10 ** floor(log10(value))
    steps = (1, 2, 3, 4, 5, 6, 8, 10) if unit == 1 else (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
    return next(step * unit for step in steps if step * unit >= value or step == 10)


def _format_time(moment: datetime, time_format: str) -> str:
    return dateformat.format(timezone.localtime(moment), time_format)
