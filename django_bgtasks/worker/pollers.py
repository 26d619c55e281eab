"""Defines `@poller`, for functions that poll an outside source for as long as a worker runs.

Users may import it before `django.setup()`, so it imports no model.
"""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import update_wrapper
from time import monotonic
from typing import Any, TypedDict, Unpack, overload

from asgiref.sync import ThreadSensitiveContext

from django_bgtasks import validators
from django_bgtasks.conf import settings
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.worker import logs
from django_bgtasks.worker.engine.sync_calls import SyncCaller, SyncThread
from django_bgtasks.worker.hosting import Hosted
from django_bgtasks.worker.loop import Loop
from django_bgtasks.worker.thread_connections import ThreadConnections, blank_context

logger = logging.getLogger(__name__)

# By dotted path, so that a module which is imported again replaces its pollers.
by_name: dict[str, "Poller"] = {}


class PollerOptions(TypedDict, total=False):
    threads: int
    idle_sleep: float | timedelta
    max_idle_sleep: float | timedelta
    immediate_resume: bool


_RULES = {
    "threads": validators.whole_number(1, 1000),
    "idle_sleep": validators.positive_seconds,
    "max_idle_sleep": validators.positive_seconds,
    "immediate_resume": validators.flag,
}


class Poller(Hosted):
    """Wraps a function or class decorated with `@poller`. Calling it calls the original."""

    alters_data = True

    def __init__(self, source: Callable[..., Any], given: Mapping[str, object]) -> None:
        super().__init__()
        if not callable(source) or not hasattr(source, "__qualname__"):
            raise TypeError(
                f"@poller decorates a function or a class, not {source!r}. "
                "Its options are keywords, as in @poller(threads=2)."
            )
        update_wrapper(self, source, updated=())
        self.source = source
        self.name = f"{source.__module__}.{source.__qualname__}"
        cleaned = validators.clean(given, _RULES, self.name)
        self.threads: int = cleaned.get("threads", 1)
        self.immediate_resume: bool = cleaned.get("immediate_resume", True)
        longest = cleaned.get("max_idle_sleep")
        self.idle_sleep: float = cleaned.get("idle_sleep", min(0.1, longest or 0.1))
        self.max_idle_sleep: float = longest or max(1.0, self.idle_sleep)
        self._check()
        self._loops: list[PollerThread] = []

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.source(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<poller {self.name}>"

    def stop(self, grace: float | timedelta | None = None) -> bool:
        """Poll no more, and wait up to `grace` for calls under way. Return whether they ended."""
        if not self.is_running:
            return True
        self.drain()
        if any(loop.thread_id == threading.get_ident() for loop in self._loops):
            # It would be waiting for itself.
            return False
        return self.wait(settings.GRACE if grace is None else to_seconds(grace, "grace"))

    def drain(self) -> None:
        for loop in self._loops:
            loop.stop()

    def _prepare(self) -> None:
        self._loops = [PollerThread(self) for _ in range(self.threads)]

    def _serve(self) -> None:
        for loop in self._loops:
            loop.start()
        for loop in self._loops:
            loop.join()

    def _check(self) -> None:
        if self.idle_sleep > self.max_idle_sleep:
            raise ValueError(f"{self.name}: idle_sleep is longer than max_idle_sleep.")
        polls = self.source
        if inspect.isclass(polls):
            if not any("__call__" in vars(base) for base in polls.__mro__):
                raise TypeError(f"{self.name} needs a __call__ method, which does one poll.")
            polls = polls.__call__
        if inspect.isgeneratorfunction(polls) or inspect.isasyncgenfunction(polls):
            raise TypeError(f"{self.name} is a generator, so calling it would poll nothing.")
        try:
            inspect.signature(self.source).bind()
        except TypeError as error:
            raise TypeError(f"{self.name} is called with no arguments, but is {error}.") from None


class PollerThread(Loop):
    """Polls on one thread, with an instance, connections and an event loop of its own."""

    def __init__(self, poller: Poller) -> None:
        super().__init__()
        self.poller = poller
        self.thread_id: int | None = None
        self._idle = IdleSleep(poller.idle_sleep, poller.max_idle_sleep)
        self._poll = None if inspect.isclass(poller.source) else poller.source
        self._cleanup = ExitStack()
        self._connections: ThreadConnections | None = None
        self._runner: asyncio.Runner | None = None

    def run(self) -> None:
        self.thread_id = threading.get_ident()
        with self._cleanup:
            blank_context().run(super().run)

    def step(self) -> float:
        try:
            found = self._call()
        except BaseException:  # Not even sys.exit() may end the polling unnoticed.
            logs.enable()
            logger.exception("The poller %s failed, and goes on.", self.poller.name)
            found = False
        if found:
            self._idle.reset()
        return 0 if found and self.poller.immediate_resume else self._idle.next()

    def _call(self) -> bool:
        if self._connections is None:
            self._connections = ThreadConnections()
            self._cleanup.callback(self._connections.leave)
        self._connections.prepare()
        try:
            if self._poll is None:
                self._poll = self.poller.source()
            found = self._poll()
            return bool(self._wait_for(found) if inspect.isawaitable(found) else found)
        finally:
            self._connections.tidy()

    def _wait_for(self, poll: Awaitable[object]) -> object:
        # One loop for all calls, as a client that the poller keeps is bound to it.
        if self._runner is None:
            thread = SyncThread(set())
            self._cleanup.callback(thread.close)
            self._runner = runner = self._cleanup.enter_context(asyncio.Runner())
            self._caller = SyncCaller([thread])
            self._cleanup.callback(lambda: runner.run(self._caller.release()))

        async def with_own_connections() -> object:
            async with ThreadSensitiveContext(executor=self._caller):
                return await poll

        return self._runner.run(with_own_connections())


@overload
def poller(source: Callable[..., object], /) -> Poller: ...


@overload
def poller(**given: Unpack[PollerOptions]) -> Callable[[Callable[..., object]], Poller]: ...


def poller(
    source: Callable[..., object] | None = None, /, **given: Unpack[PollerOptions]
) -> Poller | Callable[[Callable[..., object]], Poller]:
    """Register a function or callable class, sync or async, that returns whether it found work."""
    if source is None:
        return lambda source: _register(Poller(source, given))
    return _register(Poller(source, given))


def _register(made: Poller) -> Poller:
    by_name[made.name] = made
    return made


def start_all() -> list[Poller]:
    """Start the pollers imported so far, other than those that the project has started itself."""
    started = [each.start() for each in by_name.values() if not each.is_running]
    if started:
        logger.info("Pollers started: %s.", ", ".join(each.name for each in started))
    return started


def stop_all(pollers: Iterable[Poller], grace: float) -> None:
    deadline = monotonic() + grace
    for each in pollers:
        if not each.stop(max(0.0, deadline - monotonic())):
            logger.warning("The poller %s is still busy, and is cut short.", each.name)
