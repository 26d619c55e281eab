"""Keeps the registered tasks by name. A worker runs no function that is not in here."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.urls import get_resolver
from django.utils.module_loading import import_string, module_has_submodule

from django_bgtasks import conf, validators
from django_bgtasks.exceptions import UnknownTask
from django_bgtasks.registry import broken, clashes

if TYPE_CHECKING:
    from django_bgtasks.task.definition import Definition

logger = logging.getLogger(__name__)

# Each task is here under its aliases too.
by_name: dict[str, "Definition"] = {}
# Schedules that another library's configuration declares, in the form of `BGTASKS["SCHEDULES"]`.
schedules: dict[str, dict[str, object]] = {}
# Each registers the tasks of another library, once the project's modules are imported.
finders: set[Callable[[], None]] = set()
# It counts the declarations, so that what is worked out from them can be cached.
revision = 0
# The `tasks` modules that cannot be imported, and that belong to some other queue.
_skipped: set[str] = set()


def register(new: "Definition") -> None:
    """Register a task, or raise `InvalidOption` if another function has one of its names."""
    global revision
    names = (new.name, *new.declared.get("aliases", ()))
    clashes.note(new)
    for name in names:
        if name in by_name:
            clashes.check(by_name[name], new, name)
    by_name.update(dict.fromkeys(names, new))
    revision += 1


def discover() -> None:
    """Import each app's `tasks` module, the URLconf with its views, and `BGTASKS["IMPORTS"]`."""
    for app in apps.get_app_configs():
        module = f"{app.name}.tasks"
        if module in sys.modules or module_has_submodule(app.module, "tasks"):
            _import_tasks(module)
    if getattr(django_settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018
    for module in conf.settings.IMPORTS:
        import_module(module)
    # With several `django.tasks` backends, a task declared for one can be sent to another.
    if len(getattr(django_settings, "TASKS", ())) > 1 and (
        sys.modules.keys() & {"django.tasks", "django_tasks"}
    ):
        for backend in _our_backends():
            backend.adopt_tasks()
    for find_tasks in finders:
        find_tasks()
    for definition in list(by_name.values()):
        definition.finish_declaring()


def _our_backends() -> list[Any]:
    """Return the classes in `TASKS` that store their tasks in this queue."""
    backends = []
    for alias in getattr(django_settings, "TASKS", {}).values():
        with suppress(ImportError, ImproperlyConfigured):  # Django reports it when it is used.
            backends.append(import_string(alias["BACKEND"]))
    return [backend for backend in backends if hasattr(backend, "adopt_tasks")]


def _import_tasks(module: str) -> None:
    """Import an app's `tasks` module. A broken one is skipped, unless it has tasks of ours."""
    if module in _skipped:
        return
    try:
        import_module(module)
    except (Exception, SystemExit) as error:
        has_tasks = any(f"{each.module}.".startswith(f"{module}.") for each in by_name.values())
        if has_tasks or broken.may_declare_tasks(
            module, error, with_django_tasks=bool(_our_backends())
        ):
            raise
        _skipped.add(module)
        message = "%s is skipped: it has no tasks for this queue, and importing it raised %r."
        logger.info(message, module, error)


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
