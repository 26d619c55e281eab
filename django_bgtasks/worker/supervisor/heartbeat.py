"""Sends the heartbeats that show which worker processes are alive."""

import secrets
import socket
from collections.abc import Callable
from time import monotonic, time

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.conf import settings
from django_bgtasks.db import dialect_of, errors
from django_bgtasks.store import workers
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop
from django_bgtasks.worker.engine.shared_state import SharedState


def new_worker_id() -> int:
    # Small enough to be exact as a JSON number, as in a structured log.
    return secrets.randbelow(2**53 - 1) + 1


class Heartbeat(DatabaseLoop):
    """Registers this host's worker processes, and keeps their rows up to date.

    It calls `on_registered` once a worker has a row, and `on_lost` with the id of one whose row
    another host has removed, having taken it for dead.
    """

    is_direct = True
    may_be_slow = False

    def __init__(
        self, config: Config, on_lost: Callable[[int], None], on_registered: Callable[[], None]
    ) -> None:
        super().__init__()
        self._on_registered = on_registered
        self._on_lost = on_lost
        self._interval = settings.DEAD_AFTER / 5
        # Short, so that a dead connection is replaced well before the heartbeat looks stale.
        self.query_timeout = max(self._interval, 2.0)
        self._details = {
            "hostname": socket.gethostname()[:255],
            "queues": config.served_queues().weights,
            "threads": config.threads,
            "async_tasks": config.async_tasks,
        }
        # The process id and the shared memory of each worker, by its id.
        self._processes: dict[int, tuple[int, SharedState]] = {}
        self._registered: set[int] = set()
        self._stopping: set[int] = set()
        # The workers whose rows say that they are stalled. None after a failed write.
        self._stalled: set[int] | None = set()
        self._last_beat = (monotonic(), time())
        # An outage may have ended just now, and then other workers need a moment to reconnect.
        self._steady_from = monotonic() + settings.DEAD_AFTER / 2
        self._has_beaten = False

    def add(self, worker_id: int, pid: int, shared: SharedState) -> None:
        self._processes[worker_id] = pid, shared
        self.wake()

    def mark_stopping(self, worker_id: int) -> None:
        self._stopping.add(worker_id)
        self.wake()

    def remove(self, worker_id: int) -> None:
        self._processes.pop(worker_id, None)

    def is_steady(self) -> bool:
        """Return whether the database has been up for so long that a silent worker must be dead."""
        return self._has_beaten and not self._is_late() and monotonic() >= self._steady_from

    def open(self) -> BaseDatabaseWrapper:
        db: BaseDatabaseWrapper = super().open()
        # On SQLite, a heartbeat must not wait behind a stream of atomic tasks.
        dialect_of(db).poll_for_locks(db)
        return db

    def step(self) -> float:
        try:
            return super().step()
        except OperationalError as error:
            if not errors.is_busy(error):
                raise
            return 0.001

    def work(self) -> float:
        # Other threads add and remove workers meanwhile.
        processes = self._processes.copy()
        self._registered &= processes.keys()
        for worker_id in processes.keys() - self._registered:
            pid, _ = processes[worker_id]
            workers.register(worker_id, self._details | {"pid": pid})
            self._registered.add(worker_id)
            self._on_registered()
        for worker_id in workers.beat(self._registered):
            if self._processes.pop(worker_id, None) is not None:
                self._on_lost(worker_id)
        if stopping := self._stopping.copy():
            workers.mark_stopping(stopping)
            self._stopping -= stopping
        stalled = {worker_id for worker_id, (_, shared) in processes.items() if shared.is_stalled}
        if stalled != self._stalled:
            self._stalled = None
            workers.mark_stalled(stalled, of=processes.keys())
            self._stalled = stalled
        if self._is_late():
            self._steady_from = monotonic() + settings.DEAD_AFTER
        self._last_beat, self._has_beaten = (monotonic(), time()), True
        return self._interval

    def _is_late(self) -> bool:
        # The wall clock counts too, as the monotonic one stands still while a laptop sleeps.
        monotonic_then, wall_then = self._last_beat
        return max(monotonic() - monotonic_then, time() - wall_then) > 2.5 * self._interval
