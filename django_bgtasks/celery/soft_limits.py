"""Raises `SoftTimeLimitExceeded` in a task that outlasts its `soft_time_limit`."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from django_bgtasks.db import dialect_of
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.worker.loop import Loop

_TICK = 0.05


class SoftLimits(Loop):
    """Watches the deadline of each thread that is running a task with a soft limit."""

    def __init__(self) -> None:
        super().__init__()
        self.deadlines: dict[int, float] = {}
        self.raising = threading.RLock()
        self._signalled: set[int] = set()
        self._signalled_thread: int | None = None

    def use_signal(self) -> None:
        """From now on, end a sleep or a read too, as Celery's pool does with the same signal."""
        if sys.platform != "win32":
            signal.signal(signal.SIGUSR1, self._on_signal)
            self._signalled_thread = threading.get_ident()

    def forget(self, thread: int) -> None:
        with self.raising:
            self.deadlines.pop(thread, None)
            self._signalled.discard(thread)

    def step(self) -> float:
        with self.raising:
            now = real_monotonic()
            for thread in [each for each, at in self.deadlines.copy().items() if at <= now]:
                del self.deadlines[thread]
                if sys.platform != "win32" and thread == self._signalled_thread:
                    self._signalled.add(thread)
                    signal.pthread_kill(thread, signal.SIGUSR1)
                else:
                    error = ctypes.py_object(SoftTimeLimitExceeded)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)
        return _TICK

    def _on_signal(self, *args: object) -> None:
        if self._signalled:
            self._signalled.clear()
            raise SoftTimeLimitExceeded


@cache
def watcher(pid: int) -> SoftLimits:
    """Return the watcher of this process. A forked one would inherit it without its thread."""
    limits = SoftLimits()
    limits.start()
    return limits


@contextmanager
def limit(seconds: float) -> Iterator[None]:
    limits, thread = watcher(os.getpid()), threading.get_ident()
    limits.deadlines[thread] = real_monotonic() + seconds
    try:
        with queue_connection().execute_wrapper(_close_if_interrupted):
            yield
    finally:
        limits.forget(thread)


def _close_if_interrupted(execute: Callable[..., object], *query: Any) -> object:
    """Replace a connection that is left in mid-query, as the task's callbacks will need one."""
    try:
        return execute(*query)
    except SoftTimeLimitExceeded:
        db = query[-1]["connection"]
        with suppress(Exception):  # Each driver has its own errors.
            dialect_of(db).cancel_query(db)
        db.close()
        raise
