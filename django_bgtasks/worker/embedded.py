"""`Worker`: the engine of `run_bgtasks`, inside any process."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from django_bgtasks import registry
from django_bgtasks.db import notify
from django_bgtasks.exceptions import ClaimLost, WorkerStopped
from django_bgtasks.store.attempt import HANDED_BACK, current_attempt
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.slots import Deadlines
from django_bgtasks.worker.hosting import Hosted

logger = logging.getLogger(__name__)

_SAFE_POINT_PATIENCE = 1.0


class Worker(Hosted):
    """Having no supervisor, it cannot force a timeout or outlast a task that holds the GIL."""

    def __init__(
        self,
        *,
        queues: str | Sequence[str] | Mapping[str, int] | None = None,
        threads: int | None = None,
        async_tasks: int | None = None,
        prefetch: int | str | None = None,
        burst: bool | None = None,
        grace: float | timedelta | None = None,
    ) -> None:
        super().__init__()
        config = Config.of(
            "Worker()",
            queues=queues,
            threads=threads,
            async_tasks=async_tasks,
            prefetch=prefetch,
            burst=burst,
            grace=grace,
        )
        # Nothing would replace this process.
        self.config = replace(config, max_tasks=None, max_memory=None)

    def stop(self) -> bool:
        """Claim no more and wait up to `grace`. Return whether every task has ended.

        Those that have not are interrupted at their next safe point, and recorded when they end.
        """
        if not self.is_running:
            return True
        self.drain()
        engine = self._engine
        if current_attempt.get() in engine.held:
            # A task would be waiting for itself.
            return False
        if not self.wait(self.config.grace):
            for attempt in engine.executor.running():
                engine.overseer.interrupt(attempt, WorkerStopped("The worker was stopped."))
        return self.wait(_SAFE_POINT_PATIENCE)

    def drain(self) -> None:
        if self.is_running:
            self._engine.drain()

    def _prepare(self) -> None:
        from django_bgtasks.worker.engine.engine import Engine
        from django_bgtasks.worker.engine.schedule_sync import ScheduleSync
        from django_bgtasks.worker.supervisor.heartbeat import new_worker_id
        from django_bgtasks.worker.supervisor.maintenance import Maintenance

        registry.discover()
        slots = self.config.threads + self.config.async_tasks
        self._engine = Engine(self.config, new_worker_id(), Deadlines(slots, shared=False))
        self._keeper = Maintenance(self.config, self._begin_again)
        self._declarer = ScheduleSync(self._engine, self._keeper.housekeeper.fire_schedules)

    def _serve(self) -> None:
        engine, keeper = self._engine, self._keeper
        keeper.heartbeat.on_registered = lambda: engine.hint(notify.ANY_QUEUE)
        keeper.heartbeat.add(engine.worker_id, os.getpid(), engine.deadlines)
        engine.on_housekeeping = keeper.housekeeper.wake
        engine.on_last_claim.append(lambda: keeper.heartbeat.mark_stopping(engine.worker_id))
        logger.info("Worker started: %s.", self.config.describe())
        with keeper:
            engine.run(self._declarer)
            keeper.settle(engine.worker_id, lambda row: HANDED_BACK)

    def _begin_again(self, worker_id: int) -> None:
        from django_bgtasks.worker.supervisor.heartbeat import new_worker_id

        logger.warning("This worker was taken for dead. It stops its tasks and starts anew.")
        engine = self._engine
        engine.worker_id = new_worker_id()
        self._keeper.heartbeat.add(engine.worker_id, os.getpid(), engine.deadlines)
        for attempt in engine.held.copy():
            engine.overseer.interrupt(attempt, ClaimLost("This worker was taken for dead."))
