"""Reads the filters, ids and options that come from a request or a command line."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django_bgtasks import options
from django_bgtasks.options import Rule
from django_bgtasks.scheduling import times
from django_bgtasks.status import Status
from django_bgtasks.store.reports.listing import Filters


def number(value: object) -> object:
    """Return 7 for "7" or 7.0, and any other value unchanged, for a rule to refuse."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, str) and re.fullmatch(r" *[-+]?[0-9]{1,30} *", value):
        return int(value)
    return value


def using_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return options for `using()` with their numbers and times read, or raise `InvalidOption`."""
    read = times.in_options(given)
    for name in read.keys() & {"priority", "retries", "depends_on"}:
        value = read[name]
        read[name] = list(map(number, value)) if isinstance(value, list) else number(value)
    return read


def row_id(text: str, what: str) -> int:
    """Read an id such as "7" or "#7", or raise `ValueError`."""
    rule = options.whole_number(1, options.LARGEST_ID)
    return int(rule(number(text.strip().removeprefix("#")), what))


def statuses(text: str, what: str) -> tuple[str, ...]:
    """Read statuses such as "failed, Canceled", or raise `ValueError`."""
    words = text.lower().replace(",", " ").replace("canceled", "cancelled").split() or [""]
    for word in words:
        if word not in Status.values:
            hint = options.suggest(word, Status.values)
            raise ValueError(f"{what} cannot be {word!r:.100}. {hint}")
    return tuple(dict.fromkeys(words))


def _instant(text: str, what: str) -> datetime | float:
    # In a query string, an offset's "+" that nobody escaped arrives as a space.
    restored = re.sub(r"([T ]\d\d:\d\d[\d:.]*) (\d\d(:?\d\d)?)$", r"\1+\2", text)
    return options.moment(times.instant(restored, what), what)


class Filter(NamedTuple):
    """One way to narrow a list of tasks, as a query parameter or a command's flag."""

    rule: Rule
    help: str


# No filter may be empty: an unset shell variable must not select every task.
FILTERS = {
    "status": Filter(statuses, f"One or more, with commas: {', '.join(Status.values)}."),
    "name": Filter(options.task_name, "The task's name."),
    "queue_name": Filter(options.queue_name, "The queue."),
    "priority": Filter(
        lambda text, what: options.priority(number(text), what), "A number, or LOW, MEDIUM or HIGH."
    ),
    "error_type": Filter(options.task_name, "The type of the last error."),
    "ref": Filter(options.task_name, 'The reference, such as "shop.order:7".'),
    "schedule_id": Filter(row_id, "The schedule that made the task."),
    "worker_id": Filter(row_id, "The worker that took the task."),
    "created_after": Filter(_instant, "Created at or after this ISO 8601 time."),
    "created_before": Filter(_instant, "Created before this ISO 8601 time."),
    "search": Filter(options.task_name, "Words in the name, title, reference or error type."),
}


class OptionHelp(NamedTuple):
    """Describes an option of `using()` in the OpenAPI schema and in `bgtasks enqueue --help`."""

    json_types: str
    help: str


_WHEN = 'an ISO 8601 time, or a delay such as 90, "5m" or "PT5M".'
OPTION_HELP = {
    "queue_name": OptionHelp("string", "The queue."),
    "priority": OptionHelp("integer string", "From -100 to 100, or LOW, MEDIUM or HIGH."),
    "run_after": OptionHelp("string number", f"Start it no sooner than this: {_WHEN}"),
    "expires": OptionHelp("string number", f"Cancel it if it has not started by this: {_WHEN}"),
    "retries": OptionHelp("integer", "Further attempts after the first."),
    "timeout": OptionHelp("number string", 'For each attempt: seconds, or text such as "5m".'),
    "unique": OptionHelp("boolean string", 'true, false or a template such as "{order_id}".'),
    "limit_key": OptionHelp("string", 'A template such as "{account_id}".'),
    "depends_on": OptionHelp("array integer", "Wait for the tasks with these ids to succeed."),
    "even_if_failed": OptionHelp("boolean", "Wait for those tasks only to end."),
    "title": OptionHelp("string", "A title for people."),
    "description": OptionHelp("string", "A description for people."),
    "ref": OptionHelp("string", "A reference to find it by."),
}


def read(given: Mapping[str, str], where: str) -> Filters:
    """Read filters, or raise `InvalidOption`."""
    rules = {name: each.rule for name, each in FILTERS.items()}
    return cleaned_filters(options.clean(given, rules, where))


def cleaned_filters(values: Mapping[str, Any]) -> Filters:
    """Gather the filters among `values`, which their rules have read already."""
    named = {name: values[name] for name in FILTERS if name in values}
    return Filters(statuses=named.pop("status", ()), **named)
