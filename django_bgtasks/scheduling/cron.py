"""Reads cron rules as people type them, and finds their ticks on the clock of a time zone."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

LONGEST = 200

_NICKNAMES = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}


class _Field(NamedTuple):
    """Describes one of a rule's six fields. Its `names` stand for its `values`, in order."""

    label: str
    values: range
    takes: str
    names: tuple[str, ...] = ()

    def number(self, text: str) -> int | None:
        """Return the value that `text` stands for, if it is one."""
        if text in self.names:
            return self.values[self.names.index(text)]
        is_sunday = self is _WEEKDAY and text.lstrip("0") == "7"
        return int(text) if is_sunday or (text.isdecimal() and int(text) in self.values) else None


_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_WEEKDAY = _Field("day of the week", range(7), "0-7, SUN-SAT, FRI#3 or FRIL", _WEEKDAYS)
_FIELDS = [
    _Field("second", range(60), "0-59"),
    _Field("minute", range(60), "0-59"),
    _Field("hour", range(24), "0-23"),
    _Field("day of the month", range(1, 32), "1-31, L or LW"),
    _Field("month", range(1, 13), "1-12 or JAN-DEC", _MONTHS),
    _WEEKDAY,
]
_LONG_NAME = re.compile(
    r"\b(?:(?:SUN|MON|TUES|WEDNES|THURS|FRI|SATUR)DAYS?|TUES|WEDS|THURS?|JANUARY|FEBRUARY|MARCH"
    r"|APRIL|JUNE|JULY|AUGUST|SEPT|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER)(?=L?\b)"
)
# What other schedulers take and this one does not, with what to do about it.
_UNSUPPORTED = {
    r"\bL-\d+W?\b": "Quartz's days before the month's end. L is the last day, LW the last weekday",
    r"\b(?:\d+W|W\d*)\b": "Quartz's nearest weekday. The only form of it here is LW",
    r"\b\d+C\b": "Quartz's day in a calendar. Name the days themselves",
    r"\b[HR]\b|\d*~\d*": "a hashed or random time, as in Jenkins. Choose a fixed one",
    r"\b(?:CRON_)?TZ=": "a time zone inside the rule. Set the schedule's time zone",
    r"@EVERY\b|\bRATE\(": "an interval. Give it as an interval, in place of a cron rule",
}
# The calendar repeats within the 50 years that cronsim searches, so any start would do.
_SOME_DAY = datetime(2000, 1, 1)


def clean(value: object, what: str = "cron") -> str:
    """Return the rule with its spaces and dashes tidied, or raise an error that names the cause."""
    if not isinstance(value, str):
        raise TypeError(f'{what} must be a string such as "0 3 * * *", not {value!r:.100}.')
    if len(value) > LONGEST:
        raise ValueError(f"{what} has {len(value)} characters; the limit is {LONGEST}.")
    # Text that was pasted from a document has wide characters, and dashes for hyphens.
    typed = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", value))
    rule = re.sub(r" ?([,/#-]) ?", r"\1", " ".join(typed.split()))
    try:
        if re.search(r"(?:^|\d\s)\s*/\d", typed):
            raise ValueError("has a step on its own. Join it to what it counts, as in */5 or 0/5.")
        _check(_expression(rule))
    except ValueError as error:
        raise ValueError(f"{what} {value!r} {error}") from None
    return rule


def describe(rule: str, *, needs_both_days: bool = False) -> str:
    """Say the rule in words. With both day fields set, say whether either or both must match."""
    _check(expression := _expression(rule))
    fields = expression.split()
    times = CronSim(expression, _SOME_DAY)
    every_date = times.days >= set(range(1, 32))
    every_weekday = {0 if day == 7 else day for day in times.weekdays} >= set(range(7))
    # As in Vixie cron, either is enough unless one of them begins with a star.
    needs_both = needs_both_days or fields[3].startswith("*") or fields[5].startswith("*")
    if not (every_date or every_weekday):
        if needs_both:
            return f"{times.explain()}, only when both the date and the day of the week match"
        return f"{times.explain()}, when either the date or the day of the week matches"
    if every_date or not needs_both:
        fields[3] = "*"
    if every_weekday or not needs_both:
        fields[5] = "*"
    return CronSim(" ".join(fields), _SOME_DAY).explain()


