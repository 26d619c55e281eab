"""Encodes values that are plain JSON already, without packing them."""

from collections.abc import Iterable
from math import isfinite
from typing import Any

import msgspec

from django_bgtasks.codec.tags import MAX_DEPTH, MAX_INT, MIN_INT, TAG
from django_bgtasks.conf import settings

_dump = msgspec.json.Encoder().encode


def dump_if_plain(whole: object, level: Iterable[Any]) -> str | None:
    """Return the text of `whole`, whose values are `level`, if it is plain JSON and fits.

    Most values are. This checks a level at a time, with no call or copy per container, which
    makes it about twice as quick as packing.
    """
    limit = room = settings.MAX_PAYLOAD
    depth = 0
    while True:
        below: list[object] = []
        for value in level:
            kind = type(value)
            if kind is int:
                if not MIN_INT <= value <= MAX_INT:
                    return None
            elif kind is str:
                room -= len(value)
            elif kind is dict or kind is list:
                room -= 2 * len(value)
                if room < 0 or depth == MAX_DEPTH:
                    return None
                if kind is list:
                    below += value
                    continue
                for key in value:
                    if type(key) is not str or key == TAG:
                        return None
                    room -= len(key)
                below += value.values()
            elif not (value is None or kind is bool or (kind is float and isfinite(value))):
                return None
        if not below:
            break
        level = below
        depth += 1
    if room < 0:
        return None
    try:
        data = _dump(whole)
    except UnicodeEncodeError:  # A lone surrogate.
        return None
    return data.decode() if len(data) <= limit else None
