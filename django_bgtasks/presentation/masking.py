"""Masks the values that look secret, by the rule of Django's error reports.

Values are decoded with `fetch=False`, so showing a model instance runs no query.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from django_bgtasks import codec, registry
from django_bgtasks.codec import Placeholder
from django_bgtasks.codec.secrets import MASK, looks_secret
from django_bgtasks.codec.tags import PAYLOAD, TAG

K = TypeVar("K")

_MISSING = object()


def mask(value: object, *, all_text: bool = False) -> object:
    """Mask each value with a secret-looking key at any depth, and with `all_text` any string."""
    if isinstance(value, dict):
        return _mask_dict(value)
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(mask(item, all_text=all_text) for item in value)
    if isinstance(value, Placeholder):
        return _with_value(value, mask(value.value))
    return MASK if all_text and isinstance(value, str | bytes | bytearray) else value


def mask_call(
    task_name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[object], dict[str, object]]:
    """Mask a call's arguments. Positional text is masked if its parameter is not known."""
    possible = _possible_names(task_name, len(args), kwargs)
    masked = [
        MASK if any(map(looks_secret, names)) else mask(value, all_text=not names)
        for names, value in zip(possible, args, strict=True)
    ]
    return masked, _mask_dict(kwargs)


def call(task_name: str, payload: str) -> tuple[list[object], dict[str, object]]:
    """Return a stored call's masked `args` and `kwargs`, or raise `Undecodable`."""
    return mask_call(task_name, *codec.decode_call(payload, fetch=False))


def arguments(task_name: str, payload: str) -> list[tuple[str, object]]:
    """Return a stored call's masked arguments, each with its parameter's name or its position."""
    args, kwargs = call(task_name, payload)
    names = parameter_names(task_name, len(args))
    labels = [name or f"[{index}]" for index, name in enumerate(names)]
    return [*zip(labels, args, strict=True), *kwargs.items()]


def holds_secrets(task_name: str, payload: str) -> bool:
    """Return whether masking hides anything in a stored call."""
    args, kwargs = codec.decode_call(payload, fetch=False)
    return mask_call(task_name, args, kwargs) != (list(args), kwargs)


def stored(text: str | None) -> object:
    """Return a stored result or checkpoint, masked, or raise `Undecodable`."""
    return None if text is None else mask(codec.decode(text, fetch=False))


def unmask(edited: object, original: object = _MISSING) -> Any:
    """Replace each `MASK` in `edited` with its value in `original`, or raise `ValueError`."""
    if isinstance(edited, str) and edited == MASK:
        if original is _MISSING:
            raise ValueError(
                "A hidden value was moved, so it is unclear what it stands for. "
                "Leave it where it was, or type the real value."
            )
        return original
    if isinstance(edited, dict):
        before = original if isinstance(original, dict) else {}
        return {key: unmask(item, before.get(key, _MISSING)) for key, item in edited.items()}
    if isinstance(edited, list | tuple):
        items = original if isinstance(original, list | tuple) else ()
        return type(edited)(map(unmask, edited, _match_originals(edited, items)))
    if isinstance(edited, set | frozenset) and MASK in repr(edited):
        is_same = edited in (mask(original), mask(original, all_text=True))
        # A set has no positions to match by, so an edited one is refused.
        return original if is_same else unmask(MASK)
    if isinstance(edited, Placeholder):
        inner = original.value if isinstance(original, Placeholder) else _MISSING
        return _with_value(edited, unmask(edited.value, inner))
    return edited


def parameter_names(task_name: str, count: int) -> list[str | None]:
    """Return the names of the first `count` positional arguments, with None for any unknown."""
    if not count or (definition := registry.lookup(task_name)) is None:
        return [None] * count
    possible = definition.possible_parameters(count, ())
    return [definition.parameter_name(i) if each else None for i, each in enumerate(possible)]


def _mask_dict(items: Mapping[K, object]) -> dict[K, object]:
    return {key: MASK if looks_secret(key) else mask(item) for key, item in items.items()}


def _possible_names(task_name: str, count: int, keywords: Collection[str]) -> list[list[str]]:
    if not count or (definition := registry.lookup(task_name)) is None:
        return [[]] * count
    possible = definition.possible_parameters(count, keywords)
    return [[parameter.name for parameter in each] for each in possible]


def _match_originals(edited: Sequence[object], original: Sequence[object]) -> list[object]:
    """Return the original of each edited item, so that reordering a list swaps no secrets."""
    shown = [repr(mask(item)) for item in original]
    positions: dict[str, list[int]] = {}
    for index, text in enumerate(shown):
        positions.setdefault(text, []).append(index)
    texts = [repr(item) for item in edited]
    present = set(texts)
    paired = []
    for index, text in enumerate(texts):
        found = positions.get(text, [])
        if len(found) == 1:
            paired.append(original[found[0]])
        elif len(texts) == len(shown) and (shown[index] == text or shown[index] not in present):
            paired.append(original[index])
        else:
            paired.append(_MISSING)
    return paired


def _with_value(placeholder: Placeholder, value: object) -> Placeholder:
    if value is placeholder.value or value == placeholder.value:
        return placeholder
    node = {TAG: placeholder.name, PAYLOAD: msgspec.Raw(codec.encode(value))}
    return Placeholder(placeholder.name, value, msgspec.json.encode(node).decode())
