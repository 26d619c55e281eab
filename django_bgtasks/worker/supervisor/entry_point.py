"""Finds the script or module through which a child can become the same Django project."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured
from django.core.management import get_commands

_COMMAND = "run_bgtasks"


@dataclass(frozen=True)
class EntryPoint:
    """Holds a script's path or a module's name, and the arguments that make it run a worker."""

    target: str
    arguments: list[str]
    is_module: bool


def find(command: str | None) -> EntryPoint:
    """Return the entry point of this process, unless running it again would repeat other work.

    `command` is the name that the worker's command was run by, or None after `call_command()`.
    """
    if command in sys.orig_argv[1:]:
        # A `manage.py` may have taken flags of its own out of `sys.argv`.
        typed = sys.orig_argv if sys.argv[0] in sys.orig_argv else sys.argv
        return _main_with(typed[typed.index(sys.argv[0]) + 1 :])
    if Path(sys.argv[0]).name == "manage.py" and get_commands().keys() & sys.argv[1:2]:
        return _main_with([_COMMAND])
    if not os.environ.get("DJANGO_SETTINGS_MODULE"):
        raise ImproperlyConfigured(
            "The worker's processes cannot see settings that a script has configured. Set "
            "DJANGO_SETTINGS_MODULE, or run the tasks in this process with `Worker().run()`."
        )
    # django-configurations refuses to load the settings by any entry point but its own.
    module = "configurations" if "configurations.importer" in sys.modules else "django"
    return EntryPoint(module, [_COMMAND], is_module=True)


def _main_with(arguments: list[str]) -> EntryPoint:
    main = sys.modules["__main__"]
    if main.__spec__ and main.__spec__.name != "__main__":
        return EntryPoint(main.__spec__.name, arguments, is_module=True)
    # This module is in a folder or an archive, such as `django-admin.exe`, if it has a spec.
    path = Path(main.__file__ or sys.argv[0])
    return EntryPoint(str(path.parent if main.__spec__ else path), arguments, is_module=False)
