"""The loops that stand beside running tasks: heartbeats and housekeeping."""

import logging
from collections.abc import Callable
from time import monotonic, sleep

from django_bgtasks.store.workers import Judge
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop, Watchdog
from django_bgtasks.worker.loop import stop_all
from django_bgtasks.worker.supervisor.heartbeat import Heartbeat
from django_bgtasks.worker.supervisor.housekeeping import Housekeeper

logger = logging.getLogger(__name__)

# During an outage, stop without settling. Another worker will, after `DEAD_AFTER`.
_SETTLE_PATIENCE = 3.0


class Maintenance:
    def __init__(self, config: Config, on_lost: Callable[[int], None], *more: DatabaseLoop) -> None:
        self.heartbeat = Heartbeat(config, on_lost)
        self.housekeeper = Housekeeper(self.heartbeat)
        talkers = (self.heartbeat, self.housekeeper, *more)
        self._loops = (*talkers, Watchdog(*talkers))

    def __enter__(self) -> None:
        for loop in self._loops:
            loop.start()

    def __exit__(self, *exc_info: object) -> None:
        deadline = monotonic() + _SETTLE_PATIENCE
        while not self.is_settled and monotonic() < deadline:
            sleep(0.005)
        if not self.is_settled:
            logger.warning(
                "Stopping without the database. Another worker will tidy up after this one."
            )
        stop_all(*self._loops)

    @property
    def is_settled(self) -> bool:
        return not self.housekeeper.reaper.departed

    def settle(self, worker_id: int, judge: Judge) -> None:
        """Apply `judge` to the tasks of a worker that has ended, and remove its row."""
        self.housekeeper.reaper.departed.append((worker_id, judge))
        self.housekeeper.wake()
