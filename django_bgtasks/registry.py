"""Keeps the registered tasks by name. A worker runs no function that is not in here."""

import logging
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.urls import get_resolver
from django.utils.module_loading import import_string, module_has_submodule

from django_bgtasks import conf, validators
from django_bgtasks.exceptions import InvalidOption, UnknownTask

if TYPE_CHECKING:
    from django_bgtasks.task.definition import Definition

logger = logging.getLogger(__name__)

# Each task is here under its aliases too.
by_name: dict[str, "Definition"] = {}
# It counts the declarations, so that what is worked out from them can be cached.
revision = 0
# The `tasks` modules that cannot be imported, and that belong to some other queue.
_skipped: set[str] = set()

# These search the text, as a module with a syntax error cannot be parsed.
_USES_THIS_QUEUE = r"(?:from|import) +django_bgtasks\b|@[\w.]*\bbackground_task\b"
_USES_DJANGO_TASKS = r"(?:from|import) +django[._]tasks\b|from +django +import .*\btasks\b"
_FROM_IMPORT = re.compile(r"^ *from +([\w.]+) +import +(\([^)]*\)|.*)", re.MULTILINE)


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
    global revision
    names = (new.name, *new.declared.get("aliases", ()))
    importing = _importing()
    specs = [spec for spec in (_spec(new.module), importing) if spec]
    _origins[new] = _Origin(specs, at_startup=importing is not None or not apps.ready)
    for name in names:
        if name in by_name:
            _replace(by_name[name], new, name)
    by_name.update(dict.fromkeys(names, new))
    revision += 1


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
        if _may_declare_tasks(module, error):
            raise
        _skipped.add(module)
        message = "%s is skipped: it has no tasks for this queue, and importing it raised %r."
        logger.info(message, module, error)


def _may_declare_tasks(module: str, error: BaseException) -> bool:
    """Judge by its source and that of its submodules, its decorators and what broke under it."""
    if any(f"{each.module}.".startswith(f"{module}.") for each in by_name.values()):
        return True
    spec = find_spec(module)
    assert spec is not None
    folders = spec.submodule_search_locations or ()
    files = [spec.origin, *(file for folder in folders for file in Path(folder).rglob("*.py"))]
    own = "\n".join(map(_read, files))
    borrowed = {"*", *re.findall(r"^\s*@(\w+)", own, re.MULTILINE)}
    for source, names in _FROM_IMPORT.findall(own):
        if borrowed.intersection(re.findall(r"\w+|\*", names)):
            with suppress(Exception):  # It may be the very module that is missing.
                files.append(getattr(find_spec(source, spec.parent), "origin", None))
    files += [entry.filename for entry in traceback.extract_tb(error.__traceback__)[1:]]
    if isinstance(error, SyntaxError):
        files.append(error.filename)
    uses = f"{_USES_THIS_QUEUE}|{_USES_DJANGO_TASKS}" if _our_backends() else _USES_THIS_QUEUE
    return any(re.search(rf"^\s*(?:{uses})", _read(file), re.MULTILINE) for file in files)


def _read(file: str | Path | None) -> str:
    try:
        return Path(file or "").read_text("utf-8-sig", errors="replace")
    except OSError:  # Such as a frozen module.
        return ""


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
