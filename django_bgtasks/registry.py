"""Keeps the registered tasks by name. A worker runs no function that is not in here."""

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import django
from django.apps import apps
from django.conf import settings as django_settings
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

from django_bgtasks import conf, validators
from django_bgtasks.exceptions import InvalidOption, UnknownTask

if TYPE_CHECKING:
    from django_bgtasks.task.definition import Definition

# Each task is here under its aliases too.
by_name: dict[str, "Definition"] = {}


@dataclass
class _Origin:
    """Says when a task was declared, which tells a reload from a second function of that name."""

    # The function's module and the one that was being imported. A reload makes a new spec.
    specs: list[ModuleSpec]
    # False in a test or a shell, where the same declaration may well run twice.
    at_startup: bool

    def reloaded(self) -> list[str]:
        """Return the names of those modules that have been reloaded or removed since."""
        return [spec.name for spec in self.specs if _spec(spec.name) is not spec]


_origins: WeakKeyDictionary["Definition", _Origin] = WeakKeyDictionary()


def register(new: "Definition") -> None:
    """Register a task, or raise `InvalidOption` if another function has one of its names."""
    names = (new.name, *new.declared.get("aliases", ()))
    importing = _importing()
    specs = [spec for spec in (_spec(new.module), importing) if spec]
    _origins[new] = _Origin(specs, at_startup=importing is not None or not apps.ready)
    for name in names:
        if name in by_name:
            _replace(by_name[name], new, name)
    by_name.update(dict.fromkeys(names, new))


def _replace(old: "Definition", new: "Definition", name: str) -> None:
    """Let `new` have the name if it is the same declaration run again, and refuse otherwise."""
    before, now = _origins[old], _origins[new]
    if (reloaded := before.reloaded()) and old.module == new.module:
        # A call through the old task rightly runs the new code.
        now.specs += filter(None, map(_spec, reloaded))
        now.at_startup |= before.at_startup
        return
    if old.original == new.original and old.declared == new.declared:
        return
    clash = (
        f"{_describe(old)} and {_describe(new)} are both called {name!r}, so a worker could not "
        'tell them apart. Give each a name of its own, with @background_task(name="...").'
    )
    if not reloaded and (before.at_startup or now.at_startup or old.path != new.path):
        raise InvalidOption(clash, "name")
    if old.original != new.original:
        old.retire(clash)


def _describe(definition: "Definition") -> str:
    others = [spec.name for spec in _origins[definition].specs if spec.name != definition.module]
    made_by = f", declared by {others[0]}" if others else ""
    return f"{definition.path} (at {definition.location}{made_by})"


def _spec(module: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(module), "__spec__", None)


def _importing() -> ModuleSpec | None:
    """Return the spec of the innermost module that is being imported, if any is."""
    for module in reversed(list(sys.modules.values())):
        # Reading an attribute of any other kind of module might load it.
        spec = getattr(module, "__spec__", None) if type(module) is ModuleType else None
        # No public name tells this. Django's `import_string` reads the same private one.
        if getattr(spec, "_initializing", False):
            return spec
    return None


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
    for definition in list(by_name.values()):
        definition.finish_declaring()


def lookup(name: str) -> "Definition | None":
    """Return the task called `name`, importing the project's tasks if need be."""
    if name not in by_name:
        discover()
    if (definition := by_name.get(name)) is not None:
        definition.finish_declaring()
    return definition


def find(name: str) -> "Definition":
    """Return the task called `name`, or raise `UnknownTask`."""
    if (definition := lookup(name)) is None:
        raise UnknownTask(f"No task is called {name!r:.200}. {validators.suggest(name, by_name)}")
    return definition


def unknown_advice(name: str) -> str:
    """Return the error message for a task whose name no worker knows."""
    return (
        f"No running worker knows a task called {name!r}. If it was renamed, add this name to "
        "its `aliases`. If its module is never imported, list that in BGTASKS['IMPORTS']."
    )


def definitions() -> list["Definition"]:
    """Return the tasks imported so far, each once, in the order of their names."""
    return [definition for name, definition in sorted(by_name.items()) if name == definition.name]


def _forget_settings() -> None:
    for definition in by_name.values():
        definition.forget_resolved()


conf.on_change(_forget_settings)