def next_after(rule: str, zone: ZoneInfo, after: datetime) -> datetime | None:
    """Return the first tick that is later than `after`, in UTC.

    A time that the clocks skip comes when they jump, and one that they repeat comes the first
    time. Rules for every hour just follow the clock, and `*` minutes go on in a repeated hour.
    """
    return _next_after(_expression(rule), zone, after.astimezone(UTC).replace(microsecond=0))


def on_both_days(rule: str, after: datetime) -> Iterator[datetime]:
    """Yield the later wall-clock times of a rule whose two day fields must both match."""
    *time, day, month, weekday = _expression(rule).split()
    by_date, by_weekday = " ".join([*time, day, month, "*"]), " ".join([*time, "*", "*", weekday])
    second, after = timedelta(seconds=1), after.replace(tzinfo=None)
    # Each rule in turn skips ahead to its next time, until they agree.
    while on_date := next(CronSim(by_date, after), None):
        if (on_weekday := next(CronSim(by_weekday, on_date - second))) == on_date:
            yield on_date
        after = max(on_date, on_weekday - second)


@lru_cache(maxsize=1024)
def _next_after(expression: str, zone: ZoneInfo, after: datetime) -> datetime | None:
    local = after.astimezone(zone)
    # In an hour that repeats, the next tick may show an earlier time than the clock does now.
    offsets = {local.replace(fold=fold).utcoffset() or timedelta() for fold in (0, 1)}
    starts = [after.replace(tzinfo=None) + offset for offset in offsets]
    return min(filter(None, (_search(expression, zone, at, after) for at in starts)), default=None)


