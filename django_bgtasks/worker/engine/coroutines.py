"""Runs async tasks on one event loop."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial

from asgiref.sync import ThreadSensitiveContext

from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine.lifecycle import Lifecycle
from django_bgtasks.worker.engine.runner import Runner
from django_bgtasks.worker.engine.running import RunningTasks, Slot
from django_bgtasks.worker.engine.sync_calls import SpareThreads, SyncCaller, SyncThread
from django_bgtasks.worker.thread_connections import REST_EVERY, blank_context

if sys.version_info >= (3, 12):
    _new_task = partial(asyncio.Task, eager_start=True)
else:
    _new_task = asyncio.Task

# A slot, the executor for its sync calls, and the context that its tasks start from.
_PreparedSlot = tuple[Slot, SyncCaller, Context]


class Coroutines:
    """The event loop that runs a process's async tasks, each in a free slot."""

    def __init__(self, running: RunningTasks, runner: Runner, lifecycle: Lifecycle) -> None:
        self._running, self._runner, self._lifecycle = running, runner, lifecycle
        self._unfinished: set[Attempt] = set()
        self._waiting: deque[Attempt] = deque()
        self._free: list[_PreparedSlot] = []
        self._is_filling = False
        self._disconnected: set[SyncThread] = set()
        self._reconnecting = asyncio.Lock()
        self._sync_threads = [SyncThread(self._disconnected) for _ in running.thread_slots]
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(SpareThreads())
        self._closed = asyncio.Event()
        threading.Thread(target=self._run_loop, name="bgtasks-loop", daemon=True).start()

    @property
    def count(self) -> int:
        return len(self._unfinished)

    def submit(self, attempts: list[Attempt]) -> None:
        self._unfinished.update(attempts)
        self._waiting.extend(attempts)
        self._loop.call_soon_threadsafe(self._fill)

    def withdraw(self, is_unwanted: Callable[[Attempt], bool]) -> list[Attempt]:
        """Remove the unwanted attempts that are still waiting, and return them."""
        wanted: list[Attempt] = []
        unwanted: list[Attempt] = []
        with suppress(IndexError):
            while True:
                attempt = self._waiting.popleft()
                (unwanted if is_unwanted(attempt) else wanted).append(attempt)
        self._unfinished.difference_update(unwanted)
        self.submit(wanted)
        return unwanted

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        for thread in self._sync_threads:
            thread.close()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            # Each slot has its own context, as a cache client must not serve two threads at once.
            # The loop keeps only weak references to tasks.
            self._slot_tasks = [
                self._loop.create_task(self._prepare(slot), context=blank_context())
                for slot in self._running.async_slots
            ]
            self._close_idle_connections()
            while not self._closed.is_set():
                # asyncio lets these out of any stray task, which must not stop all the others.
                with suppress(SystemExit, KeyboardInterrupt, asyncio.CancelledError):
                    runner.run(self._closed.wait())

    def _close_idle_connections(self) -> None:
        for thread in self._sync_threads:
            thread.close_idle_connections()
        self._loop.call_later(REST_EVERY, self._close_idle_connections)

    async def _prepare(self, slot: Slot) -> None:
        """Hold a thread-sensitive context open for a slot. One for each task would be slow."""
        caller = SyncCaller(self._sync_threads)
        slot.loop, slot.connections = self._loop, caller.connections
        async with ThreadSensitiveContext(executor=caller):
            self._free.append((slot, caller, copy_context()))
            self._fill()
            while not self._closed.is_set():
                # A task that cancels all others must not cost the worker its slots.
                with suppress(asyncio.CancelledError):
                    await self._closed.wait()

    def _fill(self) -> None:
        """Start waiting attempts in the free slots."""
        self._is_filling = True
        # After this many, the tasks that are already running get the loop.
        most = len(self._slot_tasks)
        try:
            while self._free and self._waiting:
                if not most:
                    self._loop.call_soon(self._fill)
                    return
                most -= 1
                attempt = self._waiting.popleft()
                slot, _, context = prepared = self._free.pop()
                body = self._run(attempt, prepared)
                slot.coroutine = _new_task(body, loop=self._loop, context=context.copy())
        except IndexError:  # Another thread has just withdrawn the last one.
            pass
        finally:
            self._is_filling = False

    async def _run(self, attempt: Attempt, prepared: _PreparedSlot) -> None:
        slot, caller, _ = prepared
        running = self._running
        try:
            if self._disconnected:
                await self._await_database()
            if running.begin(attempt, slot):
                await self._runner.arun(attempt)
            if caller.thread is not None:
                await caller.release()
        except BaseException as error:
            running.on_worker_error(attempt, error)
        self._unfinished.discard(attempt)
        running.finish(attempt, slot)
        self._free.append(prepared)
        # A task that starts eagerly may end while `_fill` is still starting it.
        if not self._is_filling:
            self._fill()

    async def _await_database(self) -> None:
        """Wait out an outage, which would otherwise cost every waiting task a retry."""
        async with self._reconnecting:
            while (threads := self._disconnected.copy()) and not self._lifecycle.is_draining:
                for thread in threads:
                    await self._loop.run_in_executor(thread.pool, thread.reconnect)
                await asyncio.sleep(0.1 if self._disconnected else 0)
