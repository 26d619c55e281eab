"""Keeps the rows that say which worker processes are alive."""

import secrets
import socket
from collections.abc import Callable
from time import monotonic, time
from typing import Any

from django.db import OperationalError

from django_bgtasks.conf import settings
from django_bgtasks.store import stalls, workers
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop
from django_bgtasks.worker.engine.slots import Deadlines


def new_worker_id() -> int:
    # Exact as a JSON number too, as in a structured log.
    return secrets.randbelow(2**53 - 1) + 1


class Heartbeat(DatabaseLoop):
    """`on_lost` is told of a worker that others have given up for dead."""

    is_direct = True
    may_be_slow = False

    def __init__(self, config: Config, on_lost: Callable[[int], None]) -> None:
        super().__init__()
        self.config = config
        self.on_lost = on_lost
        self.interval = settings.DEAD_AFTER / 5
        # Short, so that a dead connection is replaced well before the heartbeat looks stale.
        self.patience = max(self.interval, 2.0)
        self.on_registered: Callable[[], None] = lambda: None
        # The process id and the shared memory of each worker.
        self._processes: dict[int, tuple[int, Deadlines]] = {}
        self._registered: set[int] = set()
        self._stopping: set[int] = set()
        # None while it is not known what the rows say.
        self._stalled: set[int] | None = set()
        self._last_beat = (monotonic(), time())
        # Should an outage have ended just now, the other workers need a moment to show up.
        self._trusted_from = monotonic() + settings.DEAD_AFTER / 2
        self._has_beaten = False

    def add(self, worker_id: int, pid: int, deadlines: Deadlines) -> None:
        self._processes[worker_id] = pid, deadlines
        self.wake()

    def mark_stopping(self, worker_id: int) -> None:
        self._stopping.add(worker_id)
        self.wake()

    def remove(self, worker_id: int) -> None:
        self._processes.pop(worker_id, None)

    @property
    def is_steady(self) -> bool:
        """Whether the database has answered for so long that another's silence means death."""
        return self._has_beaten and not self._is_in_gap() and monotonic() >= self._trusted_from

    def open(self) -> Any:
        db = super().open()
        if db.vendor == "sqlite":
            # SQLite's lock goes to whoever asks next, and those who wait long ask ten times a
            # second. Asking more often puts the heartbeat ahead of any number of atomic tasks.
            db.settings_dict["OPTIONS"]["timeout"] = 0.02
        return db

    def step(self) -> float:
        try:
            return super().step()
        except OperationalError as error:
            if not getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise
            return 0.001

    def work(self) -> float:
        processes = self._processes.copy()
        self._registered &= processes.keys()
        for worker_id in processes.keys() - self._registered:
            pid, _ = processes[worker_id]
            workers.register(worker_id, self._details(pid))
            self._registered.add(worker_id)
            self.on_registered()
        for worker_id in workers.beat(self._registered):
            if self._processes.pop(worker_id, None) is not None:
                self.on_lost(worker_id)
        if stopping := self._stopping.copy():
            workers.mark_stopping(stopping)
            self._stopping -= stopping
        stalled = {worker_id for worker_id, (_, shared) in processes.items() if shared.is_stalled}
        if stalled != self._stalled:
            self._stalled = None
            stalls.mark(stalled, among=processes.keys())
            self._stalled = stalled
        if self._is_in_gap():
            self._trusted_from = monotonic() + settings.DEAD_AFTER
        self._last_beat, self._has_beaten = (monotonic(), time()), True
        return self.interval

    def _is_in_gap(self) -> bool:
        # The monotonic clock stands still while a laptop sleeps.
        steady, wall = self._last_beat
        return max(monotonic() - steady, time() - wall) > 2.5 * self.interval

    def _details(self, pid: int) -> dict[str, Any]:
        return {
            "hostname": socket.gethostname()[:255],
            "pid": pid,
            "queues": self.config.queues,
            "threads": self.config.threads,
            "async_tasks": self.config.async_tasks,
        }
