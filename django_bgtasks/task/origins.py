"""Finds out where a task is being declared: in which run of which module, or in which class.

This is the one module that reads the stack. A function itself does not tell a second call of its
factory from a reload of the module that calls the factory.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass(frozen=True, eq=False)
class Origin:
    """The code whose running declared a task."""

    # The module that was being imported. There is none in a test function, a script or a shell.
    importing: str | None
    # The same object throughout one import, reload or call, and another in the next.
    run: object
    place: str


def current(module_name: str) -> Origin:
    """Return the innermost import, or else the outermost running code of the function's module."""
    origin = Origin(None, object(), module_name)
    for frame in _frames():
        name, spec = frame.f_globals.get("__name__"), frame.f_globals.get("__spec__")
        if frame.f_code.co_name == "<module>" and spec is not None and name != "__main__":
            return Origin(name, spec, _place(frame))
        if name == module_name:
            origin = Origin(None, frame, _place(frame))
    return origin


def class_namespace() -> dict[str, Any] | None:
    """Return the namespace of the class whose body is running, if one is."""
    for frame in _frames():
        # Only functions are optimized, so this is the body of a class or of a module.
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            return None if frame.f_code.co_name == "<module>" else frame.f_locals
    return None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
