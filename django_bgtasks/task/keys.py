"""Fills in templates such as "{order_id}", which turn a call's arguments into a key."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from string import Formatter

from django.db.models import Model

from django_bgtasks import codec, validators
from django_bgtasks.codec.classes import conversion_for
from django_bgtasks.exceptions import InvalidOption

_CONTAINERS = (dict, list, tuple, set, frozenset)


class _KeyFormatter(Formatter):
    """Formats values so that equal ones, and only those, give equal text."""

    def parse(self, template: str) -> Iterator[tuple[str, str | None, str | None, str | None]]:
        gap = ""
        for text, field, format_spec, conversion in super().parse(template):
            yield text or gap, field, format_spec, conversion
            # With nothing between them, 1 and 23 would read as 12 and 3.
            gap = "" if field is None else " "

    def format_field(self, value: object, format_spec: str) -> str:
        # Two rows may print alike, and two equal sets may not.
        if isinstance(value, Model):
            return validators.ref(value)
        if isinstance(value, _CONTAINERS) or conversion_for(type(value)):
            return codec.fingerprint(value)
        return format(value, format_spec)


_formatter = _KeyFormatter()


def check(template: str, parameters: Collection[str] | None, option: str, task_name: str) -> None:
    """Refuse a template that the task's parameters, if they are known, cannot fill."""
    try:
        for root in _roots(template):
            if parameters is not None and root not in parameters:
                raise ValueError(
                    f"{root!r} is no parameter. {validators.suggest(root, parameters)}"
                )
    except ValueError as error:
        raise InvalidOption(f"{task_name}: {option}={template!r:.200}: {error}", option) from None


def fill(template: str, arguments: Mapping[str, object], option: str, task_name: str) -> str:
    """Return the key for a call's arguments, or raise `InvalidOption`."""
    try:
        return _formatter.vformat(template, (), arguments)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = repr(error)
        if missing := [root for root in _roots(template) if root not in arguments]:
            reason = f"a decorator hides which one is {missing[0]!r}. Pass it by keyword."
        raise InvalidOption(
            f"{task_name}: these arguments cannot fill {option}={template!r:.200}: {reason}", option
        ) from None


@lru_cache(maxsize=1024)
def _roots(template: str) -> list[str]:
    """Return the parameters that a template names, such as "order" for "{order.id}"."""
    roots = []
    for _, field, format_spec, conversion in _formatter.parse(template):
        if field is None:
            continue
        _formatter.convert_field("", conversion)
        # A template may come through the API, so it reaches nothing private and pads little.
        if "._" in field or re.search(r"\d{3}|\{", format_spec or ""):
            raise ValueError(f"{{{field}}} may use only public attributes and a short format.")
        roots.append(re.split(r"[.\[]", field)[0])
    return roots