def _search(expression: str, zone: ZoneInfo, start: datetime, after: datetime) -> datetime | None:
    """Return the first tick later than `after`, searching from the wall-clock time `start`."""
    # Given a zone, cronsim has one daylight-saving rule for five fields and another for six.
    times = CronSim(expression, start)
    is_hourly = len(times.hours) == 24
    repeats = is_hourly or times.parts[1].startswith("*")
    for time in times:
        first, second = (time.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
        if first > second:
            ticks = [] if is_hourly else [_jump(zone, second, first)]
        else:
            ticks = [first, second] if repeats else [first]
        for tick in ticks:
            if tick > after:
                return tick
    return None


def _jump(zone: ZoneInfo, before: datetime, after: datetime) -> datetime:
    """Return the instant between these two at which the clocks go forward."""
    new_offset = after.astimezone(zone).utcoffset()

    def has_jumped(seconds: int) -> bool:
        return (before + timedelta(seconds=seconds)).astimezone(zone).utcoffset() == new_offset

    span = range(int((after - before).total_seconds()) + 1)
    return before + timedelta(seconds=bisect_left(span, True, key=has_jumped))


@lru_cache(maxsize=4096)
def _expression(rule: str) -> str:
    """Return the six fields that cronsim reads. `clean` puts the rule before an error's text."""
    for pattern, meaning in _UNSUPPORTED.items():
        if found := re.search(pattern, rule, re.IGNORECASE):
            raise ValueError(f"has {found[0]!r}, which is not supported: {meaning}.")
    fields = _fields(_LONG_NAME.sub(lambda name: name[0][:3], rule.upper()))
    if "?" in (fields[2], fields[4]):
        raise ValueError(
            "has `?` outside its day fields. If it ends with a year, as on AWS, leave that out."
        )
    if "L" in fields[5].split(","):
        raise ValueError(
            "has 'L' as its day of the week, which is Quartz's word for Saturday. "
            "Write SAT, or SATL for the last one of the month."
        )
    if "?" in fields and re.search(r"(?<![#/])(?<!#-)(?:\b|(?<=L))\d", fields[5]):
        raise ValueError(
            "is ambiguous: with `?`, Quartz counts Sunday as 1, and cron counts it as 0. "
            "Name the day of the week, as in MON."
        )
    fields[3::2] = ["*" if field == "?" else field for field in fields[3::2]]
    return " ".join(
        ",".join(_plain_term(field, term) for term in text.split(","))
        for field, text in zip(_FIELDS, fields, strict=True)
    )


def _plain_term(field: _Field, term: str) -> str:
    """Rewrite one item of a list so that cronsim reads it rightly. `_check` refuses bad ones."""
    if field is _WEEKDAY and (last := re.fullmatch(r"(\w+?)(?:L|#L|#-1)|L(\d)", term)):
        day = field.number(last[1] or last[2])
        return term if day is None else f"{day}L"
    parts = re.fullmatch(r"(\w+)(?:-(\w+))?(?:/(0*[1-9]\d*))?", term)
    if not parts or (start := field.number(parts[1])) is None:
        return term
    step = int(parts[3] or 1)
    lowest, highest, size = field.values[0], field.values[-1], len(field.values)
    if not parts[2]:
        # The week ends on Saturday. cronsim would count on to 7, a second Sunday.
        is_open_ended = field is _WEEKDAY and parts[3] and start < highest + 1
        return f"{start}-{highest}/{step}" if is_open_ended else term
    if (end := field.number(parts[2])) is None or start <= end or step > size:
        return term
    if field is _WEEKDAY and end == 0:
        return f"{start}-7" + (f"/{step}" if step > 1 else "")
    if step == 1 and field is not _WEEKDAY:
        return f"{start}-{highest},{lowest}-{end}"
    # A range that wraps goes on counting its steps past the end.
    values = range(start, end + size + 1, step)
    return ",".join(str((value - lowest) % size + lowest) for value in values)


@lru_cache(maxsize=4096)
def _check(expression: str) -> None:
    """Raise `ValueError` if a field is wrong, or if no date ever matches."""
    for position, field in enumerate(expression.split()):
        for term in field.split(","):
            _check_term(position, term)
    try:
        next(CronSim(expression, _SOME_DAY))
    except (CronSimError, StopIteration):
        raise ValueError("names a date that never comes.") from None


def _fields(rule: str) -> list[str]:
    if rule.startswith("@") and rule not in _NICKNAMES:
        raise ValueError(f"is none of {', '.join(_NICKNAMES).lower()}.")
    fields = _NICKNAMES.get(rule, rule).split()
    if len(fields) == 7 and fields[6] in ("*", "?"):
        return fields[:6]
    if len(fields) == 7:
        raise ValueError("has 7 fields. In place of a year, use start_at and end_at.")
    if len(fields) not in (5, 6):
        raise ValueError(
            f"has {len(fields)} fields. It needs 5 (minute, hour, day of the month, month, "
            "day of the week), or 6 with the second first."
        )
    return ["0", *fields][-6:]


@lru_cache(maxsize=1024)
def _check_term(position: int, term: str) -> None:
    name, values, takes, _ = _FIELDS[position]
    alone = ["*"] * position + [term] + ["*"] * (5 - position)
    # Cron starts counting afresh each hour, so "*/90" would silently mean every 60 minutes.
    if any(int(step) > len(values) for step in re.findall(r"/(\d+)", term)):
        raise ValueError(
            f"has a step of more than {len(values)} as its {name}. Use an interval for that."
        )
    if not term:
        raise ValueError(f"has a comma too many in its {name}.")
    try:
        CronSim(" ".join(alone), _SOME_DAY).explain()
    except Exception:  # For some bad terms, such as "1#2/3", cronsim has no error of its own.
        raise ValueError(
            f"has {term!r} as its {name}. That takes *, {takes}, and lists, ranges and steps."
        ) from None
