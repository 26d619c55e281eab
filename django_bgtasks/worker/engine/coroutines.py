"""Runs async tasks on one event loop, and their sync calls on a few threads."""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor as CallExecutor
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from asgiref.sync import ThreadSensitiveContext

from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine.slots import Slot
from django_bgtasks.worker.reuse import Attributes
from django_bgtasks.worker.thread_connections import REST_EVERY, ThreadConnections, blank_context

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.executor import Executor

if sys.version_info >= (3, 12):
    _new_task = partial(asyncio.Task, eager_start=True)
else:
    _new_task = asyncio.Task


class Lane:
    """A thread, with its connections, on which async tasks make their sync calls."""

    def __init__(self, cut_off: set["Lane"]) -> None:
        self.cut_off = cut_off
        self.seats = 0
        self.slate: ThreadConnections | None = None
        self.serving: Seat | None = None
        self.thread = ThreadPoolExecutor(1, "bgtasks-lane")

    def call(self, seat: "Seat", function: Callable[..., Any], *args: Any) -> Any:
        """Make one call. What it leaves on the connections is seen by its own task alone."""
        if seat.own_slate is not None:
            slate = seat.own_slate
            slate.install()
        else:
            slate = self.slate = self.slate or ThreadConnections()
        slate.prepare()
        slate.put_attributes(seat.attributes)
        self.serving = seat
        try:
            return function(*args)
        finally:
            try:
                slate.tidy()
            finally:
                self._set_aside(seat, slate)
                self.serving = None

    def _set_aside(self, seat: "Seat", slate: ThreadConnections) -> None:
        seat.attributes = slate.take_attributes()
        if slate is not self.slate:
            if self.slate is not None:
                self.slate.install()
        elif slate.has_session_state:
            seat.own_slate, self.slate = slate, None
        elif slate.lost_database:
            self.cut_off.add(self)

    def rest(self) -> None:
        if self.slate is not None and self.slate.is_connected and self.serving is None:
            with suppress(RuntimeError):  # The lane is closed.
                self.thread.submit(self._rest)

    def _rest(self) -> None:
        # Looked up on the lane's thread, as a task may have taken the slate in the meantime.
        if self.slate is not None:
            self.slate.rest()

    def reconnect(self) -> None:
        if self.slate is None or self.slate.reconnect():
            self.cut_off.discard(self)

    def close(self) -> None:
        if self.slate is not None:
            with suppress(RuntimeError):  # The interpreter is exiting.
                self.thread.submit(self.slate.close)
        self.thread.shutdown(wait=False)


class Seat(CallExecutor):
    """Where one task's `sync_to_async` calls run.

    asgiref would give each task a thread, and so a connection. This takes the
    emptiest lane when it is first needed, and stays there, as thread-sensitive code expects.
    """

    lane: Lane | None = None
    # Connections whose session the task has changed, and which it therefore has to itself.
    own_slate: ThreadConnections | None = None

    def __init__(self, lanes: list[Lane]) -> None:
        self.lanes = lanes
        self.attributes: list[Attributes] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        if self.lane is None:
            self.lane = min(self.lanes, key=lambda lane: (lane.serving is not None, lane.seats))
            self.lane.seats += 1
        return self.lane.thread.submit(self.lane.call, self, function, *args)

    @property
    def connections(self) -> list[Any]:
        """The connections on which a query of this task's may be running."""
        lane = self.lane
        slate = self.own_slate or (lane and lane.slate)
        return slate.connections if slate and lane and lane.serving is self else []

    async def leave(self) -> None:
        # Cancelling a coroutine does not end its sync call, and no retry may overlap that.
        while self.lane is not None and self.lane.serving is self:
            await asyncio.sleep(0.01)
        if self.lane is not None:
            if self.own_slate is not None:
                await asyncio.wrap_future(self.lane.thread.submit(self.own_slate.close))
            self.lane.seats -= 1
            self.lane, self.own_slate, self.attributes = None, None, []


