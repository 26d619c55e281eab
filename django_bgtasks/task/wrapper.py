"""Defines `BackgroundTask`, which wraps a decorated function and enqueues its calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from asgiref.sync import markcoroutinefunction, sync_to_async
from django.db.models import Model

from django_bgtasks import codec, middleware, options, tracing
from django_bgtasks.conf import settings
from django_bgtasks.exceptions import InvalidOption, Unstorable
from django_bgtasks.store.attempt import current_attempt
from django_bgtasks.store.calls import Call, EnqueueOptions
from django_bgtasks.task import callables, enqueuing, keys
from django_bgtasks.task.definition import Definition, ResolvedOptions

if TYPE_CHECKING:
    from django_bgtasks.models import Task

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")
M = TypeVar("M", bound=Model)

_NO_DEFAULT = object()


class _CeleryMethod:
    """Stands for a method that a task lacks, to say what to call instead.

    A `__getattr__` would do the same, but would slow down every attribute of the task.
    """

    def __init__(self, name: str, instead: str) -> None:
        self._advice = f"A background task has no .{name}(). Call {instead} instead."

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(self._advice)


class BackgroundTask(Generic[P, R]):
    """A function that can be called as usual, or enqueued for a worker."""

    # A template would otherwise call it, or enqueue it.
    alters_data = True
    # Whether it is bound to an instance or a subclass, which its name alone does not identify.
    is_bound = False

    if not TYPE_CHECKING:
        delay = _CeleryMethod("delay", ".enqueue(*args, **kwargs)")
        apply_async = _CeleryMethod("apply_async", ".using(**options).enqueue(*args, **kwargs)")

    def __dir__(self) -> list[str]:
        # A mock that has this task as its spec accepts every name that is listed here.
        return [name for name in super().__dir__() if name not in ("delay", "apply_async")]

    def __init__(self, definition: Definition, using: Mapping[str, Any]) -> None:
        self.definition = definition
        self.name = definition.name
        update_wrapper(self, callables.namesake(definition.original), updated=())
        self.__wrapped__ = definition.original
        self._is_async = callables.is_async(definition.original)
        if self._is_async:
            markcoroutinefunction(self)
        self._configure(using)

    def _configure(self, using: Mapping[str, Any]) -> None:
        definition = self.definition
        self._using = using
        self._unique = using.get("unique", definition.declared.get("unique", False))
        self._unique = self._unique or definition.debounce_for(using) is not None
        self._limit_key = using.get("limit_key", definition.declared.get("limit_key"))
        self._fair_key = using.get("fair_key", definition.declared.get("fair_key"))
        self._has_keys = bool(self._unique or self._limit_key or self._fair_key)
        # Each caches an `EnqueueOptions`, paired with what that was made from.
        self._cached: tuple[ResolvedOptions, EnqueueOptions] | None = None
        self._captured: tuple[object, EnqueueOptions] | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        function: Any = self.__wrapped__
        if self._is_async:
            return _await_outside_task(function, *args, **kwargs)  # type: ignore[return-value]
        with _outside_task():
            return function(*args, **kwargs)  # type: ignore[no-any-return]

    if TYPE_CHECKING:
        # At run time only a task that is declared in a class binds: see `methods`.
        @overload
        def __get__(  # type: ignore[misc]
            self: Callable[Concatenate[type[T], Q], S], instance: object, owner: type[T]
        ) -> "BackgroundTask[Q, S]": ...
        @overload
        def __get__(self, instance: None, owner: type) -> Self: ...
        @overload
        def __get__(
            self: Callable[Concatenate[M, Q], S], instance: M, owner: type
        ) -> "BackgroundTask[Q, S]": ...
        @overload
        def __get__(self, instance: object, owner: type) -> Self: ...
        def __get__(self, instance: object, owner: type) -> object: ...

    def __repr__(self) -> str:
        return f"<background task {self.name}>"

    def using(self, **changes: Unpack[options.UsingOptions]) -> Self:
        """Return this task with other options, for the calls made through what is returned."""
        using = self.definition.merge_using(self._using, changes)
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__.copy()
        changed._configure(using)
        return changed

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> "Task":
        """Store a call, as part of the transaction that is open on the queue's database."""
        call = self.prepare(*args, **kwargs)
        if not tracing.may_be_on():
            return enqueuing.enqueue_one(call)
        sending = tracing.Sending(False, {self.name}, {call.options.queue_name})
        with tracing.send([call], sending) as [call]:
            task = enqueuing.enqueue_one(call)
            sending.ids = [task.pk]
        return task

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> "Task":
        return await sync_to_async(self.enqueue)(*args, **kwargs)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call:
        """Check and encode a call for `enqueue_many()`. This stores nothing."""
        definition = self.definition
        cached = self._cached
        if cached is None or cached[0] is not definition.resolved:
            cached = self._cached = self._resolve()
        if kwargs or len(args) not in definition.checked_call_shapes:
            definition.check_call(args, kwargs)
        enqueue_options = cached[1]
        if settings.MIDDLEWARE:
            enqueue_options = self._with_captured(enqueue_options)
        try:
            call = Call(enqueue_options, codec.encode_call(args, kwargs))
        except Unstorable as error:
            raise self._naming_the_argument(error) from error.__cause__
        if self._has_keys:
            self._add_keys(call, definition.checked_arguments(args, kwargs))
        return call

    def _resolve(self) -> tuple[ResolvedOptions, EnqueueOptions]:
        """Work out the options of this task's calls: on first use, and when settings change."""
        definition = self.definition
        if definition.retired:
            raise InvalidOption(definition.retired, "name")
        definition.finish_declaring()
        return definition.resolved, definition.enqueue_options(self._using)

    def _add_keys(self, call: Call, arguments: dict[str, object]) -> None:
        if self._limit_key:
            call.limit_key = keys.fill(self._limit_key, arguments, "limit_key", self.name)
        if self._fair_key:
            call.fair_key = keys.fill(self._fair_key, arguments, "fair_key", self.name)
        if not self._unique:
            return
        key: object
        if isinstance(self._unique, str):
            key = keys.fill(self._unique, arguments, "unique", self.name)
        else:
            # An argument left at its default is equal in every call, and need not be storable.
            defaults = self.definition.defaults
            key = {k: v for k, v in arguments.items() if not _same(v, defaults.get(k, _NO_DEFAULT))}
        stored = call.options.stored
        scope = middleware.separating(stored.captured)
        # A debounced call must not put off, or change the arguments of, a task that is only unique.
        variant = filter(None, [stored.subclass, stored.backend, stored.debounce is not None])
        call.unique_key = codec.fingerprint([self.name, key, scope, *variant])

    def _with_captured(self, enqueue_options: EnqueueOptions) -> EnqueueOptions:
        if (captured := middleware.capture()) is None:
            return enqueue_options
        # Calls that share one `EnqueueOptions` are stored much faster.
        key, cached = (enqueue_options, captured), self._captured
        if cached is None or cached[0] != key:
            cached = self._captured = key, enqueue_options.with_captured(captured)
        return cached[1]

    def _naming_the_argument(self, error: Unstorable) -> Unstorable:
        if error.argument is None:
            return error
        parameter = self.definition.parameter_name(error.argument)
        named = Unstorable(f"{self.name} cannot take its argument {parameter!r}. {error}")
        named.argument = parameter
        return named


@contextmanager
def _outside_task() -> Iterator[None]:
    """Hide the running task, so that a plain call does not share its steps and progress."""
    token = current_attempt.set(None)
    try:
        yield
    finally:
        current_attempt.reset(token)


async def _await_outside_task(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _outside_task():
        return await function(*args, **kwargs)


def _same(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and value == default)
