"""Reads the durations and rates that options take."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

# Every database can add this much to today's date.
LONGEST = timedelta(days=365 * 100).total_seconds()


def to_seconds(value: object, what: str) -> float:
    """Return `value` in seconds, or raise an error that names `what`."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        seconds = float(max(min(value, 2 * LONGEST), -1))
    else:
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 <= seconds <= LONGEST:
        raise ValueError(f"{what} must be between 0 seconds and 100 years, not {value!r}.")
    return seconds


class Rate(NamedTuple):
    """Allows this many starts in this many seconds."""

    starts: int
    seconds: float


SECONDS_IN = {
    name: seconds
    for names, seconds in [
        ("s sec second", 1),
        ("m min minute", 60),
        ("h hr hour", 3600),
        ("d day", 86400),
        ("w wk week", 7 * 86400),
    ]
    for short in names.split()
    for name in ([short, f"{short}s"] if len(short) > 1 else [short])
}
_RATE = re.compile(r"\s*(\d{1,9})\s*(?:/|per)\s*(\d{1,6})?\s*([a-z]+)\s*", re.IGNORECASE)


def to_rate(value: object, what: str) -> Rate:
    """Read a rate such as "5/15m", or raise an error that names `what`."""
    match = _RATE.fullmatch(value) if isinstance(value, str) else None
    if match and (unit := SECONDS_IN.get(match[3].lower())):
        starts, seconds = int(match[1]), unit * int(match[2] or 1)
        if starts and seconds:
            return Rate(starts, to_seconds(seconds, what))
    raise ValueError(f'{what} must look like "10/s", "100/m", "5/15m" or "1000/d", not {value!r}.')
