"""Tells whether a `tasks` module that cannot be imported may hold tasks of this queue."""

import re
import traceback
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

# These search the text, as a module with a syntax error cannot be parsed.
_USES_THIS_QUEUE = r"(?:from|import) +django_bgtasks\b|@[\w.]*\bbackground_task\b"
_USES_DJANGO_TASKS = r"(?:from|import) +django[._]tasks\b|from +django +import .*\btasks\b"
_FROM_IMPORT = re.compile(r"^ *from +([\w.]+) +import +(\([^)]*\)|.*)", re.MULTILINE)


def may_declare_tasks(module: str, error: BaseException, *, with_django_tasks: bool) -> bool:
    """Judge by its source and that of its submodules, its decorators and what broke under it."""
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
    uses = f"{_USES_THIS_QUEUE}|{_USES_DJANGO_TASKS}" if with_django_tasks else _USES_THIS_QUEUE
    return any(re.search(rf"^\s*(?:{uses})", _read(file), re.MULTILINE) for file in files)


def _read(file: str | Path | None) -> str:
    try:
        return Path(file or "").read_text("utf-8-sig", errors="replace")
    except OSError:  # Such as a frozen module.
        return ""
