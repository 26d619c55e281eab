"""The rule for each option's value, shared by settings, the decorator and `using()`."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Model
from django.utils import timezone
from django.utils.functional import Promise

from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.scheduling import cron
from django_bgtasks.scheduling.durations import to_rate, to_seconds
from django_bgtasks.status import Priority

Rule = Callable[[Any, str], Any]

NAME_LENGTH = 200
QUEUE_NAME_LENGTH = 100
SHORTEST_INTERVAL = 0.05
LARGEST_COUNT = 2**31 - 1
LARGEST_ID = 2**63 - 1


def clean(given: Mapping[str, Any], rules: Mapping[str, Rule], where: str) -> dict[str, Any]:
    """Return `given` with each value in its one stored form, or raise `InvalidOption`."""
    cleaned = {}
    for name, value in given.items():
        if name not in rules:
            raise InvalidOption(f"{where} has no option {name!r}. {suggest(name, rules)}", name)
        try:
            cleaned[name] = rules[name](value, name)
        except (TypeError, ValueError) as error:
            raise InvalidOption(f"{where}: {error}", name) from None
    return cleaned


def suggest(wrong: object, known: Iterable[str]) -> str:
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(str(wrong).casefold()[:NAME_LENGTH], by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"Choose from: {', '.join(sorted(by_folded.values())[:30]) or 'nothing yet'}."


def optional(rule: Rule) -> Rule:
    return lambda value, what: None if value is None else rule(value, what)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {value!r}.")
    return value


def whole_number(least: int, most: int = LARGEST_COUNT) -> Rule:
    def rule(value: object, what: str) -> int:
        if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
            raise ValueError(
                f"{what} must be a whole number from {least} to {most}, not {value!r}."
            )
        return int(value)

    return rule


def positive_seconds(value: object, what: str) -> float:
    if not (seconds := to_seconds(value, what)):
        raise ValueError(f"{what} must be more than 0 seconds.")
    return seconds


def interval(value: object, what: str) -> float:
    if (seconds := to_seconds(value, what)) < SHORTEST_INTERVAL:
        raise ValueError(f"{what} must be at least {SHORTEST_INTERVAL} seconds, not {seconds:g}.")
    return seconds


def text(longest: int) -> Rule:
    def rule(value: object, what: str) -> str:
        if not isinstance(value, str | Promise):
            raise TypeError(f"{what} must be a string, not {value!r}.")
        if len(plain := str(value)) > longest:
            raise ValueError(f"{what} has {len(plain)} characters; the limit is {longest}.")
        if re.search("[\0\ud800-\udfff]", plain):
            raise ValueError(f"{what} cannot hold a NUL character or a lone surrogate.")
        return plain

    return rule


def task_name(value: object, what: str) -> str:
    name: str = text(NAME_LENGTH)(value, what).strip()
    if not name or not name.isprintable():
        raise ValueError(f"{what} must be printable and not empty, not {value!r}.")
    return name


def queue_name(value: object, what: str = "queue_name") -> str:
    """Queue names ignore case and outer spaces, so that `--queues Mail` serves "mail"."""
    name: str = text(QUEUE_NAME_LENGTH)(text(1000)(value, what).strip().lower(), what)
    if not name or not name.isprintable() or "," in name:
        raise ValueError(f"{what} must be printable, not empty and without a comma: {value!r}.")
    return name


def priority(value: object, what: str) -> int:
    if isinstance(value, str) and value.strip().upper() in Priority.names:
        return Priority[value.strip().upper()].value
    number: int = whole_number(-100, 100)(value, f"{what}, unless it is LOW, MEDIUM or HIGH,")
    return number


def moment(value: object, what: str) -> datetime | float:
    """Return an aware datetime, or seconds from now on the database's clock."""
    if isinstance(value, datetime):
        if not 1970 < value.year < 9999:
            raise ValueError(f"{what} must be between the years 1971 and 9998, not {value}.")
        zone = timezone.get_default_timezone()
        return value if timezone.is_aware(value) else value.replace(tzinfo=zone)
    if not isinstance(value, int | float | timedelta):
        raise TypeError(f"{what} must be a datetime, a timedelta or seconds, not {value!r}.")
    # `deadline - now()` that has just gone negative means now.
    return to_seconds(max(value, type(value)(0)), what)


