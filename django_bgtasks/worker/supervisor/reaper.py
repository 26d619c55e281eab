"""Returns the tasks of workers that have ended, on this host or another, to their queues."""

import logging
from time import monotonic

from django_bgtasks.conf import settings
from django_bgtasks.store import workers
from django_bgtasks.store.complete import Failure
from django_bgtasks.store.stats import Tallies
from django_bgtasks.worker import logs
from django_bgtasks.worker.supervisor.heartbeat import Heartbeat

logger = logging.getLogger(__name__)


class Reaper:
    """Releases the tasks of this host's workers when they exit, and of any that stops beating."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        # This host's workers that have exited, each with what decides the outcomes of its tasks.
        self._exited: dict[int, workers.OutcomeOf] = {}
        self._look_for_orphans_at = 0.0
        # Failures that are not yet logged or counted. A lost reply may hide whether they committed.
        self._failures: list[Failure] = []

    @property
    def has_exited_workers(self) -> bool:
        return bool(self._exited)

    def add_exited(self, worker_id: int, outcome_of: workers.OutcomeOf) -> None:
        """Note, from any thread, that one of this host's workers has exited."""
        self._exited.setdefault(worker_id, outcome_of)

    def release_exited(self) -> None:
        """Release the tasks of the workers that have exited, and remove their rows."""
        self._report_failures()
        for worker_id, outcome_of in self._exited.copy().items():
            if self._release(worker_id, outcome_of):
                self._heartbeat.remove(worker_id)
                workers.unregister(worker_id)
                del self._exited[worker_id]
                # Its last claim may still have been on its way, and commit only now.
                self._look_for_orphans_at = min(self._look_for_orphans_at, monotonic() + 0.25)

    def remove_dead_workers(self) -> int:
        """Remove the rows of workers whose heartbeat has stopped, which orphans their tasks."""
        # After an outage every heartbeat looks stale.
        if not self._heartbeat.is_steady():
            return 0
        for name in (names := workers.remove_silent(self._heartbeat.is_steady)):
            logger.warning("Worker %s has sent no heartbeat for %g s.", name, settings.DEAD_AFTER)
            self._look_for_orphans_at = 0
        return len(names)

    def release_orphans(self) -> None:
        """Now and then, release the running tasks whose worker has no row."""
        if monotonic() < self._look_for_orphans_at:
            return
        crashed = workers.crashed("The worker stopped sending heartbeats.")
        missing = set(workers.vanished()).difference(self._exited.copy())
        released = [self._release(worker_id, lambda row: crashed) for worker_id in missing]
        if all(released):
            self._look_for_orphans_at = monotonic() + settings.DEAD_AFTER / 3

    def _release(self, worker_id: int, outcome_of: workers.OutcomeOf) -> bool:
        """Release one worker's tasks. Return False if some were locked, and need another try."""
        count, has_locked = workers.release(worker_id, outcome_of, failed=self._failures)
        if count:
            plural = "" if count == 1 else "s"
            logger.warning("Took back %d task%s from a process that has ended.", count, plural)
        self._report_failures()
        return not has_locked

    def _report_failures(self) -> None:
        if not self._failures:
            return
        failures, self._failures = workers.committed(self._failures), []
        logs.report_failures(failures, tallies := Tallies())
        tallies.write()
