"""Decides when a process stops claiming tasks, and tells those who need to know."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import psutil
from django.dispatch import Signal

from django_bgtasks import signals
from django_bgtasks.models import WorkerProcess
from django_bgtasks.store.attempt import Suspect
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.thread_connections import ThreadConnections

logger = logging.getLogger(__name__)


@contextmanager
def worker_signals() -> Iterator[None]:
    """Send `worker_started` before the block, and `worker_stopping` after it."""
    _send(signals.worker_started)
    try:
        yield
    finally:
        _send(signals.worker_stopping)


def _send(signal: Signal) -> None:
    if signal.receivers:
        # A receiver that uses the ORM must not leave a connection open on this thread.
        connections = ThreadConnections()
        signal.send_robust(WorkerProcess)
        connections.leave()


class Supervision(Protocol):
    """What a process can ask of its supervisor."""

    def replace(self) -> None:
        """Start a successor to this process now."""

    def report_stuck(self, task_id: int, traceback: str) -> None:
        """Store this traceback with the task's error, if this process is killed."""

    def kill(self) -> None:
        """Kill this process."""

    def isolate(self, suspect: Suspect) -> None:
        """Start a process that runs this suspect and those near it, one at a time."""


class Lifecycle:
    """The stage that a process is in: claiming, finishing what it holds, or draining."""

    def __init__(self, worker_id: int, held: HeldTasks, supervisor: Supervision | None) -> None:
        self.worker_id = worker_id
        # None in an embedded worker.
        self.supervisor = supervisor
        self.is_claiming = True
        # Whether tasks that have not begun are handed back.
        self.is_draining = False
        self._held = held
        self._callbacks: list[Callable[[], None]] = []

    @property
    def is_ending(self) -> bool:
        return not self.is_claiming and not self._held.attempts

    def when_claiming_stops(self, *callbacks: Callable[[], None]) -> None:
        self._callbacks += callbacks

    def restart_as(self, worker_id: int) -> None:
        """Go on under a new id, as other workers have given up the old one for dead."""
        self.worker_id = worker_id

    def finish(self) -> None:
        """Claim no more, and end when all that is held has run."""
        was_claiming, self.is_claiming = self.is_claiming, False
        if was_claiming:
            for callback in self._callbacks:
                callback()

    def drain(self) -> None:
        """Claim no more, and hand back what has not begun. Safe in a signal handler."""
        self.is_draining = True
        self.finish()

    def retire(self, reason: str, *, drain: bool = True) -> None:
        """Ask for a successor and claim no more. Tasks that are running may finish."""
        if self.is_claiming and self.supervisor is not None:
            logger.info("This process makes way for a new one: %s.", reason)
            self.supervisor.replace()
        self.is_draining |= drain
        self.finish()


class ProcessLimits:
    """Retires a process that has reached `--max-tasks` or `--max-memory`."""

    def __init__(
        self, config: Config, lifecycle: Lifecycle, held: HeldTasks, *, is_isolated: bool
    ) -> None:
        self._lifecycle, self._held = lifecycle, held
        self._is_isolated = is_isolated
        self._max_tasks = config.max_tasks
        self._max_megabytes: float | None = config.max_memory
        self._process = psutil.Process()

    def allow(self, count: int) -> int:
        """Cut the size of a claim down to what is left of `--max-tasks`."""
        limit = self._max_tasks
        return count if limit is None else min(count, limit - self._held.total_claimed)

    def check(self) -> None:
        held = self._held
        if not self.allow(1):
            self._lifecycle.retire(f"it has taken {held.total_claimed} tasks", drain=False)
        # Every process gets to finish one task, however low the limit on memory is.
        if not self._lifecycle.is_claiming or held.total_claimed == len(held.unfinished):
            return
        if self._max_megabytes is None and self._is_isolated:
            # Memory that earlier suspects have leaked must not crash a later one.
            self._max_megabytes = 2 * self._megabytes()
        if self._max_megabytes and (used := self._megabytes()) > self._max_megabytes:
            self._lifecycle.retire(f"it uses {used:.0f} MB")

    def _megabytes(self) -> float:
        return float(self._process.memory_info().rss / 2**20)
