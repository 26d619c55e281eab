"""Converts instances of the project's own classes: registered ones, and annotated ones."""

import dataclasses
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from django.db.models import Choices
from django.utils import functional

from django_bgtasks.codec import annotations
from django_bgtasks.codec.tags import Conversion, registered_by_class, registered_by_tag

# The key for a dataclass's attributes that are not fields, such as those of `__post_init__`.
_OTHERS = "__dict__"
_CACHED = (cached_property, functional.cached_property)


def conversion_for(cls: type) -> Conversion | None:
    """Return how instances of exactly this class are stored, unless it is a `Choices`."""
    if cls in registered_by_class or issubclass(cls, Choices) or not annotations.is_supported(cls):
        return registered_by_class.get(cls)
    return _conversion(cls) if annotations.find(annotations.tag_of(cls)) is cls else None


def conversion_tagged(tag: str) -> Conversion | None:
    """Return the conversion that wrote this tag."""
    if ":" in tag and (cls := annotations.find(tag)):
        return _conversion(cls)
    return registered_by_tag.get(tag)


def choice(tag: str, value: object) -> object:
    """Return a member of a `Choices`, or the plain value, which equals it, if that is gone."""
    with suppress(ValueError):
        if (cls := annotations.find(tag)) and issubclass(cls, Choices):
            return cls(value)
    return value


def _conversion(cls: type) -> Conversion:
    tag = annotations.tag_of(cls)
    if issubclass(cls, Enum):
        return Conversion(tag, attrgetter("value"), cls)
    if annotations.is_named_tuple(cls):
        return Conversion(tag, lambda value: value._asdict(), partial(_decode_named_tuple, cls))
    return Conversion(tag, _encode_dataclass, partial(_decode_dataclass, cls))


def _decode_named_tuple(cls: Any, stored: dict[str, object]) -> object:
    values = cls._field_defaults | stored
    _check_fields(values, cls._fields, required=cls._fields)
    return cls._make(values[name] for name in cls._fields)


def _encode_dataclass(instance: Any) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(instance)]
    stored = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    others = {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if name not in (*names, "__orig_class__")
        and not isinstance(getattr(type(instance), name, None), _CACHED)
    }
    return stored | {_OTHERS: others} if others else stored


def _decode_dataclass(cls: Any, stored: dict[str, Any]) -> object:
    """Restore the fields as `copy` does, since `__post_init__` might change them a second time."""
    instance = object.__new__(cls)
    if _OTHERS in stored:
        vars(instance).update(stored.pop(_OTHERS))
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name, field in fields.items():
        if name not in stored and field.default is not dataclasses.MISSING:
            stored[name] = field.default
        elif name not in stored and field.default_factory is not dataclasses.MISSING:
            stored[name] = field.default_factory()
    _check_fields(stored, fields, required=[name for name in fields if fields[name].init])
    for name, value in stored.items():
        object.__setattr__(instance, name, value)  # It may be frozen.
    return instance


def _check_fields(
    given: Collection[str], fields: Collection[str], required: Collection[str]
) -> None:
    if removed := [name for name in given if name not in fields]:
        raise ValueError(f"The class no longer has the stored field {removed[0]}. Put it back.")
    if added := [name for name in required if name not in given]:
        raise ValueError(f"The field {added[0]} was not stored. Give it a default.")
