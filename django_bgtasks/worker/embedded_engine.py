"""Runs the engine of a `Worker`, with the heartbeat and housekeeping of a supervisor beside it."""

import logging
import os

from django_bgtasks.db import notify
from django_bgtasks.exceptions import ClaimLost, WorkerStopped
from django_bgtasks.store.attempt import HANDED_BACK, current_attempt
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.engine import Engine
from django_bgtasks.worker.engine.shared_state import SharedState
from django_bgtasks.worker.supervisor.heartbeat import new_worker_id
from django_bgtasks.worker.supervisor.maintenance import Maintenance

logger = logging.getLogger(__name__)


class EmbeddedEngine:
    """Runs a `Worker` once, from its start to its stop."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._shared = SharedState(config.slots)
        self._maintenance = maintenance = Maintenance(
            config, self._on_lost, on_registered=lambda: self._engine.hint(notify.ANY_QUEUE)
        )
        self._engine: Engine = Engine(
            config,
            new_worker_id(),
            self._shared,
            on_housekeeping=maintenance.wake,
            on_declared=maintenance.enable_schedules,
        )
        self._lifecycle = lifecycle = self._engine.lifecycle
        lifecycle.when_claiming_stops(lambda: maintenance.mark_stopping(lifecycle.worker_id))

    def run(self) -> None:
        self._register()
        logger.info("Worker started: %s.", self._config.describe())
        with self._maintenance:
            self._engine.run()
            self._maintenance.settle(self._lifecycle.worker_id, lambda row: HANDED_BACK)

    def drain(self) -> None:
        self._lifecycle.drain()

    def is_called_by_own_task(self) -> bool:
        return current_attempt.get() in self._engine.held.attempts

    def interrupt_running(self) -> None:
        for attempt in self._engine.executor.running.attempts():
            self._engine.timeouts.interrupt(attempt, WorkerStopped("The worker was stopped."))

    def _register(self) -> None:
        self._maintenance.add_worker(self._lifecycle.worker_id, os.getpid(), self._shared)

    def _on_lost(self, worker_id: int) -> None:
        logger.warning("This worker was taken for dead. It stops its tasks and starts anew.")
        self._lifecycle.restart_as(new_worker_id())
        self._register()
        for attempt in self._engine.held.attempts.copy():
            self._engine.timeouts.interrupt(attempt, ClaimLost("This worker was taken for dead."))
