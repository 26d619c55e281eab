"""Rewrites a value as plain JSON types, within the limits of size and depth."""

import datetime as dt
import math
import reprlib
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from django.core.files import File
from django.db import models, router
from django.utils.functional import Promise
from django.utils.safestring import SafeString

from django_bgtasks.codec import annotations, classes
from django_bgtasks.codec.tags import (
    BUILT_IN,
    MAX_DEPTH,
    MAX_INT,
    MIN_INT,
    PAYLOAD,
    TAG,
    Conversion,
    Placeholder,
    dotted_path,
    registered_by_class,
)
from django_bgtasks.conf import settings
from django_bgtasks.exceptions import Unstorable

T = TypeVar("T")
Members = TypeVar("Members", list[object], dict[object, object])

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


class Refusal(Exception):
    """Reports an unstorable value. Each container that it passes through adds a key to `path`."""

    def __init__(self, what: str, fix: str, *, has_place: bool = True) -> None:
        self.what, self.fix, self.has_place = what, fix, has_place
        self.path: list[object] = []

    def as_error(self, argument: int | str | None = None) -> Unstorable:
        path = "".join(f"[{reprlib.repr(key)}]" for key in reversed(self.path))
        place = f" at {path}" if path and self.has_place else ""
        error = Unstorable(f"{self.what}{place} cannot be stored. {self.fix}")
        error.argument = argument
        return error


def too_large() -> Refusal:
    return Refusal(
        f"More than {settings.MAX_PAYLOAD:,} bytes",
        "Save the data elsewhere and pass its key, or raise BGTASKS['MAX_PAYLOAD'].",
        has_place=False,
    )


