"""Runs sync tasks, one at a time on each of a process's task threads."""

import threading
from queue import Empty, SimpleQueue
from time import sleep
from typing import TYPE_CHECKING

from django_bgtasks.backoff import IdleSleep
from django_bgtasks.job import Job
from django_bgtasks.worker.slate import REST_EVERY, Slate, blank_context
from django_bgtasks.worker.slots import Slot

if TYPE_CHECKING:
    from django_bgtasks.worker.executor import Executor


class Threads:
    """The threads that run sync tasks. Each takes the next job from `waiting`."""

    def __init__(self, executor: "Executor", slots: list[Slot]) -> None:
        self.executor = executor
        self.waiting: SimpleQueue[Job | None] = SimpleQueue()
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
        slate = slot.holder = Slate()
        slot.thread_id = threading.get_ident()
        fresh_context, run, tidy = blank_context().copy, executor.runner.run, slate.tidy
        while True:
            if slate.is_connected:
                job = self._next_with_open_connections(slate)
            else:
                job = self.waiting.get()
            if job is None:
                return slate.leave()
            try:
                if not slate.lost_database and executor.begin(job, slot):
                    try:
                        fresh_context().run(run, job, tidy)
                    finally:
                        slate.reset()
            except BaseException as error:
                executor.on_own_error(job, error)
            executor.finish(job, slot)
            if slate.lost_database:
                self._await_database(slate)

    def _next_with_open_connections(self, slate: Slate) -> Job | None:
        while slate.is_connected:
            try:
                job = self.waiting.get(timeout=REST_EVERY)
            except Empty:
                slate.rest()
                continue
            if job is not None:
                slate.prepare()
                if slate.lost_database:
                    slate.reconnect()
            return job
        return self.waiting.get()

    def _await_database(self, slate: Slate) -> None:
        """Without this, an outage would cost every task that is waiting here a retry."""
        pause = IdleSleep(0.05, 0.5)
        while not slate.reconnect() and not self.executor.is_draining:
            sleep(pause.next())
