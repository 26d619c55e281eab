"""What a caller may ask for: only tasks marked `api=True`, and keys made of its own input."""

import re
from collections.abc import Mapping
from typing import Any

from django_bgtasks import options, registry, selection
from django_bgtasks.definition import Definition
from django_bgtasks.exceptions import InvalidOption


def open_tasks() -> dict[str, Definition]:
    registry.discover()
    return {each.name: each for each in registry.definitions() if each.declared.get("api")}


def find(name: object, field: str) -> Definition:
    """A task that is not marked gets the same answer as one that does not exist."""
    name = options.clean({field: name}, {field: options.task_name}, "The body")[field]
    definition = registry.lookup(str(name))
    if definition is None or not definition.declared.get("api"):
        hint = options.suggest(name, open_tasks())
        raise InvalidOption(f"No task marked api=True is called {name!r}. {hint}", field)
    return definition


def using_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for `using()`. Null leaves a default, or lifts a timeout."""
    for name in ("unique", "limit_key"):
        # "{book.owner.email}" would copy data that the caller cannot see into a key.
        if isinstance(given.get(name), str) and re.search(r"\{[^{}:]*\.", given[name]):
            raise InvalidOption(f"{name} may name parameters, but not their attributes.", name)
    if isinstance(given.get("depends_on"), dict):
        raise InvalidOption("depends_on must be a list of task ids.", "depends_on")
    return selection.using_options(
        {k: v for k, v in given.items() if v is not None or k == "timeout"}
    )