class SpareThreads(ThreadPoolExecutor):
    """Runs the calls that may go to any thread, such as those of `asyncio.to_thread()`."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="bgtasks-spare")
        self._local = threading.local()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        return super().submit(self._call, partial(function, *args, **kwargs))

    def _call(self, function: Callable[[], Any]) -> Any:
        if not hasattr(self._local, "slate"):
            self._local.slate = ThreadConnections()
        try:
            return function()
        finally:
            try:
                self._local.slate.tidy()
            finally:
                self._local.slate.reset()


class Coroutines:
    """The event loop that runs a process's async tasks, each in a free slot."""

    def __init__(self, executor: "Executor", slots: list[Slot]) -> None:
        self.executor = executor
        self.unfinished: set[Attempt] = set()
        self.waiting: SimpleQueue[Attempt] = SimpleQueue()
        self._slots = slots
        # Each with the context that its tasks start from.
        self._free: list[tuple[Slot, Context]] = []
        # Lanes that have lost the queue's database.
        self._cut_off: set[Lane] = set()
        self._reconnecting = asyncio.Lock()
        self._lanes = [Lane(self._cut_off) for _ in range(executor.config.threads)]
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(SpareThreads())
        self._closed = asyncio.Event()
        self._is_filling = False
        threading.Thread(target=self._run_loop, name="bgtasks-loop", daemon=True).start()

    def submit(self, attempts: list[Attempt]) -> None:
        self.unfinished.update(attempts)
        for attempt in attempts:
            self.waiting.put(attempt)
        self._loop.call_soon_threadsafe(self._fill)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        for lane in self._lanes:
            lane.close()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            # One each: a cache client must not serve two lanes at once.
            self._hosts = [
                self._loop.create_task(self._host(slot), context=blank_context())
                for slot in self._slots
            ]
            self._rest_lanes()
            while not self._closed.is_set():
                # asyncio lets these out of any stray task, which must not stop all the others.
                with suppress(SystemExit, KeyboardInterrupt, asyncio.CancelledError):
                    runner.run(self._closed.wait())

    def _rest_lanes(self) -> None:
        for lane in self._lanes:
            lane.rest()
        self._loop.call_later(REST_EVERY, self._rest_lanes)

    async def _host(self, slot: Slot) -> None:
        """Keep a slot's own thread-sensitive context, which costs more to enter than a task."""
        slot.holder, slot.task = Seat(self._lanes), asyncio.current_task()
        async with ThreadSensitiveContext(executor=slot.holder):
            self._free.append((slot, copy_context()))
            self._fill()
            while not self._closed.is_set():
                # A task that cancels all others must not cost the worker its slots.
                with suppress(asyncio.CancelledError):
                    await self._closed.wait()

    def _fill(self) -> None:
        # A task that starts eagerly may end, and so call this, from within it.
        if self._is_filling:
            return
        self._is_filling = True
        try:
            for _ in range(len(self._slots)):
                if not self._free:
                    return
                attempt = self.waiting.get_nowait()
                slot, context = place = self._free.pop()
                running = self._run(attempt, slot, place)
                slot.task = _new_task(running, loop=self._loop, context=context.copy())
            self._loop.call_soon(self._fill)
        except Empty:
            pass
        finally:
            self._is_filling = False

    async def _run(self, attempt: Attempt, slot: Slot, place: tuple[Slot, Context]) -> None:
        try:
            if self._cut_off:
                await self._await_database()
            if self.executor.begin(attempt, slot):
                await self.executor.runner.arun(attempt)
            if slot.holder.lane is not None:
                await slot.holder.leave()
        except BaseException as error:
            self.executor.on_own_error(attempt, error)
        self.unfinished.discard(attempt)
        self.executor.finish(attempt, slot)
        self._free.append(place)
        self._fill()

    async def _await_database(self) -> None:
        """Without this, an outage would cost every task that is waiting here a retry."""
        async with self._reconnecting:
            while (lanes := self._cut_off.copy()) and not self.executor.is_draining:
                for lane in lanes:
                    await self._loop.run_in_executor(lane.thread, lane.reconnect)
                await asyncio.sleep(0.1 if self._cut_off else 0)


def cancel(attempt: Attempt, slot: Slot) -> None:
    """From any thread, cancel the attempt's coroutine, unless its body has ended."""

    def on_loop() -> None:
        if attempt.in_body:
            attempt.was_forced = True
            slot.task.cancel()

    slot.task.get_loop().call_soon_threadsafe(on_loop)
