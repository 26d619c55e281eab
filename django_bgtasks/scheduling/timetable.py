"""Works out when a schedule ticks, and validates the fields of a schedule."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, cast
from zoneinfo import ZoneInfo, available_timezones

from django.conf import settings as django_settings
from django.core.exceptions import ValidationError
from django.utils.translation import gettext, ngettext, override

from django_bgtasks import options, validators
from django_bgtasks.scheduling import beat_rules, cron, times
from django_bgtasks.validators import Validator, optional

_UNITS = ("second", "minute", "hour", "day", "week")


@dataclass(frozen=True, slots=True)
class Timetable:
    """Says when a schedule ticks. One of `cron`, `every` and `at` is set. Times are in UTC."""

    cron: str | None
    every: timedelta | None
    at: datetime | None
    timezone: str
    start_at: datetime | None
    end_at: datetime | None

    def next_after(self, after: datetime, previous: datetime | None = None) -> datetime | None:
        """Return the first tick later than `after`. An interval keeps in step with `previous`."""
        tick = self.at if self.at and self.at > after else None
        if self.cron:
            after = max(after, self.start_at - timedelta.resolution) if self.start_at else after
            next_after = beat_rules.next_after if _is_celerys(self.cron) else cron.next_after
            tick = next_after(self.cron, ZoneInfo(self.timezone), after)
        elif self.every:
            tick = self.start_at or previous or after
            if tick <= after:
                tick += ((after - tick) // self.every + 1) * self.every
        return tick if tick and self.covers(tick) else None

    def covers(self, tick: datetime) -> bool:
        return self.end_at is None or tick <= self.end_at

    def from_tick(self, tick: datetime | None) -> Iterator[datetime]:
        """Yield `tick` and every tick after it."""
        while tick is not None:
            yield tick
            tick = self.next_after(tick, tick)

    def describe(self) -> str:
        if self.cron:
            describe = beat_rules.describe if _is_celerys(self.cron) else cron.describe
            return f"{describe(self.cron)} ({self.timezone})"
        if self.at:
            local = self.at.astimezone(ZoneInfo(self.timezone))
            time = local.strftime("%Y-%m-%d %H:%M:%S").removesuffix(":00")
            return gettext("Once, at %(time)s (%(zone)s)") % {"time": time, "zone": self.timezone}
        return gettext("Every %(interval)s") % {"interval": in_words(self.every or timedelta())}


def in_words(span: timedelta) -> str:
    hours, rest = divmod(span.seconds, 3600)
    minutes, whole = divmod(rest, 60)
    seconds = whole + span.microseconds / 1e6
    parts = [
        (span.days, ngettext("%s day", "%s days", span.days)),
        (hours, ngettext("%s hour", "%s hours", hours)),
        (minutes, ngettext("%s minute", "%s minutes", minutes)),
        (seconds, ngettext("%s second", "%s seconds", 2 if span.microseconds else whole)),
    ]
    return " ".join(unit % f"{count:.8g}" for count, unit in parts if count)


def as_text(span: timedelta) -> str:
    """Say an interval so that `interval` reads it back, whatever the language."""
    with override(None):
        return in_words(span)


def interval(value: object, what: str) -> timedelta:
    """Read a `timedelta`, seconds, or text such as "5 minutes"."""
    if isinstance(value, str):
        if re.search("month|year", value, re.IGNORECASE):
            raise ValueError(
                f"{what} cannot be months or years, as their lengths vary. "
                'Use a cron rule, such as "@monthly".'
            )
        # After "every", people leave out the number: "every week".
        is_unit = value.strip().lower() in _UNITS
        value = times.duration(f"1 {value}" if is_unit else value, what)
    return timedelta(seconds=validators.interval(value, what))


def zone_name(value: object, what: str) -> str:
    """Return the IANA name of a time zone, however it is typed. None is the project's own."""
    if isinstance(value, ZoneInfo) or value is UTC:
        value = str(value)
    if value is None:
        return str(django_settings.TIME_ZONE)
    typed = "_".join(validators.text(100)(value, what).split()).casefold()
    if typed not in (zones := zone_names()):
        cities = [name for key, name in zones.items() if key.endswith(f"/{typed}")]
        hint = validators.suggest(cities[0] if cities else typed, zones.values())
        hint = hint if hint.endswith("?") else 'Use a name such as "Europe/Berlin".'
        raise ValueError(f"{what} {value!r} is not a known time zone. {hint}")
    return zones[typed]


