"""`@background_task`, which registers a task, and `enqueue_many`."""

from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, Unpack, overload

from asgiref.sync import sync_to_async

from django_bgtasks import registry
from django_bgtasks.store.calls import Call
from django_bgtasks.task import methods
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask, Duration, SharedOptions

P = ParamSpec("P")
R = TypeVar("R")


class TaskOptions(SharedOptions, total=False):
    name: str
    aliases: Sequence[str]
    backoff: Duration | Callable[[int], Duration]
    retry_on: type[BaseException] | tuple[type[BaseException], ...]
    retry_on_false: bool
    on_failure: BackgroundTask[..., Any] | str | None
    atomic: bool
    on_crash: Literal["retry", "fail"]
    keep: Duration
    concurrency: int | None
    rate: str | None
    cron: str | None
    every: Duration | None
    api: bool


@overload
def background_task(function: Callable[P, R], /) -> BackgroundTask[P, R]: ...


@overload
def background_task(
    **given: Unpack[TaskOptions],
) -> Callable[[Callable[P, R]], BackgroundTask[P, R]]: ...


def background_task(function: Any = None, /, **given: Any) -> Any:
    """Register a function, method or other callable, sync or async, so that it can be enqueued."""
    if function is None:
        return lambda function: background_task(function, **given)
    kind = type(function)
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    if kind is BackgroundTask:
        # Or the call would count as a plain one, which has no `current_task()`.
        function = function.definition.original
    definition = Definition(function, given)
    definition.task = BackgroundTask(definition, {})
    if not methods.await_class(definition, kind):
        definition.check_schedule()
    registry.register(definition)
    return definition.task


def enqueue_many(calls: Iterable[Call]) -> list[int]:
    """Store all of the prepared `calls` or none, streaming them. Return their ids in order."""
    from django_bgtasks.store import enqueue

    return enqueue.enqueue_many(calls)


async def aenqueue_many(calls: Iterable[Call] | AsyncIterable[Call]) -> list[int]:
    if isinstance(calls, AsyncIterable):
        # A transaction cannot stay open across an await.
        calls = [call async for call in calls]
    return await sync_to_async(enqueue_many)(calls)
