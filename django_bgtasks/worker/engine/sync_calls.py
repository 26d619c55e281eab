"""Runs the sync calls of async code on a few threads, and so on a few connections."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import ParamSpec, TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.worker.leftovers import Attributes
from django_bgtasks.worker.thread_connections import ThreadConnections

P = ParamSpec("P")
T = TypeVar("T")


class SyncThread:
    """A thread, with its connections, that several async tasks share for their sync calls.

    It is in the set `disconnected` while it has lost the queue's database.
    """

    def __init__(self, disconnected: set["SyncThread"]) -> None:
        self.pool = ThreadPoolExecutor(1, "bgtasks-sync")
        self.connections: ThreadConnections | None = None
        # The tasks that use this thread, and the one whose call it is making.
        self.callers: set[SyncCaller] = set()
        self.serving: SyncCaller | None = None
        self._disconnected = disconnected

    def call(self, caller: "SyncCaller", function: Callable[[], T]) -> T:
        """Make one call. Only its own task sees what it leaves on the connections."""
        if (connections := caller.own_connections) is not None:
            connections.install()
        else:
            connections = self.connections = self.connections or ThreadConnections()
        connections.prepare()
        connections.put_attributes(caller.attributes)
        self.serving = caller
        try:
            return function()
        finally:
            try:
                connections.tidy()
            finally:
                self._save_state(caller, connections)
                self.serving = None

    def close_idle_connections(self) -> None:
        if self.connections is not None and self.connections.is_connected and self.serving is None:
            with suppress(RuntimeError):  # The thread is closed.
                self.pool.submit(self._close_idle_connections)

    def reconnect(self) -> None:
        if self.connections is None or self.connections.reconnect():
            self._disconnected.discard(self)

    def close(self) -> None:
        if self.connections is not None:
            with suppress(RuntimeError):  # The interpreter is exiting.
                self.pool.submit(self.connections.close)
        self.pool.shutdown(wait=False)

    def _save_state(self, caller: "SyncCaller", connections: ThreadConnections) -> None:
        caller.attributes = connections.take_attributes()
        if connections is not self.connections:
            if self.connections is not None:
                self.connections.install()
        elif connections.has_session_state:
            caller.own_connections, self.connections = connections, None
        elif connections.lost_database:
            self._disconnected.add(self)

    def _close_idle_connections(self) -> None:
        # Looked up on this thread, as a task may have taken the connections in the meantime.
        if self.connections is not None:
            self.connections.rest()


class SyncCaller(Executor):
    """The executor for one async task's `sync_to_async` calls.

    asgiref would give each task a thread, and so a connection. This takes the least used
    `SyncThread` at the first call and keeps to it, as thread-sensitive code expects.
    """

    def __init__(self, threads: list[SyncThread]) -> None:
        self._threads = threads
        self.thread: SyncThread | None = None
        # What the task has set on its connections, between its calls.
        self.attributes: list[Attributes] = []
        # Connections whose session the task has changed, and which it therefore has to itself.
        self.own_connections: ThreadConnections | None = None

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self.thread is None:
            self.thread = min(self._threads, key=lambda t: (bool(t.serving), len(t.callers)))
            self.thread.callers.add(self)
        return self.thread.pool.submit(self.thread.call, self, partial(function, *args, **kwargs))

    def connections(self) -> list[BaseDatabaseWrapper]:
        """Return the connections on which a query of this task's may be running."""
        if (thread := self.thread) is None or thread.serving is not self:
            return []
        in_use = self.own_connections or thread.connections
        return in_use.connections if in_use else []

    async def release(self) -> None:
        """Give up the thread, once the task has ended."""
        if (thread := self.thread) is None:
            return
        # Cancelling a coroutine does not end its sync call, and no retry may overlap that.
        while thread.serving is self:
            await asyncio.sleep(0.01)
        if self.own_connections is not None:
            await asyncio.wrap_future(thread.pool.submit(self.own_connections.close))
        thread.callers.discard(self)
        self.thread, self.own_connections, self.attributes = None, None, []


class SpareThreads(ThreadPoolExecutor):
    """Runs the calls that may go to any thread, such as those of `asyncio.to_thread()`."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="bgtasks-spare")
        self._local = threading.local()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(self._call, partial(function, *args, **kwargs))

    def _call(self, function: Callable[[], T]) -> T:
        if not hasattr(self._local, "connections"):
            self._local.connections = ThreadConnections()
        try:
            return function()
        finally:
            try:
                self._local.connections.tidy()
            finally:
                self._local.connections.reset()
