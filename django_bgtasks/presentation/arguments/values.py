"""Converts one value, from JSON or a word of a command line, to its annotated type."""

import collections.abc
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum, EnumType
from functools import cached_property
from pathlib import PurePath
from types import GenericAlias, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from django.core.exceptions import ObjectDoesNotExist, ValidationError
from django.db import router
from django.db.models import Model

from django_bgtasks import codec, validators
from django_bgtasks.codec.annotations import is_named_tuple
from django_bgtasks.scheduling import times

Json = str | bytes | msgspec.Raw

_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_MORE_LENIENT: dict[type, Callable[[object, str], object]] = {
    datetime: times.instant,
    timedelta: times.duration,
}


def load(text: Json, kind: Any = Any, *, strict: bool = True) -> Any:
    """Parse JSON into `kind`, or raise `ValueError`."""
    try:
        return msgspec.json.decode(text, type=kind, strict=strict, dec_hook=_build)
    except msgspec.DecodeError as error:
        raise ValueError(f"{error!s:.300}.") from None
    except RecursionError:
        raise ValueError(f"It is nested more than {codec.MAX_DEPTH} deep.") from None


class Parameter:
    """Reads the values for one parameter of a task or a class, whose globals are `names`."""

    def __init__(self, names: dict[str, object], parameter: inspect.Parameter) -> None:
        self._names = names
        self.declared = parameter
        self.takes_keyword = parameter.kind in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        )

    @cached_property
    def kinds(self) -> list[object]:
        """The types to try in turn, as msgspec cannot tell `date | UUID` apart by itself."""
        annotation = self.declared.annotation
        if annotation is self.declared.empty:
            return [Any]
        # One at a time, so that a name which only type checkers know spoils no other parameter.
        holder = SimpleNamespace(__annotations__={"value": annotation})
        try:
            kind = get_type_hints(holder, self._names, include_extras=True)["value"]
        except Exception as error:
            raise ValueError(
                f"Its annotation cannot be read ({error}). Import that name at run time."
            ) from None
        if isinstance(kind, dataclasses.InitVar):
            kind = kind.type
        kinds = list(get_args(kind)) if get_origin(kind) in (Union, UnionType) else [kind]
        if self.declared.default is None and NoneType not in kinds:
            kinds.append(NoneType)
        return sorted(kinds, key=lambda kind: (kind is NoneType, kind is float))

    def from_json(self, text: Json) -> object:
        """Return the value as the first annotated type that fits, or raise `ValueError`."""
        failures = []
        for kind in self.kinds:
            try:
                if kind is datetime or kind is timedelta:
                    return _MORE_LENIENT[kind](load(text), "It")
                value = self._load(text, kind)
            except (NameError, RecursionError, TypeError, ValueError) as error:
                failures.append(str(error))
            else:
                return value if kind is Any else _in_project_zone(value)
        for kind in self.kinds:
            with suppress(ValueError):
                return _respelled(text, kind)
        raise ValueError(failures[0])

    def _load(self, text: Json, kind: Any) -> object:
        """Load one type. msgspec would drop a dataclass's misspelt field, and refuse a union."""
        if not _names_a_class(kind):
            return load(text, kind)
        if isinstance(kind, type):
            shape = dict[str, msgspec.Raw]
            given = load(text, shape | list[msgspec.Raw] if is_named_tuple(kind) else shape)
            return _construct(kind, given)
        *keys, member = get_args(kind)
        read = Parameter(self._names, self.declared.replace(annotation=member, default=...))
        if get_origin(kind) is list:
            return [read.from_json(each) for each in load(text, list[msgspec.Raw])]
        if get_origin(kind) is dict:
            members = load(text, GenericAlias(dict, (*keys, msgspec.Raw)))
            return {key: read.from_json(each) for key, each in members.items()}
        return load(text, kind)

    def from_word(self, word: str) -> object:
        """Read a word of a command line: as JSON where that fits the annotation, else as text."""
        text = word.strip()
        takes_text = str in self.kinds
        literal = text if takes_text else _LITERALS.get(text.lower(), text)
        if self.kinds[0] in (int, float):
            literal = re.sub(r"^\+?0*(?=\d)", "", literal)
        if text.startswith(("[", "{")) and not takes_text:
            return self.from_json(text)
        if not (takes_text and text.startswith('"')):
            with suppress(ValueError):
                return self.from_json(literal)
        return self.from_json(
            msgspec.json.encode(word if takes_text or Any in self.kinds else text)
        )


