"""Validates the values of options, settings and other input.

A validator takes a value and the name to call it in an error. It returns the value in its one
stored form, or raises `TypeError` or `ValueError`.
"""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, TypeVar

from django.db.models import Model
from django.utils import timezone
from django.utils.functional import Promise

from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.scheduling.durations import Rate, to_rate, to_seconds
from django_bgtasks.status import Priority

T = TypeVar("T")
Validator = Callable[[Any, str], Any]

NAME_LENGTH = 200
QUEUE_NAME_LENGTH = 100
SHORTEST_INTERVAL = 0.05
LARGEST_COUNT = 2**31 - 1
LARGEST_ID = 2**63 - 1
# Enough for every setting.
_MOST_LISTED = 50


def clean(
    given: Mapping[str, object], validators: Mapping[str, Validator], where: str
) -> dict[str, Any]:
    """Validate each value by the validator of its name, or raise `InvalidOption`."""
    cleaned = {}
    for name, value in given.items():
        if name not in validators:
            hint = suggest(name, validators)
            raise InvalidOption(f"{where} has no option {name!r}. {hint}", name)
        try:
            cleaned[name] = validators[name](value, name)
        except (TypeError, ValueError) as error:
            raise InvalidOption(f"{where}: {error}", name) from None
    return cleaned


