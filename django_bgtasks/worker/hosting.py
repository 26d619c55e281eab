"""Starts and stops a worker or a poller inside a program other than `run_bgtasks`."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured

from django_bgtasks.worker import logs


class Hosted:
    """Runs a `Worker` or a `Poller`, on a thread of its own or on the caller's."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._ended = threading.Event()
        self._pid: int | None = None

    @property
    def is_running(self) -> bool:
        # A forked process inherits this object, but none of its threads.
        return self._pid == os.getpid() and not self._ended.is_set()

    def start(self) -> Self:
        """Run in the background until `stop()` or the program's exit, and return at once."""
        self._begin()
        atexit.register(self.stop)
        threading.Thread(target=self._run, name="bgtasks", daemon=True).start()
        return self

    def run(self) -> None:
        """Run until `stop()` or, on the main thread, SIGTERM or SIGINT."""
        self._begin()
        with _on_first_signal(self.drain):
            self._run()

    def drain(self) -> None:
        """Take on no more work, and return at once. Safe in a signal handler."""
        raise NotImplementedError

    def stop(self) -> bool:
        """Drain, wait for the work in hand, and return whether it has ended."""
        raise NotImplementedError

    def wait(self, seconds: float) -> bool:
        """Return whether it has ended within `seconds`."""
        return not self.is_running or self._ended.wait(seconds)

    async def astart(self) -> Self:
        return await sync_to_async(self.start, thread_sensitive=False)()

    async def astop(self) -> bool:
        return await sync_to_async(self.stop, thread_sensitive=False)()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return await self.astart()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.astop()

    def _prepare(self) -> None:
        """Set up on the caller's thread, so that the caller sees any error."""
        raise NotImplementedError

    def _serve(self) -> None:
        """Work until drained."""
        raise NotImplementedError

    def _begin(self) -> None:
        with self._starting:
            if self.is_running:
                raise RuntimeError(f"{self!r} is already running.")
            refuse_gevent()
            self._prepare()
            logs.enable()
            self._ended, self._pid = threading.Event(), os.getpid()

    def _run(self) -> None:
        try:
            self._serve()
        finally:
            atexit.unregister(self.stop)
            self._ended.set()


def refuse_gevent(*also: str) -> None:
    """Raise if gevent has patched threads, or one of the modules `also`."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ["threading", *also])):
        raise ImproperlyConfigured(
            "A worker needs real threads and sockets, but gevent has patched this process. Run "
            "`manage.py run_bgtasks` as a process of its own, and skip the patch there: "
            '`if "run_bgtasks" not in sys.argv: monkey.patch_all()`.'
        )


@contextmanager
def _on_first_signal(drain: Callable[[], None]) -> Iterator[None]:
    """Call `drain` on the first SIGTERM or SIGINT. A second goes to the program's own handler."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def on_signal(*args: object) -> None:
        restore()
        drain()

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()
