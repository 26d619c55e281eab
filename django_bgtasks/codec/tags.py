"""Lists the types that JSON lacks, each with its tag, its encoder and its decoder."""

import base64
import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from django.utils.safestring import SafeString

T = TypeVar("T")

TAG = "$t"
PAYLOAD = "v"
MAX_DEPTH = 100
# JSON readers disagree about integers beyond 64 bits, so those are tagged.
MIN_INT, MAX_INT = -(2**63), 2**63 - 1


class Conversion(NamedTuple):
    """Says how the values of one type are stored."""

    tag: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


@dataclass(frozen=True, repr=False)
class Placeholder:
    """Stands for an instance of a model or another class that was not fetched or rebuilt.

    It encodes back to the text that it came from.
    """

    name: str = field(compare=False)  # The model's label or the type's dotted path.
    value: object = field(compare=False)  # The primary key, or what the type's encoder returned.
    text: str

    def __repr__(self) -> str:
        return f"<{self.name} {self.value!r}>"


class InertHtml(str):
    """Replaces a `SafeString` that is decoded for display. Templates escape it."""

    __slots__ = ()


def _encode_moment(moment: dt.datetime | dt.time) -> str | dict[str, object]:
    """Return ISO 8601 text, with what that cannot hold: the zone, an offset's name, the fold."""
    zone = moment.tzinfo
    extras: dict[str, object] = {"fold": 1} if moment.fold else {}
    if isinstance(zone, ZoneInfo) and zone.key:
        extras["zone"] = zone.key
    elif zone is not None:
        offset = zone.utcoffset(None)
        if offset is None:
            raise ValueError("its time zone has no IANA key; use .astimezone(ZoneInfo(...))")
        if (name := zone.tzname(None)) and name != dt.timezone(offset).tzname(None):
            extras["name"] = name
    return {"at": moment.isoformat(), **extras} if extras else moment.isoformat()


def _decode_moment(cls: type[dt.datetime] | type[dt.time], payload: Any) -> dt.datetime | dt.time:
    if isinstance(payload, str):
        return cls.fromisoformat(payload)
    moment = cls.fromisoformat(payload["at"])
    zone = moment.tzinfo
    if "zone" in payload:
        zone = ZoneInfo(payload["zone"])
    elif "name" in payload:
        zone = dt.timezone(moment.utcoffset() or dt.timedelta(), payload["name"])
    return moment.replace(tzinfo=zone, fold=payload.get("fold", 0))


def _encode_bytes(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _decode_bytes(payload: str) -> bytes:
    return base64.b64decode(payload, validate=True)


# The int, float and str rows serve only what JSON cannot hold: more than 64 bits, NaN and the
# infinities, and lone surrogates. Hex converts in linear time, where decimal digits do not.
BUILT_IN: dict[type, Conversion] = {
    int: Conversion("int", hex, lambda payload: int(payload, 16)),
    float: Conversion("float", repr, float),
    str: Conversion(
        "str",
        lambda value: value.encode("unicode_escape").decode(),
        lambda payload: payload.encode().decode("unicode_escape"),
    ),
    bytes: Conversion("bytes", _encode_bytes, _decode_bytes),
    bytearray: Conversion(
        "bytearray", _encode_bytes, lambda payload: bytearray(_decode_bytes(payload))
    ),
    dt.datetime: Conversion(
        "datetime", _encode_moment, lambda payload: _decode_moment(dt.datetime, payload)
    ),
    dt.time: Conversion("time", _encode_moment, lambda payload: _decode_moment(dt.time, payload)),
    dt.date: Conversion("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: Conversion(
        "timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda payload: dt.timedelta(*payload),
    ),
    UUID: Conversion("uuid", str, UUID),
    Decimal: Conversion("decimal", str, Decimal),
    type(Path()): Conversion("path", str, Path),
    PurePosixPath: Conversion("posixpath", str, PurePosixPath),
    PureWindowsPath: Conversion("windowspath", str, PureWindowsPath),
    SafeString: Conversion("html", str.__str__, SafeString),
    InertHtml: Conversion("html", str.__str__, SafeString),
}
COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}

registered_by_class: dict[type, Conversion] = {}
registered_by_tag: dict[str, Conversion] = {}


def dotted_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register_type(cls: type[T], encode: Callable[[T], object], decode: Callable[[Any], T]) -> None:
    """Let instances of exactly this class be arguments, results and checkpoints.

    `encode` returns any storable value, and `decode` rebuilds the instance from it.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise TypeError("register_type() takes a class and two functions: cls, encode, decode.")
    if cls in BUILT_IN or cls in (*COLLECTIONS.values(), list, dict, bool, type(None)):
        raise ValueError(f"{cls.__name__} is already stored exactly: do not register it.")
    conversion = Conversion(dotted_path(cls), encode, decode)
    registered_by_class[cls] = registered_by_tag[conversion.tag] = conversion
