"""The rules that only the API's fields need. Each reads one value, or raises `ValueError`."""

import re
from collections.abc import Mapping

import msgspec

from django_bgtasks import options, registry
from django_bgtasks.presentation import arguments, filters
from django_bgtasks.scheduling import timetable
from django_bgtasks.task.definition import Definition


def page_size(value: object, what: str) -> object:
    return options.whole_number(1, 1000)(filters.number(value), what)


def marked_tasks() -> dict[str, Definition]:
    registry.discover()
    return {each.name: each for each in registry.definitions() if each.declared.get("api")}


def marked_task(value: object, what: str) -> Definition:
    """Find a task by name. One that is not marked gets the same answer as one that is missing."""
    definition = registry.lookup(name := options.task_name(value, what))
    if definition is None or not definition.declared.get("api"):
        hint = options.suggest(name, marked_tasks())
        raise ValueError(f"No task marked api=True is called {name!r}. {hint}")
    return definition


def option(value: object, name: str) -> object:
    """Read one option of `using()`."""
    # "{book.owner.email}" would copy data that the caller cannot see into a key.
    if name in ("unique", "limit_key") and re.search(r"\{[^{}:]*\.", str(value)):
        raise ValueError(f"{name} may name parameters, but not their attributes.")
    if name == "depends_on" and isinstance(value, dict):
        raise ValueError("depends_on must be a list of task ids.")
    if value is None or name not in options.USING:
        return value
    return options.USING[name](filters.using_options({name: value})[name], name)


def without_nulls(using: Mapping[str, object]) -> dict[str, object]:
    """Drop the options that are null, which leaves their defaults. A null timeout lifts it."""
    return {name: value for name, value in using.items() if value is not None or name == "timeout"}


def argument_texts(text: msgspec.Raw, name: str) -> object:
    """Split `args` or `kwargs` into the JSON text of each argument."""
    return arguments.load(text, list[msgspec.Raw] if name == "args" else dict[str, msgspec.Raw])


def task_status(value: object, what: str) -> str:
    try:
        [status] = filters.statuses(value if isinstance(value, str) else "", what)
    except ValueError:
        raise ValueError('Send "cancelled" to cancel, or "ready" to retry.') from None
    return status


def schedule_field(value: object, name: str) -> object:
    if name == "options" and isinstance(value, dict):
        value = without_nulls({key: option(each, key) for key, each in value.items()})
    return timetable.clean_field(name, filters.number(value) if name == "max_runs" else value)
