"""The overview's charts, as the shapes of an SVG that is one unit wide for each step."""

from collections.abc import Callable
from datetime import datetime
from math import floor, log10
from typing import NamedTuple

from django.utils import dateformat, timezone
from django.utils.translation import gettext as _

from django_bgtasks.presentation import formatting
from django_bgtasks.store.reports.trends import Span
from django_bgtasks.store.stats import HOUR, Counts

HEIGHT = 100
_THINNEST_BAR = 1.5


class Series(NamedTuple):
    tone: str
    label: str
    value: Callable[[Counts], float]


class Bar(NamedTuple):
    tone: str
    top: str
    height: str


class Column(NamedTuple):
    tooltip: str
    bars: list[Bar]


class Chart(NamedTuple):
    title: str
    # The tone, the label and the figure of each series, over the whole span.
    figures: list[tuple[str, str, str]]
    columns: list[Column]
    # The value at the top edge, or nothing if there is nothing to draw.
    ceiling: str
    ticks: list[str]


def charts(span: Span, steps: list[tuple[datetime, Counts]]) -> list[Chart]:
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
    say: Callable[[float], str],
    span: Span,
    steps: list[tuple[datetime, Counts]],
) -> Chart:
    ceiling = _round_up(max(sum(each.value(counts) for each in stack) for _, counts in steps))
    ticks, tick_format = (7, "D") if span.step > HOUR else (4, "H:i")
    whole, columns = Counts(), []
    for start, counts in steps:
        whole.add(counts)
        bars, top = [], float(HEIGHT)
        for each in stack:
            if value := each.value(counts):
                height = max(HEIGHT * value / ceiling, _THINNEST_BAR)
                top -= height
                bars.append(Bar(each.tone, f"{top:.1f}", f"{height:.1f}"))
        values = ", ".join(f"{say(each.value(counts))} {each.label}" for each in stack)
        columns.append(Column(f"{_local(start, 'D H:i')} · {values}", bars))
    return Chart(
        title,
        [(each.tone, each.label, say(each.value(whole))) for each in stack],
        columns,
        say(ceiling) if ceiling else "",
        [_local(start, tick_format) for start, _ in steps[:: len(steps) // ticks]],
    )


def _round_up(value: float) -> float:
    if value <= 0:
        return 0
    unit: float = 10 ** floor(log10(value))
    steps = (1, 2, 3, 4, 5, 6, 8, 10) if unit == 1 else (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
    return next(step * unit for step in steps if step * unit >= value or step == 10)


def _local(moment: datetime, time_format: str) -> str:
    return dateformat.format(timezone.localtime(moment), time_format)
