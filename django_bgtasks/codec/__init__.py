"""Turns arguments and results into one line of JSON text, and back into what they were.

Plain JSON is stored as it is. Any other value becomes `{"$t": tag, "v": payload}`.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from django_bgtasks.codec.packing import CanonicalPacker, Packer, Refusal, too_large
from django_bgtasks.codec.plain import dump_if_plain
from django_bgtasks.codec.tags import MAX_DEPTH, TAG, Placeholder, register_type
from django_bgtasks.codec.unpacking import unpack
from django_bgtasks.exceptions import Undecodable

__all__ = [
    "MAX_DEPTH",
    "Placeholder",
    "decode",
    "decode_call",
    "encode",
    "encode_call",
    "fingerprint",
    "needs_database",
    "register_type",
]

_dump = msgspec.json.Encoder().encode
_dump_sorted = msgspec.json.Encoder(order="sorted").encode
_load = msgspec.json.Decoder().decode
_load_call = msgspec.json.Decoder(tuple[list[Any], dict[str, Any]]).decode
_QUOTED_TAG = f'"{TAG}"'


def encode(value: object) -> str:
    """Return the text to store for a value, or raise `Unstorable`."""
    if text := dump_if_plain(value, (value,)):
        return text
    packer = Packer()
    try:
        data = _dump(packer.pack(value))
        if not packer.fits(data):
            raise too_large()
    except Refusal as refusal:
        raise refusal.as_error() from refusal.__cause__
    return data.decode()


def encode_call(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Return the text to store for a call, or raise `Unstorable` with its `argument` set."""
    if text := dump_if_plain((args, kwargs), (*args, *kwargs.values()) if kwargs else args):
        return text

    packer = Packer()
    packed: dict[int | str, object] = {}
    arguments: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
    for argument, value in arguments:
        try:
            if isinstance(argument, str) and not argument.isprintable():
                raise Refusal("A keyword with unprintable characters", "Pass it inside a dict.")
            packed[argument] = packer.pack(value)
        except Refusal as refusal:
            raise refusal.as_error(argument) from refusal.__cause__
    data = _dump(([packed[i] for i in range(len(args))], {name: packed[name] for name in kwargs}))
    if not packer.fits(data):
        largest = max(packed, key=lambda argument: len(_dump(packed[argument])), default=None)
        raise too_large().as_error(largest)
    return data.decode()


def decode(text: str, *, fetch: bool = True) -> Any:
    """Return the value that was encoded, or raise `Undecodable`.

    With `fetch=False` nothing is queried and no registered decoder runs: model instances and
    the project's own classes come back as a `Placeholder`.
    """
    try:
        value = _load(text)
        return unpack(value, fetch) if _QUOTED_TAG in text else value
    except Undecodable:
        raise
    except _DAMAGE as error:
        raise _damaged(error) from error


def decode_call(text: str, *, fetch: bool = True) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the positional and keyword arguments that were encoded, as `decode` does."""
    try:
        call = _load_call(text)
        if _QUOTED_TAG not in text:
            return call
        args, kwargs = call
        return unpack(args, fetch), {name: unpack(kwargs[name], fetch) for name in kwargs}
    except Undecodable:
        raise
    except _DAMAGE as error:
        raise _damaged(error) from error


def needs_database(text: str) -> bool:
    """Return whether decoding may query, which an event loop's thread must not."""
    return _QUOTED_TAG in text


def fingerprint(value: object) -> str:
    """Return 32 hex digits that identify a value in any process, whatever its inner order."""
    try:
        data = _dump_sorted(CanonicalPacker().pack(value))
    except Refusal as refusal:
        raise refusal.as_error() from refusal.__cause__
    return hashlib.blake2b(data, digest_size=16).hexdigest()


# What msgspec and the constructors of the built-in types raise for a payload that is not theirs.
_DAMAGE = (
    msgspec.DecodeError,
    ArithmeticError,
    AttributeError,
    LookupError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
)


def _damaged(error: Exception) -> Undecodable:
    return Undecodable(f"The stored value is damaged ({type(error).__name__}: {error!s:.200}).")
