"""The functions that a worker may run, by name. Nothing else ever runs."""

from importlib import import_module
from typing import TYPE_CHECKING

import django
from django.conf import settings as django_settings
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

from django_bgtasks import conf, options
from django_bgtasks.exceptions import InvalidOption, UnknownTask

if TYPE_CHECKING:
    from django_bgtasks.definition import Definition

# Holds former names too.
by_name: dict[str, "Definition"] = {}


def register(definition: "Definition") -> None:
    names = (definition.name, *definition.declared.get("aliases", ()))
    for name in names:
        # The same function comes again when its module is reloaded.
        if (other := by_name.get(name)) and other.path != definition.path:
            raise InvalidOption(
                f"{definition.path} and {other.path} are both called {name!r}. "
                "Give one of them another `name`.",
                "name",
            )
    by_name.update(dict.fromkeys(names, definition))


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
        vars(definition).pop("policy", None)


conf.on_change(_forget_settings)
