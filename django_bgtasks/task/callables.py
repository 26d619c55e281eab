"""Tells what any callable is called, which calls it takes and whether it is async."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, partial, update_wrapper
from inspect import Parameter, Signature
from types import MethodType
from typing import Any

from asgiref.sync import SyncToAsync, iscoroutinefunction, sync_to_async

from django_bgtasks.exceptions import InvalidOption

Function = Callable[..., Any]

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY_CALL = inspect.signature(lambda *args, **kwargs: None)

_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Or an annotation imported under TYPE_CHECKING would raise NameError at the decorator.
    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


def _sample() -> Any: ...


# Wrappers that are known to pass a call on unchanged. `transaction.atomic` is a ContextDecorator.
_TRANSPARENT_TYPES = (type(cache(_sample)), SyncToAsync)
_TRANSPARENT_CODE = [
    manager(_sample)()(_sample).__code__ for manager in (contextmanager, asynccontextmanager)
]


def namesake(function: Function) -> Any:
    """Return the function or class that gives a callable its name and its docstring."""
    while isinstance(function, partial) and not hasattr(function, "__qualname__"):
        function = function.func
    return function if hasattr(function, "__qualname__") else type(function)


def is_async(function: Function) -> bool:
    return any(
        map(iscoroutinefunction, [function, _skip_partials(function), _code_holder(function)])
    )


def is_generator(function: Function) -> bool:
    holder = _code_holder(function)
    return inspect.isgeneratorfunction(holder) or inspect.isasyncgenfunction(holder)


def for_worker(function: Function, *, may_await: bool) -> Function:
    """Return what a worker calls: it has a `__name__`, and is async if the call needs awaiting."""
    if may_await and _wraps_async(function):
        # The wrapper may return the coroutine, or may block until it has run it.
        async def finish(*args: Any, **kwargs: Any) -> Any:
            result = await sync_to_async(function)(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return update_wrapper(finish, _code_holder(function))
    if hasattr(function, "__name__"):
        return function
    return update_wrapper(partial(function), _code_holder(function), updated=())


def signatures(function: Function) -> tuple[Signature, Signature]:
    """Return the signature that a call must fit, and the likeliest one, which names its arguments.

    They are one object, except under a wrapper that takes `*args` or `**kwargs`: it may add or
    consume arguments, so the function below it only suggests what they are.
    """
    function = _skip_transparent(function)
    if type(function) is MethodType:
        own, likeliest = signatures(function.__func__)
        bound = _without_first(own)
        return bound, bound if likeliest is own else _without_first(likeliest)
    own = _ANY_CALL if _mimics(function) else _signature(function, follow_wrapped=False)
    if not any(each.kind in _VARIADIC for each in own.parameters.values()):
        return own, own
    if hasattr(function, "__wrapped__"):
        inner = signatures(function.__wrapped__)[1]
    else:
        inner = _signature(function, follow_wrapped=True)
    if list(inner.parameters) == list(own.parameters):
        return own, own
    return own, _merged(own, inner)


def globals_of(module: str) -> Mapping[str, object]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def refuse_if_wrapped(task: object, value: Any, path: str) -> None:
    """Raise if `value` is what a decorator above `@background_task` made of `task`."""
    # Asking a lazy object or a mock for the attribute would run its code.
    while value is not task and inspect.getattr_static(value, "__wrapped__", None) is not None:
        if (value := value.__wrapped__) is task:
            raise InvalidOption(
                f"{path} has a decorator above @background_task, which a worker would skip. "
                "Put @background_task on top."
            )


def _wraps_async(function: Function) -> bool:
    """Whether a sync wrapper stands above an async function."""
    outer = _skip_transparent(function)
    if is_async(function) or is_async(outer):
        return False
    return is_async(inspect.unwrap(_code_holder(inspect.unwrap(outer))))


def _mimics(function: Any) -> bool:
    """Whether a wrapper shows the signature of what it wraps: a proxy, or by `wraps` copying it."""
    if function.__class__ is not type(function):
        return True
    inner = getattr(getattr(function, "__wrapped__", None), "__signature__", None)
    return inner is not None and inner is getattr(function, "__signature__", None)


def _signature(function: Function, *, follow_wrapped: bool) -> Signature:
    with suppress(ValueError):  # Many builtins have none.
        return inspect.signature(function, follow_wrapped=follow_wrapped, **_SIGNATURE_OPTIONS)
    return _ANY_CALL


def _without_first(signature: Signature) -> Signature:
    parameters = list(signature.parameters.values())
    is_named = bool(parameters) and parameters[0].kind in POSITIONAL
    return signature.replace(parameters=parameters[1:]) if is_named else signature


def _merged(outer: Signature, inner: Signature) -> Signature:
    """Put the inner function's parameters in place of a wrapper's `*args` and `**kwargs`."""
    named = {name: each for name, each in outer.parameters.items() if each.kind not in _VARIADIC}
    rest = [each for name, each in inner.parameters.items() if name not in named]
    with suppress(ValueError):  # Such as a required parameter after one with a default.
        return inner.replace(parameters=sorted([*named.values(), *rest], key=lambda p: p.kind))
    return outer


def _skip_transparent(function: Any) -> Any:
    while not inspect.ismethod(function) and (
        isinstance(function, _TRANSPARENT_TYPES)
        or getattr(function, "__code__", None) in _TRANSPARENT_CODE
    ):
        function = function.__wrapped__
    return function


def _skip_partials(function: Function) -> Function:
    while isinstance(function, partial):
        function = function.func
    return function


def _code_holder(function: Function) -> Function:
    """Return the function that a `partial` or a callable object calls."""
    function = _skip_partials(function)
    is_plain = inspect.isfunction(function) or inspect.ismethod(function)
    return function if is_plain or inspect.isbuiltin(function) else type(function).__call__
