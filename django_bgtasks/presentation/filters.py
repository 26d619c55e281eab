"""Reads the filters, ids and options that come from a request or a command line."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.utils import timezone
from django.utils.dateparse import parse_datetime

from django_bgtasks import options, registry, validators
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.options import Format
from django_bgtasks.presentation import redaction
from django_bgtasks.scheduling import times
from django_bgtasks.status import Status
from django_bgtasks.store import stats
from django_bgtasks.store.reports import listing
from django_bgtasks.store.reports.listing import Filters

_NUMERIC = (Format.INTEGER, Format.INTEGER_OR_NAME, Format.TASK_IDS)
# A date, or a time as the admin and the commands print it: "2030-01-31 09:00:00 CET".
_PRINTED = re.compile(r"(\d{4}-\d\d-\d\d)(?:\s+(\d\d?:\d\d)(:\d\d)?\s*([A-Za-z]{2,5}|[-+]\d+)?)?")


def number(value: object) -> object:
    """Return 7 for "7" or 7.0, and any other value unchanged, for a validator to refuse."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, str) and re.fullmatch(r" *[-+]?[0-9]{1,30} *", value):
        return int(value)
    return value


def using_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Return options for `using()` with their numbers and times read, or raise `InvalidOption`."""
    read = times.in_options(given)
    for name, value in read.items():
        if name in options.USING and options.USING[name].format in _NUMERIC:
            read[name] = list(map(number, value)) if isinstance(value, list) else number(value)
    return read


def row_id(text: str, what: str) -> int:
    """Read an id such as "7" or "#7", or raise `ValueError`."""
    validate = validators.whole_number(1, validators.LARGEST_ID)
    return validate(number(text.strip().removeprefix("#")), what)


def statuses(text: str, what: str) -> tuple[str, ...]:
    """Read statuses such as "failed, Canceled", or raise `ValueError`."""
    words = text.lower().replace(",", " ").replace("canceled", "cancelled").split() or [""]
    for word in words:
        if word not in Status.values:
            hint = validators.suggest(word, Status.values)
            raise ValueError(f"{what} cannot be {word!r:.100}. {hint}")
    return tuple(dict.fromkeys(words))


def _instant(text: str, what: str) -> datetime | float:
    # In a query string, an offset's "+" that nobody escaped arrives as a space.
    restored = re.sub(r"([T ]\d\d:\d\d[\d:.]*) +(\d\d(:?\d\d)?)$", r"\1+\2", text)
    span = _printed_span(restored)
    return validators.moment(span[0] if span else times.instant(restored, what), what)


def _printed_span(text: str) -> tuple[datetime, datetime] | None:
    """Return the start and end of the day, minute or second that `text` names, if it is one."""
    if not (match := _PRINTED.fullmatch(text.strip())):
        return None
    day, minute, second, zone = match.groups("")
    length = timedelta(**{"seconds" if second else "minutes" if minute else "days": 1})
    offset = "" if zone.isalpha() else zone
    with suppress(ValueError, OverflowError):
        parsed = parse_datetime(f"{day} {minute or '00:00'}{second}{offset}")
        if parsed and (start := parsed if offset else _in_zone(parsed, zone)):
            start = start if start.fold == 0 else start.astimezone(UTC)
            return start.astimezone(UTC), (start + length).astimezone(UTC)
    return None


def _in_zone(naive: datetime, abbreviation: str) -> datetime | None:
    """Put a time in the zone that pages show, or in a zone that has this abbreviation then."""
    zones = (timezone.get_current_timezone(), timezone.get_default_timezone(), UTC)
    readings = (naive.replace(tzinfo=zone, fold=fold) for zone in zones for fold in (0, 1))
    wanted = abbreviation.upper()
    return next((each for each in readings if wanted in ("", str(each.tzname()).upper())), None)


def task_names() -> set[str]:
    """Return the names of the tasks that this process knows, and of all that have ever run."""
    return {name for name, _queue in stats.totals()} | {d.name for d in registry.definitions()}


def _full_name(typed: str) -> str:
    """Return the name of the task that `typed` is, or is the end of, in any case."""
    if typed in (names := task_names()):
        return typed
    if "." not in typed:
        names |= {task.name for task in listing.page(Filters(search=typed)).tasks}
    found = sorted(name for name in names if f".{name}".casefold().endswith(f".{typed}".casefold()))
    if typed in found or not found:
        return typed
    if len(found) > 1:
        raise InvalidOption(f"{typed!r} could be {' or '.join(found[:5])}. Say which.", "name")
    return found[0]


class Filter(NamedTuple):
    """Describes one way to narrow a list of tasks, as a query parameter or a command's flag."""

    rule: validators.Validator
    help: str


# No filter may be empty: an unset shell variable must not select every task.
FILTERS = {
    "status": Filter(statuses, f"One or more, with commas: {', '.join(Status.values)}."),
    "name": Filter(validators.task_name, "The task's name, or its last part."),
    "queue_name": Filter(validators.queue_name, "The queue."),
    "priority": Filter(
        lambda text, what: validators.priority(number(text), what),
        "A number, or LOW, MEDIUM or HIGH.",
    ),
    "error_type": Filter(validators.task_name, "The type of the last error."),
    "ref": Filter(validators.task_name, 'The reference, such as "shop.order:7".'),
    "schedule_id": Filter(row_id, "The schedule that made the task."),
    "worker_id": Filter(row_id, "The worker that took the task."),
    "created_after": Filter(_instant, "Created at or after this ISO 8601 time."),
    "created_before": Filter(_instant, "Created before this ISO 8601 time."),
    "search": Filter(
        validators.task_name, "An id, a date, or words in the name, title, reference or last error."
    ),
}


def read(given: Mapping[str, str], where: str) -> Filters:
    """Read filters, or raise `InvalidOption`."""
    rules = {name: each.rule for name, each in FILTERS.items()}
    return cleaned_filters(validators.clean(given, rules, where))


def cleaned_filters(values: Mapping[str, Any]) -> Filters:
    """Gather the filters among `values`, which have been validated already."""
    named = {name: values[name] for name in FILTERS if name in values}
    if "name" in named:
        named["name"] = _full_name(named["name"])
    if text := named.get("search"):
        named |= {"redact": redaction.redact, "span": _printed_span(text)}
    return Filters(statuses=named.pop("status", ()), **named)
