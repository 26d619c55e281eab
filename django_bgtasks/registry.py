"""The functions that a worker may run, by name. Nothing else ever runs."""

import inspect
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import django
from django.conf import settings as django_settings
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

from django_bgtasks import conf, options
from django_bgtasks.exceptions import InvalidOption, UnknownTask

if TYPE_CHECKING:
    from django_bgtasks.task.definition import Definition

# Holds former names too.
by_name: dict[str, "Definition"] = {}
# Those that no decorator above `@background_task` has been looked for yet.
_unchecked: set["Definition"] = set()


def register(definition: "Definition") -> None:
    """Give a task its names, or raise `InvalidOption` if another function has one of them."""
    names = (definition.name, *definition.declared.get("aliases", ()))
    holders = {name: by_name[name] for name in names if name in by_name}
    for name, holder in holders.items():
        if not _may_replace(holder, definition):
            raise _clash(name, holder, definition)
    for holder in holders.values():
        # After a reload, a call through the old object rightly runs the new code.
        if holder.origin.importing is None and holder.original != definition.original:
            holder.displaced_by = definition
            vars(holder).pop("resolved", None)
    by_name.update(dict.fromkeys(names, definition))
    _unchecked.add(definition)


def check_current(definition: "Definition") -> None:
    """Refuse a task whose calls a worker would run differently from a plain call."""
    if definition.displaced_by is not None:
        raise _clash(definition.name, definition, definition.displaced_by)
    _check_on_top(definition)


def _may_replace(old: "Definition", new: "Definition") -> bool:
    """Whether `new` is the same declaration again, as when its module or its test runs again."""
    if old.original == new.original and old.declared == new.declared:
        return True
    if old.origin.run is new.origin.run or old.origin.importing != new.origin.importing:
        return False
    return new.origin.importing is not None or old.path == new.path


def _clash(name: str, first: "Definition", second: "Definition") -> InvalidOption:
    return InvalidOption(
        f"{first.path} (at {first.origin.place}) and {second.path} (at {second.origin.place}) are "
        f"both called {name!r}, so a worker could not tell them apart. Give each a name of its "
        'own, with @background_task(name="...").',
        "name",
    )


def _check_on_top(definition: "Definition") -> None:
    """Look once, as a test may later wrap a task on purpose."""
    if definition in _unchecked:
        namespace = vars(sys.modules.get(definition.module, object))
        if is_wrapped(definition.task, namespace.get(definition.qualname)):
            raise below_a_decorator(definition)
        _unchecked.discard(definition)


def is_wrapped(task: object, value: object) -> bool:
    """Whether `value` is what a decorator above `@background_task` made of `task`."""
    # Asking a lazy object or a mock for the attribute would run its code.
    while value is not task and inspect.getattr_static(value, "__wrapped__", None) is not None:
        if (value := value.__wrapped__) is task:  # type: ignore[attr-defined]
            return True
    return False


def below_a_decorator(definition: "Definition") -> InvalidOption:
    return InvalidOption(
        f"{definition.path} has a decorator above @background_task, which a worker would skip. "
        "Put @background_task on top."
    )


def discover() -> None:
    """Import each app's `tasks` module, the URLconf with its views, and `BGTASKS["IMPORTS"]`."""
    autodiscover_modules("tasks")
    if getattr(django_settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018
    for module in conf.settings.IMPORTS:
        import_module(module)
    # With several `django.tasks` backends, a task declared for one can be sent to another.
    if len(getattr(django_settings, "TASKS", ())) > 1 and django.VERSION >= (6,):
        for backend in import_module("django.tasks").task_backends.all():
            if hasattr(backend, "adopt_tasks"):
                backend.adopt_tasks()
    for definition in _unchecked.intersection(by_name.values()):
        _check_on_top(definition)


def lookup(name: str) -> "Definition | None":
    """Return the task called `name`, importing the project's tasks if need be."""
    if name not in by_name:
        discover()
    return by_name.get(name)


def find(name: str) -> "Definition":
    """As `lookup`, but raise `UnknownTask` if there is none."""
    if (definition := lookup(name)) is None:
        raise UnknownTask(f"No task is called {name!r:.200}. {options.suggest(name, by_name)}")
    return definition


def unknown_advice(name: str) -> str:
    return (
        f"No running worker knows a task called {name!r}. If it was renamed, add this name to "
        "its `aliases`. If its module is never imported, list that in BGTASKS['IMPORTS']."
    )


def definitions() -> list["Definition"]:
    """Return the tasks imported so far, each once, in the order of their names."""
    return [definition for name, definition in sorted(by_name.items()) if name == definition.name]


def _forget_settings() -> None:
    for definition in by_name.values():
        vars(definition).pop("resolved", None)


conf.on_change(_forget_settings)