def suggest(wrong: object, known: Iterable[str]) -> str:
    """Return a sentence that names the closest known name, or else lists them."""
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(str(wrong).casefold()[:NAME_LENGTH], by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    names = sorted(by_folded.values())
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"Choose from: {', '.join(names[:_MOST_LISTED]) or 'nothing yet'}{more}."


def optional(validator: Callable[[object, str], T]) -> Callable[[object, str], T | None]:
    return lambda value, what: None if value is None else validator(value, what)


def list_of(validator: Callable[[object, str], T]) -> Callable[[object, str], tuple[T, ...]]:
    def validate(value: object, what: str) -> tuple[T, ...]:
        if not isinstance(value, list | tuple):
            raise TypeError(f"{what} must be a list, not {value!r}.")
        return tuple(validator(item, what) for item in value)

    return validate


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {value!r}.")
    return value


def whole_number(least: int, most: int = LARGEST_COUNT) -> Callable[[object, str], int]:
    def validate(value: object, what: str) -> int:
        if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
            raise ValueError(
                f"{what} must be a whole number from {least} to {most}, not {value!r}."
            )
        return int(value)

    return validate


def positive_seconds(value: object, what: str) -> float:
    if not (seconds := to_seconds(value, what)):
        raise ValueError(f"{what} must be more than 0 seconds.")
    return seconds


def interval(value: object, what: str) -> float:
    if (seconds := to_seconds(value, what)) < SHORTEST_INTERVAL:
        raise ValueError(f"{what} must be at least {SHORTEST_INTERVAL} seconds, not {seconds:g}.")
    return seconds


def text(longest: int) -> Callable[[object, str], str]:
    def validate(value: object, what: str) -> str:
        if not isinstance(value, str | Promise):
            raise TypeError(f"{what} must be a string, not {value!r}.")
        if len(plain := str(value)) > longest:
            raise ValueError(f"{what} has {len(plain)} characters; the limit is {longest}.")
        if re.search("[\0\ud800-\udfff]", plain):
            raise ValueError(f"{what} cannot hold a NUL character or a lone surrogate.")
        return plain

    return validate


def task_name(value: object, what: str) -> str:
    name = text(NAME_LENGTH)(value, what).strip()
    if not name or not name.isprintable():
        raise ValueError(f"{what} must be printable and not empty, not {value!r}.")
    return name


def queue_name(value: object, what: str = "queue_name") -> str:
    """Return the name stripped and in lower case, so that `--queues Mail` serves "mail"."""
    name = text(QUEUE_NAME_LENGTH)(text(1000)(value, what).strip().lower(), what)
    if not name or not name.isprintable() or "," in name:
        raise ValueError(f"{what} must be printable, not empty and without a comma: {value!r}.")
    return name


def limit_name(value: object, what: str) -> str:
    name = text(100)(text(1000)(value, what).strip().lower(), what)
    if not name or not name.isprintable() or " " in name:
        raise ValueError(f'{what} must be one printable word, such as "stripe", not {value!r}.')
    return name


def value_name(name: object, what: str = "A value's name") -> str:
    """Return the one form of a name that a sender and a task may type differently."""
    check = text(NAME_LENGTH)
    if not (cleaned := check(" ".join(check(name, what).casefold().split()), what)):
        raise ValueError(f"{what} cannot be empty.")
    return cleaned


def rates(value: object, what: str) -> tuple[Rate, ...]:
    """Return one rate or a list of them without repeats, the longest period first."""
    given = value if isinstance(value, list | tuple) and value else [value]
    distinct = {to_rate(each, what) for each in given}
    return tuple(sorted(distinct, key=lambda rate: (-rate.seconds, rate.starts)))


def priority(value: object, what: str) -> int:
    if isinstance(value, str) and value.strip().upper() in Priority.names:
        return Priority[value.strip().upper()].value
    return whole_number(-100, 100)(value, f"{what}, unless it is LOW, MEDIUM or HIGH,")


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
    """Return a string as it is, and a model instance as a string such as "shop.order:7"."""
    if isinstance(value, Model):
        if value.pk is None:
            raise ValueError(f"{what} is an unsaved {type(value).__name__}. Save it first.")
        concrete = value._meta.concrete_model or type(value)
        value = f"{concrete._meta.label_lower}:{value.pk}"
    elif not isinstance(value, str):
        raise TypeError(f"{what} must be a model instance or a string, not {value!r}.")
    return text(NAME_LENGTH)(value, what)


def task_ids(value: object, what: str) -> tuple[int, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    check = whole_number(1, LARGEST_ID)
    return tuple(
        check(_task_id(item), f"each item of {what}, unless it is a Task,") for item in items
    )


def _task_id(value: object) -> object:
    return (
        value.pk if isinstance(value, Model) and value._meta.db_table == "bgtasks_task" else value
    )


def seconds_or_function(value: object, what: str) -> float | Callable[[int], object]:
    return value if callable(value) else to_seconds(value, what)


def exception_classes(value: object, what: str) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, tuple | list | set) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise TypeError(f"{what} must be exception classes, such as (OSError,), not {value!r}.")
    return classes


def crash_policy(value: object, what: str) -> str:
    if not isinstance(value, str) or value.strip().lower() not in ("retry", "fail"):
        raise ValueError(f'{what} must be "retry" or "fail", not {value!r}.')
    return value.strip().lower()


def task_or_name(value: object, what: str) -> str:
    if not isinstance(value, str) and not hasattr(value, "enqueue"):
        raise TypeError(f"{what} must be a @background_task function or its name, not {value!r}.")
    return task_name(getattr(unbound(value, what), "name", value), what)


def unbound(task: object, what: str) -> object:
    """Refuse a method whose instance or subclass would be lost, where only its name is stored."""
    is_bound = getattr(task, "is_bound", False)
    if inspect.ismethod(task) and isinstance(task.__self__, type):
        # Python has bound it, as `@classmethod` is above `@background_task`.
        is_bound = task.__qualname__ != f"{task.__self__.__qualname__}.{task.__name__}"
    if is_bound:
        raise TypeError(
            f"{what} stores only a name, so {task!r} would lose its instance or subclass. "
            "Take the method from the class that declares it, or write a function that calls it."
        )
    return task


def flag_or_template(value: object, what: str) -> bool | str:
    if not isinstance(value, bool | str) or value == "":
        raise TypeError(f'{what} must be True or a template like "{{order_id}}", not {value!r}.')
    return value