@cache
def zone_names() -> dict[str, str]:
    """Return each zone's name by its folded form. "localtime" would differ from host to host."""
    return {name.casefold(): name for name in sorted(available_timezones() - {"localtime"})}


def instant(value: object, what: str) -> datetime:
    """Read a datetime or ISO 8601 text. Without an offset it is in the project's time zone."""
    moment = value if isinstance(value, datetime) else times.instant(value, what)
    return cast(datetime, validators.moment(moment, what)).astimezone(UTC)


def _is_celerys(rule: str) -> bool:
    return rule.lstrip().lower().startswith(beat_rules.PREFIX)


def _rule(value: object, what: str) -> str:
    if isinstance(value, str) and _is_celerys(value):
        return beat_rules.clean(value, what)
    return cron.clean(value, what)


def _using(value: object, what: str) -> dict[str, object]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{what} must be a dict of what `using()` takes, not {value!r:.100}.")
    given = validators.clean(value or {}, options.USING_VALIDATORS, what)
    cleaned = {name: each for name, each in given.items() if each is not None}
    if cleaned.get("depends_on"):
        raise ValueError(f"{what} cannot hold depends_on: those tasks would not outlast the runs.")
    for name in ("run_after", "expires"):
        if isinstance(cleaned.get(name), datetime):
            raise ValueError(f"{what}: {name} must be a duration, which counts from each tick.")
    return cleaned


def _task_name(value: object, what: str) -> str:
    if value is None:
        raise ValueError(f"{what} is needed: it says which task to run.")
    return validators.task_name(getattr(value, "name", value), what)


RULES: dict[str, Validator] = {
    "name": lambda value, what: validators.task_name(value or "", what),
    "task_name": _task_name,
    "options": _using,
    "cron": optional(_rule),
    "every": optional(interval),
    "at": optional(instant),
    "timezone": zone_name,
    "start_at": optional(instant),
    "end_at": optional(instant),
    "max_runs": optional(validators.whole_number(1)),
    "overlap": validators.flag,
}


def clean(given: Mapping[str, object], labels: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Return each field of `RULES` normalised, or raise `ValidationError` by field.

    The messages call the fields by their `labels`, or else by their names.
    """
    labels = labels or {name: name for name in RULES}
    cleaned, errors = {}, {}
    for name in RULES:
        value = given.get(name, False if name == "overlap" else None)
        try:
            cleaned[name] = clean_field(name, value, labels[name])
        except (TypeError, ValueError) as error:
            errors[name] = str(error)
    if errors := errors or dict(_contradictions(cleaned, labels)):
        raise ValidationError(errors)
    return cleaned


def clean_field(name: str, value: object, label: str = "") -> Any:
    is_blank = isinstance(value, str) and not value.strip()
    return RULES[name](None if is_blank else value, label or name)


def clean_arguments(args: object, kwargs: object) -> tuple[list[object], dict[str, object]]:
    if not isinstance(args, list | tuple | None):
        raise ValidationError({"args": f"args must be a list, not {args!r:.100}."})
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise ValidationError({"kwargs": f"kwargs must be a dict of names, not {kwargs!r:.100}."})
    return list(args or ()), dict(kwargs or {})


def _contradictions(
    fields: Mapping[str, Any], labels: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Yield the field and the message for each way in which the fields contradict each other."""
    at, start, end = fields["at"], fields["start_at"], fields["end_at"]
    kinds = [kind for kind in ("cron", "every", "at") if fields[kind] is not None]
    choice = "one of {cron}, {every} and {at}".format_map(labels)
    if not kinds:
        yield "cron", f"Say when it runs, with {choice}."
    for kind in kinds[1:]:
        yield kind, f"Give only {choice}, not {' and '.join(labels[each] for each in kinds)}."
    if start and end and end < start:
        yield "end_at", "{end_at} is before {start_at}, so it would never run.".format_map(labels)
    elif at and not (start or at) <= at <= (end or at):
        message = "{at} is not between {start_at} and {end_at}, so it would never run."
        yield "at", message.format_map(labels)
