"""Runs sync tasks, one at a time on each of a process's task threads."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import sleep

from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine.lifecycle import Lifecycle
from django_bgtasks.worker.engine.runner import Runner
from django_bgtasks.worker.engine.running import RunningTasks, Slot
from django_bgtasks.worker.thread_connections import REST_EVERY, ThreadConnections, blank_context


class Threads:
    """The threads that run sync tasks. Each takes the next attempt that was `put`."""

    def __init__(self, running: RunningTasks, runner: Runner, lifecycle: Lifecycle) -> None:
        self._running, self._runner, self._lifecycle = running, runner, lifecycle
        # None ends the thread that gets it.
        self._waiting: SimpleQueue[Attempt | None] = SimpleQueue()
        self.put = self._waiting.put

    def run(self) -> None:
        """Run tasks until `close()`. With one thread, they run on the caller's."""
        slots = self._running.thread_slots
        if len(slots) == 1:
            return self._serve(slots[0])
        threads = [
            threading.Thread(target=self._serve, args=[slot], name="bgtasks-task", daemon=True)
            for slot in slots
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def close(self) -> None:
        for _ in self._running.thread_slots:
            self.put(None)

    def withdraw(self, is_unwanted: Callable[[Attempt], bool]) -> list[Attempt]:
        """Remove the unwanted attempts that are still waiting, and return them."""
        waiting, unwanted = [], []
        with suppress(Empty):
            while True:
                waiting.append(self._waiting.get_nowait())
        for attempt in waiting:
            if attempt is not None and is_unwanted(attempt):
                unwanted.append(attempt)
            else:
                self.put(attempt)
        return unwanted

    def _serve(self, slot: Slot) -> None:
        connections = ThreadConnections()
        slot.deadline.thread_id = threading.get_ident()
        slot.connections = lambda: connections.connections
        running, get = self._running, self._waiting.get
        fresh_context, run, tidy = blank_context().copy, self._runner.run, connections.tidy
        while True:
            attempt = self._next_while_connected(connections) if connections.is_connected else get()
            if attempt is None:
                return connections.leave()
            try:
                if not connections.lost_database and running.begin(attempt, slot):
                    try:
                        fresh_context().run(run, attempt, tidy)
                    finally:
                        connections.reset()
            except BaseException as error:
                running.on_worker_error(attempt, error)
            running.finish(attempt, slot)
            if connections.lost_database:
                self._await_database(connections)

    def _next_while_connected(self, connections: ThreadConnections) -> Attempt | None:
        """Wait for an attempt. Idle connections are closed meanwhile, and the rest are tested."""
        while connections.is_connected:
            try:
                attempt = self._waiting.get(timeout=REST_EVERY)
            except Empty:
                connections.rest()
                continue
            if attempt is not None:
                connections.prepare()
                if connections.lost_database:
                    connections.reconnect()
            return attempt
        return self._waiting.get()

    def _await_database(self, connections: ThreadConnections) -> None:
        """Wait out an outage, which would otherwise cost every waiting task a retry."""
        pause = IdleSleep(0.05, 0.5)
        while not connections.reconnect() and not self._lifecycle.is_draining:
            sleep(pause.next())
