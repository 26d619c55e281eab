"""Runs middleware: classes that capture a value when a task is enqueued, and wrap each attempt."""

from collections.abc import Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
    nullcontext,
)
from datetime import UTC, datetime, timedelta
from datetime import timezone as FixedZone
from functools import cache, partial
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings as django_settings
from django.utils import timezone, translation
from django.utils.module_loading import import_string

from django_bgtasks import codec, conf


class Middleware:
    """Middleware may subclass this. Override either method.

    One instance serves every thread of a process.
    Add `awrap`, which returns an async context manager, to use instead of `wrap` on async tasks.
    """

    # Whether `unique` tasks differ when this captured different things, as two tenants' must.
    separates_unique = True

    def capture(self) -> object:
        """Return a storable value to hand to `wrap`, or None. Runs where the task is enqueued."""
        return None

    def wrap(self, task: Any, captured: Any) -> AbstractContextManager[object]:
        """Return a context manager to run the attempt in. `task` is `current_task()`."""
        return nullcontext()


class LocaleMiddleware(Middleware):
    """Runs a task in the language and time zone that were active when it was enqueued."""

    separates_unique = False

    def capture(self) -> object:
        language, zone = translation.get_language(), timezone.get_current_timezone()
        if language == django_settings.LANGUAGE_CODE and zone is timezone.get_default_timezone():
            return None
        # A zone that has no name is kept as its present offset.
        offset = datetime.now(UTC).astimezone(zone).utcoffset() or timedelta()
        return [language, getattr(zone, "key", None) or offset.total_seconds()]

    @contextmanager
    def wrap(self, task: object, captured: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if captured is not None:
                language, zone = captured
                zone = zone if isinstance(zone, str) else FixedZone(timedelta(seconds=zone))
                stack.enter_context(translation.override(language))
                stack.enter_context(timezone.override(zone))
            yield


@cache
def installed() -> dict[str, Middleware]:
    """Return an instance of each class in `BGTASKS["MIDDLEWARE"]`, by its path."""
    return {path: import_string(path)() for path in conf.settings.MIDDLEWARE}


conf.on_change(installed.cache_clear)


def tracers() -> dict[str, Any]:
    return {path: each for path, each in installed().items() if _is_tracer(each)}


def _is_tracer(each: object) -> bool:
    """A tracer captures as a call is stored, inside its `wrap_send`: see `tracing`."""
    return getattr(each, "is_tracer", False)


def capture() -> str | None:
    """Return the text to store of what the middleware captures, or None if there is nothing."""
    captured = {
        path: value
        for path, each in installed().items()
        if hasattr(each, "capture")
        and not _is_tracer(each)
        and (value := each.capture()) is not None
    }
    return codec.encode(captured) if captured else None


def decode_captured(captured: str | None, *, fetch: bool = True) -> dict[str, Any]:
    """Return the values in a task's stored text, by the path of the class that captured each."""
    values: dict[str, Any] = codec.decode(captured, fetch=fetch) if captured else {}
    return values


def separating(captured: str | None) -> dict[str, object]:
    """Return the captured values that keep equal `unique` calls apart."""
    return {
        path: value
        for path, value in decode_captured(captured, fetch=False).items()
        if getattr(installed()[path], "separates_unique", True)
    }


def enter_all(stack: ExitStack, task: object, captured: str | None) -> None:
    """Enter each class's wrapper, the first outermost."""
    values = decode_captured(captured)
    for path, each in installed().items():
        if hasattr(each, "wrap"):
            _enter(stack, each.wrap(task, values.get(path)))


async def aenter_all(stack: AsyncExitStack, task: object, captured: str | None) -> None:
    """Do what `enter_all` does, for an async task."""
    if captured and codec.needs_database(captured):
        values = await sync_to_async(decode_captured)(captured)
    else:
        values = decode_captured(captured)
    for path, each in installed().items():
        if hasattr(each, "awrap"):
            wrapper = each.awrap(task, values.get(path))
            await wrapper.__aenter__()
            stack.push_async_exit(partial(_aleave, wrapper))
        elif hasattr(each, "wrap"):
            _enter(stack, each.wrap(task, values.get(path)))


def _enter(stack: ExitStack | AsyncExitStack, wrapper: AbstractContextManager[object]) -> None:
    wrapper.__enter__()
    stack.push(partial(_leave, wrapper))


# These ignore what `__exit__` returns, so that middleware cannot swallow a task's exception.
def _leave(wrapper: AbstractContextManager[object], *exc_info: Any) -> None:
    wrapper.__exit__(*exc_info)


async def _aleave(wrapper: AbstractAsyncContextManager[object], *exc_info: Any) -> None:
    await wrapper.__aexit__(*exc_info)
