"""Tells a task that is declared again, as by a reload, from a second function of that name."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from django.apps import apps

from django_bgtasks.exceptions import InvalidOption

if TYPE_CHECKING:
    from django_bgtasks.task.definition import Definition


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


def note(new: "Definition") -> None:
    """Remember when a task was declared. Call this as it is declared."""
    importing = _importing()
    specs = [spec for spec in (_spec(new.module), importing) if spec]
    _origins[new] = _Origin(specs, at_startup=importing is not None or not apps.ready)


def check(old: "Definition", new: "Definition", name: str) -> None:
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
