"""Finds the dataclasses, named tuples and enums that the tasks' annotations name.

Only these classes are ever rebuilt. A stored tag is a key into them, never a path to import.
"""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, lru_cache
from typing import Any, ForwardRef, get_args, get_origin, is_typeddict

from django.apps import apps

from django_bgtasks import registry

Namespace = Mapping[str, object]
# Each annotation met so far, with its namespace, by their ids.
Seen = dict[tuple[int, int], tuple[object, Namespace]]


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_supported(cls: type) -> bool:
    """Return whether an annotation is enough to make this class storable."""
    if dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__:
        return True
    return issubclass(cls, Enum) or is_named_tuple(cls)


def tag_of(cls: type) -> str:
    # The colon keeps it apart from the tag of a registered class, whose payload differs.
    return f"{cls.__module__}:{cls.__qualname__}"


def find(tag: str, *, may_import: bool = True) -> type | None:
    """Return the annotated class with this tag, importing the project's tasks if need be."""
    if may_import and apps.ready and tag not in _classes(registry.revision):
        _discover_once()
    return _classes(registry.revision).get(tag)


@cache
def _discover_once() -> None:
    registry.discover()
    _classes.cache_clear()


@lru_cache(maxsize=1)
def _classes(revision: int) -> dict[str, type]:
    seen: Seen = {}
    for definition in registry.definitions():
        function, signature = inspect.unwrap(definition.original), definition.signature
        names = getattr(function, "__globals__", None) or _globals_of(definition.module)
        hints = [each.annotation for each in signature.parameters.values()]
        _visit([*hints, signature.return_annotation], names, seen)
    classes = [hint for hint, _ in seen.values() if isinstance(hint, type)]
    return {tag_of(cls): cls for cls in classes if is_supported(cls)}


def _visit(hint: Any, names: Namespace, seen: Seen) -> None:
    """Add to `seen` all that an annotation names, and all that those classes' fields name."""
    if isinstance(hint, ForwardRef):
        module = hint.__forward_module__
        hint, names = hint.__forward_arg__, _globals_of(module) if module else names
    if isinstance(hint, Enum):  # As in Literal[Colour.RED].
        hint = type(hint)
    # A class means the same everywhere, but `list["Item"]` does not.
    key = id(hint), 0 if isinstance(hint, type) else id(names)
    if key not in seen:
        seen[key] = hint, names
        for part, scope in _parts(hint, names):
            _visit(part, scope, seen)


def _parts(hint: Any, names: Namespace) -> Iterator[tuple[object, Namespace]]:
    """Yield the annotations inside this one, each with the names that it can see."""
    if isinstance(hint, str):
        yield from ((part, names) for part in _named_in(hint, names))
    elif isinstance(hint, list):
        yield from ((part, names) for part in hint)
    elif origin := get_origin(hint):
        yield from ((part, names) for part in (origin, *get_args(hint)))
    elif not isinstance(hint, type):
        # What a `type` statement, a NewType and a TypeVar stand for.
        for attribute in ("__value__", "__supertype__", "__bound__"):
            with suppress(AttributeError, NameError):
                yield getattr(hint, attribute), names
    elif is_supported(hint) or is_typeddict(hint):
        yield list(getattr(hint, "__orig_bases__", ())), names
        for base in hint.__mro__:
            scope = {**vars(base), **_globals_of(base.__module__)}
            yield list(inspect.get_annotations(base).values()), scope


def _named_in(text: str, names: Namespace) -> Iterator[object]:
    """Yield what a string names. Evaluating it would fail on a name that only checkers know."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text.strip(), mode="eval")):
            yield node.value if isinstance(node, ast.Constant) else _resolve(node, names)


def _resolve(node: ast.AST, names: Namespace) -> object:
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _globals_of(module: str) -> Namespace:
    return getattr(sys.modules.get(module), "__dict__", {})
