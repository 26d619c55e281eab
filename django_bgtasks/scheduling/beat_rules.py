"""Reads the rules that stand for Celery's schedules, and finds their ticks as Celery Beat does.

"celery 0 9 1-7 * 1" is a `crontab`: unlike cron, it needs both day fields to match, and it never
repeats an hour. "celery relative 900" is an interval of so many seconds with `relative=True`.
"""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from django_bgtasks.scheduling import cron

PREFIX = "celery "

_RELATIVE = re.compile(r"celery relative ([1-9]\d{0,8}(?:\.\d+)?)")
# A relative interval is rounded down to the first of these units that fits into it.
_UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}


def clean(value: str, what: str) -> str:
    """Return the rule with its spaces tidied, or raise an error that names the cause."""
    rule = " ".join(value.lower().split())
    if len(rule) > cron.LONGEST:
        raise ValueError(f"{what} has {len(rule)} characters; the limit is {cron.LONGEST}.")
    if _RELATIVE.fullmatch(rule):
        return rule
    if not re.fullmatch(r"celery( [\d*,/-]+){5}", rule):
        raise ValueError(
            f"{what} {value!r} needs five numeric fields after its first word, as in "
            '"celery 0 9 1-7 * 1", or seconds, as in "celery relative 900".'
        )
    *others, _ = fields = rule.removeprefix(PREFIX).split()
    cron.clean(" ".join(fields), what)
    # With any day of the week, this finds a date that never comes.
    cron.clean(" ".join([*others, "*"]), what)
    return rule


def describe(rule: str) -> str:
    if relative := _RELATIVE.fullmatch(rule):
        seconds = float(relative[1])
        unit = _unit(seconds)
        return f"Every {seconds / _UNITS[unit]:g} {unit}(s), rounded down to the {unit}"
    return cron.describe(rule.removeprefix(PREFIX), needs_both_days=True)


def next_after(rule: str, zone: ZoneInfo, after: datetime) -> datetime | None:
    """Return the first tick that is later than `after`, in UTC.

    A time that the clocks skip comes as much later as they jump. One that they repeat comes the
    first time only.
    """
    after = after.astimezone(UTC)
    if relative := _RELATIVE.fullmatch(rule):
        return _next_relative(float(relative[1]), zone, after)
    times = cron.on_both_days(rule.removeprefix(PREFIX), after.astimezone(zone))
    ticks = (time.replace(tzinfo=zone, fold=0).astimezone(UTC) for time in times)
    return next((tick for tick in ticks if tick > after), None)


def _next_relative(seconds: float, zone: ZoneInfo, after: datetime) -> datetime:
    span, unit = timedelta(seconds=seconds), timedelta(seconds=_UNITS[_unit(seconds)])
    # Days are counted on the calendar, and anything shorter in elapsed time.
    end = after.astimezone(zone) + span if unit.days else (after + span).astimezone(zone)
    midnight = end.replace(hour=0, minute=0, second=0, microsecond=0)
    rounded = midnight + (end - midnight) // unit * unit
    tick = rounded.replace(fold=end.fold).astimezone(UTC)
    # Where the clocks go back by half an hour, rounding can undo the whole interval.
    return tick if tick > after else (rounded + unit).astimezone(UTC)


def _unit(seconds: float) -> str:
    return next(name for name, length in _UNITS.items() if length <= seconds)
