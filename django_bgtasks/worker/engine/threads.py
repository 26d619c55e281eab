"""Runs sync tasks, one at a time on each of a process's task threads."""

import threading
from queue import Empty, SimpleQueue
from time import sleep
from typing import TYPE_CHECKING

from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine.slots import Slot
from django_bgtasks.worker.thread_connections import REST_EVERY, ThreadConnections, blank_context

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.executor import Executor


class Threads:
    """The threads that run sync tasks. Each takes the next attempt from `waiting`."""

    def __init__(self, executor: "Executor", slots: list[Slot]) -> None:
        self.executor = executor
        self.waiting: SimpleQueue[Attempt | None] = SimpleQueue()
        self._slots = slots

    def run(self) -> None:
        """Serve until `close()`. With one thread, tasks run on the caller's."""
        if len(self._slots) == 1:
            return self._serve(self._slots[0])
        threads = [
            threading.Thread(target=self._serve, args=[slot], name="bgtasks-task", daemon=True)
            for slot in self._slots
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def close(self) -> None:
        for _ in self._slots:
            self.waiting.put(None)

    def _serve(self, slot: Slot) -> None:
        executor = self.executor
        slate = slot.holder = ThreadConnections()
        slot.thread_id = threading.get_ident()
        fresh_context, run, tidy = blank_context().copy, executor.runner.run, slate.tidy
        while True:
            if slate.is_connected:
                attempt = self._next_with_open_connections(slate)
            else:
                attempt = self.waiting.get()
            if attempt is None:
                return slate.leave()
            try:
                if not slate.lost_database and executor.begin(attempt, slot):
                    try:
                        fresh_context().run(run, attempt, tidy)
                    finally:
                        slate.reset()
            except BaseException as error:
                executor.on_own_error(attempt, error)
            executor.finish(attempt, slot)
            if slate.lost_database:
                self._await_database(slate)

    def _next_with_open_connections(self, slate: ThreadConnections) -> Attempt | None:
        while slate.is_connected:
            try:
                attempt = self.waiting.get(timeout=REST_EVERY)
            except Empty:
                slate.rest()
                continue
            if attempt is not None:
                slate.prepare()
                if slate.lost_database:
                    slate.reconnect()
            return attempt
        return self.waiting.get()

    def _await_database(self, slate: ThreadConnections) -> None:
        """Without this, an outage would cost every task that is waiting here a retry."""
        pause = IdleSleep(0.05, 0.5)
        while not slate.reconnect() and not self.executor.is_draining:
            sleep(pause.next())
