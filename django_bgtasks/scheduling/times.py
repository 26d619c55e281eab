"""Reads times and durations as people write them, in a request or on the command line."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.conf import settings
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from django_bgtasks import options, validators
from django_bgtasks.options import Format
from django_bgtasks.scheduling.durations import SECONDS_IN, to_seconds

_AMOUNT = re.compile(r"(\d{1,12}(?:\.\d{1,9})?) *([a-z]*)")
_BETWEEN_AMOUNTS = re.compile(r"(?<=[a-z])[ ,]*(?: and )?(?=\d)")
# Read as seconds from now, 20270301 or a Unix time would put a task off for months or decades.
_LOOKS_LIKE_A_DATE = 10_000_000


def instant(value: object, what: str) -> datetime:
    """Read ISO 8601. Without an offset, it is in the project's time zone."""
    with suppress(ValueError):
        if isinstance(value, str) and (parsed := parse_datetime(value.strip().upper())):
            return in_project_zone(parsed)
    raise ValueError(
        f'{what} must be an ISO 8601 time, such as "2030-01-31T09:00:00Z", not {value!r:.100}.'
    )


def in_project_zone(value: datetime) -> datetime:
    if settings.USE_TZ and timezone.is_naive(value):
        return value.replace(tzinfo=timezone.get_default_timezone())
    return value


def duration(value: object, what: str) -> timedelta:
    """Read seconds, an amount such as "5m" or "2 days", or ISO 8601 such as "PT5M"."""
    if isinstance(value, int | float):
        return timedelta(seconds=to_seconds(value, what))
    if isinstance(value, str):
        text = " ".join(value.lower().split())
        if (match := _AMOUNT.fullmatch(text)) and (unit := SECONDS_IN.get(match[2] or "s")):
            return duration(float(match[1]) * unit, what)
        if len(parts := _BETWEEN_AMOUNTS.split(text, maxsplit=4)) > 1:
            # As in "1h 30m". In "1h 30", the last unit is unclear.
            if all(_AMOUNT.fullmatch(part) and part[-1].isalpha() for part in parts):
                return duration(sum(duration(part, what).total_seconds() for part in parts), what)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(text, timedelta)
    raise ValueError(
        f'{what} must be seconds, or a duration such as "5m" or "PT5M", not {value!r:.100}.'
    )


def instant_or_delay(value: object, what: str) -> datetime | timedelta:
    """Read a duration from now, or else an ISO 8601 time."""
    is_number = isinstance(value, int | float) or str(value).strip().isdecimal()
    with suppress(TypeError, ValueError):
        delay = duration(value, what)
        if not is_number or delay.total_seconds() < _LOOKS_LIKE_A_DATE:
            return delay
    with suppress(ValueError):
        return instant(value, what)
    raise ValueError(
        f'{what} must be an ISO 8601 time such as "2030-01-31T09:00:00Z", a delay such as "5m" '
        f'or "200d", or under {_LOOKS_LIKE_A_DATE:,} seconds, not {value!r:.100}.'
    )


_READERS = {Format.TIME_OR_DELAY: instant_or_delay, Format.DURATION: duration}


def in_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Return options for `using()` with their times read, or raise `InvalidOption`."""
    readers = {
        name: _READERS[option.format]
        for name, option in options.USING.items()
        if option.format in _READERS and given.get(name) is not None
    }
    return {
        **given,
        **validators.clean({name: given[name] for name in readers}, readers, "using()"),
    }
