"""Defines `TaskContext`, the object that `current_task()` returns."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, overload

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.db.models import Manager, QuerySet
from django.utils import timezone

from django_bgtasks import codec, validators
from django_bgtasks.context import matching
from django_bgtasks.context.loops import Iteration
from django_bgtasks.context.querysets import source_of_rows
from django_bgtasks.context.scopes import Scope
from django_bgtasks.context.sources import Items, Source
from django_bgtasks.context.steps import NOT_STORED, Step
from django_bgtasks.context.storage import RollbackDetector, Storage
from django_bgtasks.context.upstream import Upstream
from django_bgtasks.context.waits import Sleep, ValueWait
from django_bgtasks.db import clock
from django_bgtasks.exceptions import Unresumable
from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.checkpoints import MAIN

P = ParamSpec("P")
T = TypeVar("T")

SAVE_EVERY = 0.25
CHUNK_SIZE = 500
_LARGEST_PROGRESS = 1e300


class TaskContext:
    """Gives a running task its own id and name, and its progress, steps, loops and waits.

    Each method is a safe point, where a timeout or a cancellation is raised.
    """

    def __init__(self, attempt: Attempt | None) -> None:
        self._attempt = attempt
        self.id: int | None = None if attempt is None else attempt.id
        self.name: str | None = None if attempt is None else attempt.name
        self.queue_name: str | None = None if attempt is None else attempt.claim.queue_name
        self.attempt: int = 1 if attempt is None else attempt.number
        self.upstream = Upstream(self.id)
        self._top: Scope | None = None
        self._last_checkpoint: tuple[object, RollbackDetector] | None = None

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._call[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self._call[1])

    @cached_property
    def _call(self) -> tuple[Sequence[Any], dict[str, Any]]:
        return ((), {}) if self._attempt is None else codec.decode_call(self._attempt.payload)

    @property
    def retries_left(self) -> int:
        """How many more attempts may follow if this one fails."""
        if (attempt := self._attempt) is None:
            return 0
        retries = attempt.definition.retries_for(attempt.stored)
        return max(0, retries - attempt.failures)

    def set_progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Report progress. It only notes the figures, which the worker writes in the background."""
        try:
            if not (
                0 <= done < _LARGEST_PROGRESS and (total is None or 0 <= total < _LARGEST_PROGRESS)
            ):
                raise TypeError
        except TypeError:
            raise ValueError(
                f"set_progress() takes numbers from 0 up, not done={done!r}, total={total!r}."
            ) from None
        if (attempt := self._attempt) is not None:
            attempt.progress = (float(done), None if total is None else float(total), str(message))
            attempt.safe_point()

    @property
    def last_checkpoint(self) -> Any:
        """The value of the latest `checkpoint()`, of this attempt or an earlier one, or None."""
        attempt, known = self._attempt, self._last_checkpoint
        if known is not None and not known[1].saw_rollback:
            return known[0]
        if attempt is None or (known is None and not attempt.stored.has_checkpoint):
            return None
        text = self._top_of(attempt).storage.read(MAIN)
        self._last_checkpoint = None if text is None else codec.decode(text), RollbackDetector()
        return self._last_checkpoint[0]

    async def alast_checkpoint(self) -> Any:
        return await sync_to_async(lambda: self.last_checkpoint)()

    def checkpoint(self, value: object) -> None:
        """Store a value, which a later attempt finds as `last_checkpoint`."""
        self._checkpoint(value, codec.encode(value))

    async def acheckpoint(self, value: object) -> None:
        # Encoded here, before another coroutine can change it.
        await sync_to_async(self._checkpoint)(value, codec.encode(value))

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function`, unless an earlier attempt did: then return the result it stored."""
        if iscoroutinefunction(function):
            raise TypeError(f"Step {name!r} is an async function: use `await task.astep(...)`.")
        step = self._begin_step(name, function)
        if step is None:
            return function(*args, **kwargs)
        with step.running():
            result: T = step.stored_result()
            if result is NOT_STORED:
                result = function(*args, **kwargs)
                step.save(result)
        self._safe_point()
        return result

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    async def astep(
        self, name: str, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> object:
        """Do what `step` does. A synchronous function runs off the event loop."""
        step = self._begin_step(name, function)
        if step is None:
            return await _call(function, *args, **kwargs)
        with step.running():
            result = await sync_to_async(step.stored_result)()
            if result is NOT_STORED:
                result = await _call(function, *args, **kwargs)
                await sync_to_async(step.save)(result)
        self._safe_point()
        return result

    def sleep(self, name: str, duration: float | timedelta | datetime) -> None:
        """End the attempt, and run the task again after `duration`. That attempt goes on here."""
        label, seconds = _label(name), _seconds_of(duration, "A sleep's duration")
        self._safe_point()
        if (top := self._scope("sleep()")) is None:
            time.sleep(seconds)
        else:
            Sleep(top.current(), label).run(label, seconds)

    async def asleep(self, name: str, duration: float | timedelta | datetime) -> None:
        if self._attempt is None:
            _label(name)
            await asyncio.sleep(_seconds_of(duration, "A sleep's duration"))
        else:
            await sync_to_async(self.sleep)(name, duration)

    def wait_for(
        self,
        name: str,
        timeout: float | timedelta | datetime | None = None,
        *,
        key: str | int | None = None,
    ) -> Any:
        """Return the value that is sent to the task as `name`, or raise `TimeoutError`.

        Until it is sent the attempt ends, as for `sleep`. `key` tells several calls apart.
        """
        name = validators.value_name(name)
        seconds = None if timeout is None else _seconds_of(timeout, "timeout")
        if not isinstance(key, str | int | None):
            raise TypeError(f"A wait's key must be a string or a whole number, not {key!r}.")
        self._safe_point()
        if (top := self._scope("wait_for()")) is None:
            raise Unresumable(
                f"wait_for({name!r}) needs a task that was enqueued, as nothing can be sent to a "
                "plain call. In a test, use enqueue(), send() and run_tasks()."
            )
        return ValueWait(top.current(), name, key).value(seconds)

    async def await_for(
        self,
        name: str,
        timeout: float | timedelta | datetime | None = None,
        *,
        key: str | int | None = None,
    ) -> Any:
        return await sync_to_async(self.wait_for)(name, timeout, key=key)

    def iterate(
        self,
        items: "QuerySet[Any, T] | Collection[T]",
        *,
        name: str | None = None,
        save_every: float | timedelta = SAVE_EVERY,
        chunk_size: int = CHUNK_SIZE,
    ) -> Iterable[T]:
        """Go through a queryset or a sequence, from after the last item that was finished."""
        return self._iteration(items, name, save_every, chunk_size)

    def aiterate(
        self,
        items: "QuerySet[Any, T] | Collection[T]",
        *,
        name: str | None = None,
        save_every: float | timedelta = SAVE_EVERY,
        chunk_size: int = CHUNK_SIZE,
    ) -> AsyncIterable[T]:
        return self._iteration(items, name, save_every, chunk_size)

    def _iteration(
        self, items: object, name: str | None, save_every: object, chunk_size: int
    ) -> Iteration[Any]:
        return Iteration(
            self._scope("iterate()"),
            _source_of(items, validators.whole_number(1, 10_000)(chunk_size, "chunk_size")),
            None if name is None else _label(name),
            to_seconds(save_every, "save_every"),
        )

    def _checkpoint(self, value: object, text: str) -> None:
        if (top := self._scope("checkpoint()")) is not None:
            matching.before_checkpoint(top.current())
            top.storage.write_checkpoint(text)
        self._last_checkpoint = value, RollbackDetector()
        self._safe_point()

    def _begin_step(self, name: str, function: object) -> Step | None:
        label = _label(name)
        if not callable(function):
            raise TypeError(
                f"Step {name!r} needs a function and then its arguments, as in "
                f'step("login", log_in, user), not a {type(function).__name__}.'
            )
        self._safe_point()
        top = self._scope("step()")
        return None if top is None else Step(top.current(), label)

    def _safe_point(self) -> None:
        if self._attempt is not None:
            self._attempt.safe_point()

    def _scope(self, feature: str) -> Scope | None:
        """Return the task's top scope, or None in a plain call."""
        if self._attempt is None:
            return None
        if self._attempt.is_atomic:
            raise Unresumable(
                f"{feature} cannot be used with atomic=True, where a failure undoes all the work "
                "and a retry must start over. Drop atomic=True, or use plain code."
            )
        return self._top_of(self._attempt)

    def _top_of(self, attempt: Attempt) -> Scope:
        self._top = self._top or Scope(Storage(attempt))
        return self._top


def _source_of(items: object, chunk_size: int) -> Source:
    if isinstance(items, Manager | QuerySet):
        return source_of_rows(items.all() if isinstance(items, Manager) else items, chunk_size)
    if not isinstance(items, Collection) or isinstance(items, set | frozenset):
        raise TypeError(
            f"iterate() takes a queryset or a sequence, which come in the same order on every "
            f"attempt, not a {type(items).__name__}. Pass list(...) or sorted(...)."
        )
    return Items(items, chunk_size)


def _label(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A step's, loop's or sleep's name must be a string, not empty: {name!r}.")
    return name


def _seconds_of(duration: object, what: str) -> float:
    """Return the seconds of a duration, or from now until a time."""
    if isinstance(duration, datetime):
        duration = max(clock.aware(duration) - clock.aware(timezone.now()), timedelta())
    return to_seconds(duration, what)


async def _call(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> object:
    if iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await sync_to_async(lambda: function(*args, **kwargs))()
    return await result if inspect.isawaitable(result) else result
