"""Returns the tasks of workers that have ended, here or anywhere, to their queues."""

import logging
from collections import deque
from time import monotonic

from django_bgtasks.conf import settings
from django_bgtasks.store import workers
from django_bgtasks.store.complete import Failure
from django_bgtasks.store.stats import Tallies
from django_bgtasks.worker import logs
from django_bgtasks.worker.supervisor.heartbeat import Heartbeat

logger = logging.getLogger(__name__)


class Reaper:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        # This host's own workers, whose end was seen and whose tasks are not yet settled.
        self.departed: deque[tuple[int, workers.Judge]] = deque()
        self._sweep_at = 0.0
        # Not yet logged or counted. An error may have hidden whether they were committed.
        self._failures: list[Failure] = []

    def settle_departed(self) -> None:
        self._report_failures()
        for _ in range(len(self.departed)):
            worker_id, judge = self.departed[0]
            if self._release(worker_id, judge):
                self.heartbeat.remove(worker_id)
                workers.unregister(worker_id)
                self.departed.popleft()
                # Its last claim may have been on its way still, and commit only now.
                self._sweep_at = min(self._sweep_at, monotonic() + 0.25)
            else:
                self.departed.rotate(-1)

    def bury_silent(self) -> int:
        # After an outage every heartbeat looks stale.
        if not self.heartbeat.is_steady:
            return 0
        for name in (names := workers.bury_silent(lambda: self.heartbeat.is_steady)):
            logger.warning("Worker %s has sent no heartbeat for %g s.", name, settings.DEAD_AFTER)
            self._sweep_at = 0
        return len(names)

    def sweep(self) -> None:
        """Recover tasks whose worker has no row, whoever removed it and whenever."""
        if monotonic() < self._sweep_at:
            return
        crashed = workers.crashed("The worker stopped sending heartbeats.")
        own = {worker_id for worker_id, _ in self.departed.copy()}
        settled = [
            self._release(each, lambda row: crashed) for each in set(workers.vanished()) - own
        ]
        if all(settled):
            self._sweep_at = monotonic() + settings.DEAD_AFTER / 3

    def _release(self, worker_id: int, judge: workers.Judge) -> bool:
        count, _, has_locked = workers.release(worker_id, judge, failed=self._failures)
        if count:
            plural = "" if count == 1 else "s"
            logger.warning("Took back %d task%s from a process that has ended.", count, plural)
        self._report_failures()
        return not has_locked

    def _report_failures(self) -> None:
        if not self._failures:
            return
        failures, self._failures = workers.committed(self._failures), []
        logs.report_failures(failures)
        tallies = Tallies()
        tallies.count_failures(row for row, _ in failures)
        tallies.write()
