"""Defines `@background_task`, which registers a task, `get_task` and `enqueue_many`."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from asgiref.sync import sync_to_async

from django_bgtasks import registry, tracing, validators
from django_bgtasks.options import DecoratorOptions
from django_bgtasks.store.calls import Call
from django_bgtasks.task import enqueuing, methods
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask

P = ParamSpec("P")
R = TypeVar("R")


@overload
def background_task(function: Callable[P, R], /) -> BackgroundTask[P, R]: ...


@overload
def background_task(
    **given: Unpack[DecoratorOptions],
) -> Callable[[Callable[P, R]], BackgroundTask[P, R]]: ...


def background_task(function: Any = None, /, **given: Any) -> Any:
    """Register a function, method or other callable, sync or async, so that it can be enqueued."""
    if function is None:
        return lambda function: background_task(function, **given)
    kind = type(function)
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    if kind in (BackgroundTask, methods.PendingMethod):
        # Otherwise the worker would make a plain call of it, which has no `current_task()`.
        function = function.definition.original
    definition = Definition(function, given)
    if kind is classmethod or methods.may_be_method(definition):
        definition.task = methods.PendingMethod(definition, kind)
    else:
        definition.check_schedule()
        definition.task = BackgroundTask(definition, {})
        definition.deferred = definition.check_is_outermost
    registry.register(definition)
    return definition.task


def get_task(name: str) -> BackgroundTask[..., Any]:
    """Return the task with this name or alias, or raise `UnknownTask`, a `LookupError`."""
    task: BackgroundTask[..., Any] = registry.find(validators.task_name(name, "The name")).task
    return task


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    """Store all of the prepared `calls` or none, streaming them. Return their ids in order."""
    with tracing.send(calls, sending := tracing.Sending(is_batch=True)) as calls:
        sending.ids = enqueuing.enqueue_many(calls)
    return sending.ids


async def aenqueue_many(calls: Iterable[Call] | AsyncIterable[Call]) -> list[int]:
    if isinstance(calls, AsyncIterable):
        # A transaction cannot stay open across an await.
        calls = [call async for call in calls]
    return await sync_to_async(enqueue_many)(calls)
