"""Starts and stops the roles that run beside tasks: heartbeat, housekeeper and reaper."""

import logging
from collections.abc import Callable
from time import monotonic, sleep

from django_bgtasks.store.workers import OutcomeOf
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop, Watchdog
from django_bgtasks.worker.engine.shared_state import SharedState
from django_bgtasks.worker.loop import stop_all
from django_bgtasks.worker.supervisor.heartbeat import Heartbeat
from django_bgtasks.worker.supervisor.housekeeping import Housekeeper
from django_bgtasks.worker.supervisor.reaper import Reaper

logger = logging.getLogger(__name__)

# How long a stop waits to release its workers' tasks. After that, another host's reaper does it.
_RELEASE_TIMEOUT = 3.0


class Maintenance:
    """Runs the heartbeat and the housekeeper for a supervisor or an embedded worker.

    `on_lost` is called with the id of a worker that others have declared dead, and `on_registered`
    when a worker's row exists, so that it may claim. `more` are other loops to run alongside.
    """

    def __init__(
        self,
        config: Config,
        on_lost: Callable[[int], None],
        *more: DatabaseLoop,
        on_registered: Callable[[], None],
    ) -> None:
        self._heartbeat = Heartbeat(config, on_lost, on_registered)
        self._reaper = Reaper(self._heartbeat)
        self._housekeeper = Housekeeper(self._reaper)
        database_loops = (self._heartbeat, self._housekeeper, *more)
        self._loops = (*database_loops, Watchdog(*database_loops))

    def __enter__(self) -> None:
        for loop in self._loops:
            loop.start()

    def __exit__(self, *exc_info: object) -> None:
        deadline = monotonic() + _RELEASE_TIMEOUT
        while self._reaper.has_exited_workers and monotonic() < deadline:
            sleep(0.005)
        if self._reaper.has_exited_workers:
            logger.warning("Stopping without the database. Another worker will recover the tasks.")
        stop_all(*self._loops)

    def add_worker(self, worker_id: int, pid: int, shared: SharedState) -> None:
        """Register a worker process, and send its heartbeats from now on."""
        self._heartbeat.add(worker_id, pid, shared)

    def mark_stopping(self, worker_id: int) -> None:
        """Record that a worker claims no more tasks."""
        self._heartbeat.mark_stopping(worker_id)

    def wake(self) -> None:
        """Have the housekeeper look for due work now."""
        self._housekeeper.wake()

    def enable_schedules(self) -> None:
        """Start firing schedules. Call this once the code's own schedules have been declared."""
        self._housekeeper.enable_schedules()

    def settle(self, worker_id: int, outcome_of: OutcomeOf) -> None:
        """Release the tasks of a worker that has exited. `outcome_of` says how each ended."""
        self._reaper.add_exited(worker_id, outcome_of)
        self._housekeeper.wake()
