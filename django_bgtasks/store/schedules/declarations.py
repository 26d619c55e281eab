"""The schedules that the code declares: on the decorator, and in `BGTASKS["SCHEDULES"]`."""

from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ValidationError

from django_bgtasks import codec, options, registry
from django_bgtasks.conf import settings
from django_bgtasks.exceptions import InvalidOption, Unstorable
from django_bgtasks.scheduling import timetable

# The fields of a `Schedule`, cleaned, with `args` and `kwargs` as its `payload`.
Declaration = dict[str, Any]

_KEYS = {*timetable.RULES, "args", "kwargs"} - {"name"}


def collect() -> dict[str, Declaration]:
    """Return them all by name. A setting replaces the decorator's schedule of the same name."""
    decorated = {
        each.name: _read(each.name, {"task_name": each.name, kind: each.declared[kind]})
        for each in registry.definitions()
        for kind in ("cron", "every")
        if each.declared.get(kind)
    }
    return decorated | in_settings()


def in_settings() -> dict[str, Declaration]:
    """Raise `InvalidOption` for all that can be seen to be wrong without importing a task."""
    found: dict[str, Declaration] = {}
    for name, given in settings.SCHEDULES.items():
        try:
            declaration = _read(name, given)
            if found.setdefault(declaration["name"], declaration) is not declaration:
                raise ValidationError("Another entry has the same name.")
        except ValidationError as error:
            raise InvalidOption(f"{where(name)}: {' '.join(error.messages)}") from None
    return found


def where(name: object) -> str:
    return f"BGTASKS['SCHEDULES'][{name!r}]"


def _read(name: str, given: object) -> Declaration:
    if not isinstance(given, Mapping):
        example = {"task_name": "shop.tasks.clean_up", "cron": "0 3 * * *"}
        raise ValidationError(f"It must be a dict such as {example}, not {given!r:.100}.")
    for key in given:
        if key not in _KEYS:
            raise ValidationError(f"A schedule has no {key!r}. {options.suggest(key, _KEYS)}")
    fields = timetable.clean({**given, "name": name})
    args, kwargs = timetable.clean_arguments(given.get("args"), given.get("kwargs"))
    try:
        return fields | {"payload": codec.encode_call(args, kwargs)}
    except Unstorable as error:
        raise ValidationError(f"Argument {error.argument!r}: {error}") from None