class Packer:
    """Packs the values of one payload.

    It counts a lower bound of their size as it goes, so that a huge value, or a small one that
    holds the same list many times over, is refused before any of it is written out.
    """

    def __init__(self) -> None:
        self._room: int = settings.MAX_PAYLOAD
        # How much longer the bytes, and the text with lone surrogates, became as ASCII.
        self._growth = 0

    def fits(self, data: bytes) -> bool:
        """Return whether the JSON of what was packed is within the limit.

        Text and bytes count at their own size, without JSON's escapes or Base64.
        """
        if len(data) <= settings.MAX_PAYLOAD:
            return True
        data = data.replace(b"\\\\", b"_")
        escapes = data.count(b"\\") + 4 * data.count(b"\\u")
        return len(data) - escapes - self._growth <= settings.MAX_PAYLOAD

    def pack(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind is dict:
            return self._pack_dict(value, depth)
        if kind is list:
            return self._pack_list(value, depth)
        if kind is str:
            if len(value) > self._room or value.isascii() or _is_utf8(value):
                self._spend(len(value))
                return value
        elif (
            value is None
            or kind is bool
            or (kind is int and MIN_INT <= value <= MAX_INT)
            or (kind is float and math.isfinite(value))
        ):
            return value
        return self._pack_other(value, depth)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise too_large()

    def _tag(self, tag: str, payload: object) -> dict[str, object]:
        self._spend(len(tag) + 12)
        return {TAG: tag, PAYLOAD: payload}

    def _pack_list(self, values: Collection[object], depth: int) -> list[object]:
        self._spend(2 * len(values))
        packed = list(values)
        return self._pack_members(packed, enumerate(packed), depth)

    def _pack_dict(self, value: dict[object, object], depth: int) -> object:
        size = 5 * len(value)
        for key in value:
            if type(key) is not str or not key.isascii() or key == TAG:
                return self._pack_pairs(value, depth)
            size += len(key)
        self._spend(size)
        return self._pack_members(value.copy(), value.items(), depth)

    def _pack_members(
        self, packed: Members, members: Iterable[tuple[Any, object]], depth: int
    ) -> Members:
        """Pack each member of a copied list or dict in place."""
        depth = _deeper(depth)
        for key, member in members:
            try:
                packed[key] = self.pack(member, depth)
            except Refusal as refusal:
                refusal.path.append(key)
                raise
        return packed

    def _pack_pairs(self, value: dict[object, object], depth: int) -> object:
        try:
            keys = self._pack_list(value, depth)
        except Refusal as refusal:
            refusal.path.clear()
            if refusal.has_place:
                refusal.what += " in a key of the dict"
            raise
        members = self._pack_members(value.copy(), value.items(), depth).values()
        pairs = list(zip(keys, members, strict=True))
        if all(type(key) is str and key != TAG for key in keys):
            return dict(pairs)
        return self._tag("dict", self._arrange(pairs))

    def _arrange(self, pairs: list[tuple[object, object]]) -> list[tuple[object, object]]:
        return pairs

    def _pack_other(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is tuple:
            return self._tag("tuple", self._pack_list(value, depth))
        if kind is set or kind is frozenset:
            return self._tag(kind.__name__, _in_order(self._pack_list(value, depth)))
        if kind is bytes or kind is bytearray or kind is str:
            return self._pack_as_ascii(value, BUILT_IN[kind])
        if conversion := BUILT_IN.get(kind) or BUILT_IN.get(_real_type(value)):
            return self._convert(value, conversion, 0)
        if kind is Placeholder:
            self.pack(value.value, depth)  # Only to count its size.
            return msgspec.Raw(value.text)
        if conversion := classes.conversion_for(kind):
            # An annotated class's fields are a dict, which is a level already.
            is_level = kind in registered_by_class
            return self._convert(value, conversion, _deeper(depth) if is_level else depth)
        if isinstance(value, models.Model):  # Also true of the lazy request.user.
            return self._pack_instance(value, depth)
        if isinstance(value, models.Choices):
            return self._pack_choice(value, depth)
        if isinstance(value, Promise):
            return self.pack(str(value), depth)
        raise Refusal(f"A value of type {_type_name(kind)}", _fix_for(value))

    def _pack_as_ascii(self, value: str | bytes | bytearray, conversion: Conversion) -> object:
        size = len(value.encode(errors="surrogatepass") if isinstance(value, str) else value)
        self._spend(size)
        payload = str(conversion.encode(value))
        self._growth += len(payload) - size
        return self._tag(conversion.tag, payload)

    def _pack_choice(self, member: models.Choices, depth: int) -> object:
        value, tag = self.pack(member.value, depth), annotations.tag_of(type(member))
        is_annotated = annotations.find(tag, may_import=False) is type(member)
        return self._tag("choice", [tag, value]) if is_annotated else value

    def _convert(self, value: object, conversion: Conversion, depth: int) -> object:
        try:
            payload = conversion.encode(value)
            if payload is value and type(value) in registered_by_class:
                raise TypeError("its `encode` must return a plain value, not its argument")
        except Exception as error:
            what = f"A value of type {_type_name(type(value))}"
            raise Refusal(what, f"Encoding it failed: {error}.") from error
        return self._tag(conversion.tag, self.pack(payload, depth))

    def _pack_instance(self, instance: models.Model, depth: int) -> object:
        model = instance.__class__
        if instance.pk is None or instance._state.adding:
            raise Refusal(f"An unsaved {model._meta.label}", "Save it first: it travels by key.")
        reference = [model._meta.label_lower, instance.pk]
        # On the usual database, the same key could belong to an unrelated row.
        alias = router.db_for_write(model, instance=instance)
        if alias != router.db_for_write(model):
            reference.append(alias)
        return self._tag("model", self._pack_list(reference, depth))


class CanonicalPacker(Packer):
    """Packs equal values, such as 1 and 1.0, alike. The output is for hashing, not for decoding."""

    def pack(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind is float and value.is_integer():
            value = int(value)
        elif kind is SafeString:
            value = str.__str__(value)
        elif kind is frozenset:
            value = set(value)
        elif kind is Decimal and value.is_finite():
            # normalize() would round to the precision of the caller's context.
            sign, digits, exponent = value.as_tuple()
            kept = len(bytes(digits).rstrip(b"\0"))
            value = Decimal((sign, digits[:kept], exponent + len(digits) - kept) if kept else 0)
        elif _real_type(value) is type(_EPOCH) and value.utcoffset() is not None:
            return self._tag("instant", super().pack(value - _EPOCH, depth))
        return super().pack(value, depth)

    def _pack_choice(self, member: models.Choices, depth: int) -> object:
        return self.pack(member.value, depth)

    def _arrange(self, pairs: list[tuple[object, object]]) -> list[tuple[object, object]]:
        return _in_order(pairs)


def _real_type(value: object) -> type:
    """Return the type of a value, taking freezegun's dates and datetimes for the real ones."""
    kind = type(value)
    return kind.__mro__[1] if kind.__module__ == "freezegun.api" else kind


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        what = f"A value that contains itself or is nested more than {MAX_DEPTH} deep"
        raise Refusal(what, "Flatten it.", has_place=False)
    return depth + 1


def _in_order(packed: list[T]) -> list[T]:
    # A set's own order changes with each process's hash seed.
    return sorted(packed, key=msgspec.json.encode)


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _type_name(kind: type) -> str:
    return dotted_path(kind).removeprefix("builtins.")


def _fix_for(value: object) -> str:
    if isinstance(value, models.QuerySet):
        return "Pass list(queryset.values_list('pk', flat=True)), or query inside the task."
    if isinstance(value, File):
        return "Save the file, and pass its name or the model instance that holds it."
    if annotations.is_supported(type(value)):
        return (
            "Name this very class in the task's annotations, with an import that is not under "
            "TYPE_CHECKING, or add it with register_type()."
        )
    for base in (dict, list, tuple, set, str, int, float):
        if isinstance(value, base):
            return f"Pass a plain {base.__name__}, or add its class with register_type()."
    return "Pass plain data, or add its class with register_type()."
