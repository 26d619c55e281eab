"""Lets a test look at the tasks that wait to run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from asgiref.sync import sync_to_async

from django_bgtasks import codec, registry
from django_bgtasks.status import PENDING, status_in
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.methods import BoundMethod, ClassMethod

if TYPE_CHECKING:
    from django_bgtasks.models import Task

_MOST_SHOWN = 20


def enqueued(task: object = None) -> list["Task"]:
    """Return the tasks that wait to run, oldest first: all, or those of one function or name.

    A method taken from an instance or a class matches only the calls made through that one.
    """
    # Imported here, so that a conftest.py can import this package before Django is set up.
    from django_bgtasks.models import Task

    waiting = Task.objects.filter(status_in(*PENDING)).order_by("id")
    if task is None:
        return list(waiting)
    rows = waiting.filter(name=_definition(task).name)
    return list(
        filter(task.is_target_of, rows) if isinstance(task, BoundMethod | ClassMethod) else rows
    )


def assert_enqueued(task: object, /, *args: object, **kwargs: object) -> "Task":
    """Return the one waiting call of `task` with these arguments, or fail the test."""
    __tracebackhide__ = True
    definition = _definition(task)
    if isinstance(task, BoundMethod):
        args = (task.instance, *args)
    wanted = definition.arguments(args, kwargs)
    matches = [
        row
        for row in enqueued(task)
        if definition.arguments(*codec.decode_call(row.payload)) == wanted
    ]
    if len(matches) == 1:
        return matches[0]
    waiting = enqueued()
    lines = [
        f"Expected {_shown(definition.name, args, kwargs)} to be enqueued once, "
        f"but found it {len(matches)} times. Waiting to run: {len(waiting)}.",
        *(
            _shown(row.name, *codec.decode_call(row.payload, fetch=False))
            for row in waiting[:_MOST_SHOWN]
        ),
    ]
    raise AssertionError("\n  ".join(lines))


async def aenqueued(task: object = None) -> list["Task"]:
    return await sync_to_async(enqueued)(task)


async def aassert_enqueued(task: object, /, *args: object, **kwargs: object) -> "Task":
    return await sync_to_async(lambda: assert_enqueued(task, *args, **kwargs))()


def _definition(task: object) -> Definition:
    if isinstance(task, str):
        return registry.find(task)
    if isinstance(definition := getattr(task, "definition", None), Definition):
        return definition
    if hasattr(task, "module_path"):  # Made with Django's `@task`.
        registry.discover()
        for definition in registry.definitions():
            if definition.path == task.module_path:
                return definition
        return registry.find(task.module_path)
    raise TypeError(f"Expected a task function or its name, not {task!r:.100}.")


def _shown(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    parts = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"{name}({', '.join(parts):.300})"