def _names_a_class(kind: object) -> bool:
    if isinstance(kind, type) and not issubclass(kind, Enum):
        return dataclasses.is_dataclass(kind) or is_named_tuple(kind)
    return any(map(_names_a_class, get_args(kind)))


def _construct(cls: type, given: dict[str, msgspec.Raw] | list[msgspec.Raw]) -> object:
    """Call a dataclass or a named tuple with the members of a JSON object or array."""
    signature = inspect.signature(cls)
    if isinstance(given, list):
        given = signature.bind(*given).arguments
    names: dict[str, object] = {}
    for base in reversed(cls.__mro__):
        names |= getattr(sys.modules.get(base.__module__), "__dict__", {})
    values = {}
    for name, text in given.items():
        if name not in signature.parameters:
            hint = validators.suggest(name, signature.parameters)
            raise ValueError(f"{cls.__name__} takes no field {name!r:.100}. {hint}")
        try:
            values[name] = Parameter(names, signature.parameters[name]).from_json(text)
        except ValueError as error:
            raise ValueError(f"{cls.__name__}.{name}: {error}") from None
    return cls(**values)


def _respelled(text: Json, kind: object) -> object:
    """Read what can mean only one thing: "7" or 7.0 for an `int`, or " SMS" for a choice "sms"."""
    members = get_args(kind) if get_origin(kind) in (list, set, tuple) else [kind]
    if all(member in (int, float, ...) for member in members):
        return load(text, kind, strict=False)
    choices: dict[object, object] = {}
    if get_origin(kind) is Literal:
        choices = {choice: choice for choice in get_args(kind)}
    elif isinstance(kind, EnumType):
        choices = {choice.value: choice for choice in list[Any](kind)}
    typed = load(text, str).strip().casefold()
    [choice] = [choices[value] for value in choices if str(value).casefold() == typed]
    return choice


def _build(kind: type, value: object) -> object:
    """Make a value of a type that msgspec does not know."""
    if (get_origin(kind) or kind) is collections.abc.Iterable:
        return load(msgspec.json.encode(value), list[(*get_args(kind), Any)[0]])  # type: ignore[misc]
    if kind is object:
        return value
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(msgspec.convert(value, str))
    if isinstance(kind, type) and issubclass(kind, Model) and not kind._meta.abstract:
        return _fetch(kind, value)
    raise TypeError(f"A {getattr(kind, '__name__', kind)} cannot be made from JSON")


def _fetch(model: type[Model], key: object) -> Model:
    if isinstance(key, bool) or not isinstance(key, int | str):
        raise TypeError(f"Expected the primary key of a {model.__name__}")
    # The default manager, so that a row which the project hides stays hidden.
    rows = model._default_manager.using(router.db_for_write(model))
    try:
        return rows.get(pk=validators.text(1000)(str(key), "A key"))
    except (ObjectDoesNotExist, ValidationError, ValueError):
        raise ValueError(f"No {model.__name__} has the key {key!r:.100}") from None


def _in_project_zone(value: Any, depth: int = 0) -> object:
    if isinstance(value, datetime):
        return times.in_project_zone(value)
    if depth < codec.MAX_DEPTH and not isinstance(value, Enum):
        if is_named_tuple(type(value)):
            return value._make(_in_project_zone(member, depth + 1) for member in value)
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                if field.init:
                    member = _in_project_zone(getattr(value, field.name), depth + 1)
                    object.__setattr__(value, field.name, member)
        if type(value) is dict:
            return {key: _in_project_zone(member, depth + 1) for key, member in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(_in_project_zone(member, depth + 1) for member in value)
    return value
