"""Reads the filters, ids and options that come from a request or a command line."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django_bgtasks import options, validators
from django_bgtasks.options import Format
from django_bgtasks.scheduling import times
from django_bgtasks.status import Status
from django_bgtasks.store.reports.listing import Filters

_NUMERIC = (Format.INTEGER, Format.INTEGER_OR_NAME, Format.TASK_IDS)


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
    restored = re.sub(r"([T ]\d\d:\d\d[\d:.]*) (\d\d(:?\d\d)?)$", r"\1+\2", text)
    return validators.moment(times.instant(restored, what), what)


class Filter(NamedTuple):
    """One way to narrow a list of tasks, as a query parameter or a command's flag."""

    rule: validators.Validator
    help: str


# No filter may be empty: an unset shell variable must not select every task.
FILTERS = {
    "status": Filter(statuses, f"One or more, with commas: {', '.join(Status.values)}."),
    "name": Filter(validators.task_name, "The task's name."),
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
    "search": Filter(validators.task_name, "Words in the name, title, reference or error type."),
}


def read(given: Mapping[str, str], where: str) -> Filters:
    """Read filters, or raise `InvalidOption`."""
    rules = {name: each.rule for name, each in FILTERS.items()}
    return cleaned_filters(validators.clean(given, rules, where))


def cleaned_filters(values: Mapping[str, Any]) -> Filters:
    """Gather the filters among `values`, which have been validated already."""
    named = {name: values[name] for name in FILTERS if name in values}
    return Filters(statuses=named.pop("status", ()), **named)
