"""Masks a task's secret arguments where they appear in text, such as an error's message."""

import json
from collections.abc import Iterator
from itertools import groupby
from urllib.parse import quote, quote_plus

from django_bgtasks import codec
from django_bgtasks.codec import Placeholder
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Task, TaskError
from django_bgtasks.presentation import masking

# Any run of this many characters of a secret is masked, as errors often quote only a part.
_PIECE = 12
# A shorter secret is masked only as a whole word, or "7" would be cut out of every number.
_SHORTEST_INSIDE_WORDS = 6


class Redactor:
    """Masks, in any text, the values that `masking` hides among one task's arguments."""

    def __init__(self, task_name: str, payload: str) -> None:
        try:
            args, kwargs = codec.decode_call(payload, fetch=False)
        except Undecodable:
            args, kwargs = (), {}
        secrets = _hidden((args, kwargs), masking.mask_call(task_name, args, kwargs))
        self._pieces = {
            spelling[start : start + _PIECE]
            for secret in secrets
            for spelling in _spellings(secret)
            for start in range(max(len(spelling) - _PIECE, 0) + 1)
        } - {""}

    def __call__(self, text: str) -> str:
        hidden: set[int] = set()
        for size in set(map(len, self._pieces)):
            for start in range(len(text) - size + 1):
                end = start + size
                if text[start:end] in self._pieces and _may_mask(text, start, end):
                    hidden.update(range(start, end))
        if not hidden:
            return text
        runs = groupby(enumerate(text), key=lambda item: item[0] in hidden)
        return "".join(MASK if hides else "".join(c for _, c in run) for hides, run in runs)


def redact(task_name: str, payload: str, text: str) -> str:
    """Return `text` without the secrets of one stored call."""
    return Redactor(task_name, payload)(text)


def last_errors(task: Task, count: int) -> list[TaskError]:
    """Return a task's last errors, newest first, without its secrets. Do not save them."""
    if errors := list(TaskError.objects.filter(task=task).order_by("-id")[:count]):
        without_secrets = Redactor(task.name, task.payload)
        for error in errors:
            error.message = without_secrets(error.message)
            error.traceback = without_secrets(error.traceback)
    return errors


def _hidden(value: object, masked: object) -> Iterator[object]:
    """Yield the single values in `value` that `masked` does not show."""
    is_hidden = masked is MASK
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _hidden(item, masked[key] if isinstance(masked, dict) else MASK)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _hidden(item, masked[index] if isinstance(masked, list | tuple) else MASK)
    elif isinstance(value, set | frozenset):
        for item in value - masked if isinstance(masked, set | frozenset) else value:
            yield from _hidden(item, MASK)
    elif isinstance(value, Placeholder):
        yield from _hidden(value.value, masked.value if isinstance(masked, Placeholder) else MASK)
    elif is_hidden and value is not None and not isinstance(value, bool):
        yield value


def _spellings(secret: object) -> set[str]:
    """Return a secret as it is, and as `repr`, JSON and a URL would write it."""
    if isinstance(secret, bytes | bytearray):
        text, escaped = secret.decode(errors="replace"), repr(bytes(secret))[2:-1]
    else:
        try:
            text = str(secret).strip()
        except ValueError:
            # Python refuses to write so long a number, so no error holds it either.
            return set()
        escaped = repr(text)[1:-1]
    data = text.encode(errors="replace")
    return {text, escaped, json.dumps(text)[1:-1], quote(data), quote_plus(data)}


def _may_mask(text: str, start: int, end: int) -> bool:
    is_inside_word = text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()
    return end - start >= _SHORTEST_INSIDE_WORDS or not is_inside_word