def ref(value: object, what: str = "ref") -> str:
    if isinstance(value, Model):
        if value.pk is None:
            raise ValueError(f"{what} is an unsaved {type(value).__name__}. Save it first.")
        concrete = value._meta.concrete_model or type(value)
        value = f"{concrete._meta.label_lower}:{value.pk}"
    elif not isinstance(value, str):
        raise TypeError(f"{what} must be a model instance or a string, not {value!r}.")
    stored: str = text(NAME_LENGTH)(value, what)
    return stored


def task_ids(value: Any, what: str) -> tuple[int, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    check = whole_number(1, LARGEST_ID)
    return tuple(
        check(item.pk if _is_task(item) else item, f"each item of {what}, unless it is a Task,")
        for item in items
    )


def _is_task(value: object) -> bool:
    return isinstance(value, Model) and value._meta.db_table == "bgtasks_task"


def _backoff(value: object, what: str) -> float | Callable[..., Any]:
    return value if callable(value) else to_seconds(value, what)


def _exception_classes(value: Any, what: str) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, tuple | list | set) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise TypeError(f"{what} must be exception classes, such as (OSError,), not {value!r}.")
    return classes


def _on_crash(value: object, what: str) -> str:
    if not isinstance(value, str) or value.strip().lower() not in ("retry", "fail"):
        raise ValueError(f'{what} must be "retry" or "fail", not {value!r}.')
    return value.strip().lower()


def _on_failure(value: object, what: str) -> str:
    if not isinstance(value, str) and not hasattr(value, "enqueue"):
        raise TypeError(f"{what} must be a @background_task function or its name, not {value!r}.")
    return task_name(getattr(unbound(value, what), "name", value), what)


def unbound(task: object, what: str) -> object:
    """Refuse a method whose instance or subclass would be lost, where only its name is stored."""
    if getattr(task, "is_bound", False):
        raise TypeError(
            f"{what} stores only a name, so {task!r} would lose its instance or subclass. "
            "Take the method from the class that declares it, or write a function that calls it."
        )
    return task


def _unique(value: object, what: str) -> bool | str:
    if not isinstance(value, bool | str) or value == "":
        raise TypeError(f'{what} must be True or a template like "{{order_id}}", not {value!r}.')
    return value


def list_of(rule: Rule) -> Rule:
    def each(value: object, what: str) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise TypeError(f"{what} must be a list, not {value!r}.")
        return tuple(rule(item, what) for item in value)

    return each


_SHARED: dict[str, Rule] = {
    "queue_name": queue_name,
    "priority": priority,
    "retries": whole_number(0),
    "timeout": optional(positive_seconds),
    "unique": _unique,
    "limit_key": optional(text(1000)),
}

DECORATOR: dict[str, Rule] = {
    **_SHARED,
    "name": task_name,
    "aliases": list_of(task_name),
    "backoff": _backoff,
    "retry_on": _exception_classes,
    "retry_on_false": flag,
    "on_failure": optional(_on_failure),
    "atomic": flag,
    "on_crash": _on_crash,
    "keep": to_seconds,
    "concurrency": optional(whole_number(1)),
    "rate": optional(to_rate),
    "cron": optional(cron.clean),
    "every": optional(interval),
    "api": flag,
}

USING: dict[str, Rule] = {
    **_SHARED,
    "run_after": optional(moment),
    "expires": optional(moment),
    "depends_on": optional(task_ids),
    "even_if_failed": flag,
    "title": text(NAME_LENGTH),
    "description": text(10_000),
    "ref": optional(ref),
}
