"""The roles that run tasks in one process, and what they share."""

import logging
from collections.abc import Callable
from time import monotonic
from typing import Protocol

import psutil

from django_bgtasks.db import notify
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.claim import Candidate
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop, Watchdog
from django_bgtasks.worker.engine.completer import Completer
from django_bgtasks.worker.engine.dispatcher import Dispatcher
from django_bgtasks.worker.engine.executor import Executor
from django_bgtasks.worker.engine.prefetch import HELD_BYTES, PrefetchWindow
from django_bgtasks.worker.engine.slots import Deadlines
from django_bgtasks.worker.engine.timeouts import TimeoutMonitor
from django_bgtasks.worker.listener import Listener
from django_bgtasks.worker.loop import stop_all

logger = logging.getLogger(__name__)

# How often to ask the supervisor to isolate the suspects that are still waiting.
_ISOLATE_EVERY = 0.25
# One dropped connection is routine, and is replaced well within this time.
_STALLED_AFTER = 2.0


class Supervision(Protocol):
    """What a process can ask of its supervisor."""

    def replace(self) -> None:
        """Start a successor now."""

    def abandon(self) -> None:
        """Kill this process."""

    def isolate(self, queue_name: str, task_id: int) -> None:
        """Start a process that runs this suspect and those near it, one at a time."""


class Engine:
    """Holds the tasks of one process from their claim to their record, and links its roles."""

    def __init__(
        self,
        config: Config,
        worker_id: int,
        deadlines: Deadlines,
        supervisor: Supervision | None = None,
        only: tuple[str, int] | None = None,
    ) -> None:
        # The queue and the id of the suspect that this process was started for.
        self.only = only
        self.config = config
        self.worker_id = worker_id
        self.deadlines = deadlines
        self.supervisor = supervisor
        # Claimed, and not yet recorded.
        self.held: set[Attempt] = set()
        self.is_claiming = True
        # Until the code's schedules are stored, it is not known whether any is due.
        self.is_declaring = False
        self.window = PrefetchWindow(config)
        self.recorder = Completer(self)
        self.executor = Executor(config, deadlines, self.recorder.add)
        self.dispatcher = Dispatcher(self)
        self.executor.on_room = self.dispatcher.wake
        self.overseer = TimeoutMonitor(self)
        own_housekeeping = [notify.HOUSEKEEPING_CHANNEL] if supervisor is None else []
        self.listener = Listener(self.hint, notify.CHANNEL, *own_housekeeping)
        # Told of each hint for housekeeping, and once when this engine stops claiming.
        self.on_housekeeping: Callable[[], None] = lambda: None
        self.on_last_claim: list[Callable[[], None]] = []
        self._claimed = 0
        # The dispatcher adds to the first and the recorder to the second, so they need no lock.
        self._claimed_bytes = self._released_bytes = 0
        self._suspect_id: int | None = None
        self._isolate_at = 0.0
        self._memory_limit: float | None = config.max_memory
        self._process = psutil.Process()

    @property
    def is_ending(self) -> bool:
        return not self.is_claiming and not self.held

    @property
    def free_bytes(self) -> int:
        """How many more bytes of arguments it may hold. Each thread may run a task of any size."""
        held = self._claimed_bytes - self._released_bytes
        return HELD_BYTES - held + self.executor.bytes_on_threads

    @property
    def is_stalled(self) -> bool:
        """Whether it has been unable to record or to claim for a while."""
        times = (self.recorder.failing_since, self.dispatcher.failing_since)
        return any(monotonic() - since > _STALLED_AFTER for since in times if since is not None)

    @property
    def skips_suspects(self) -> bool:
        """Whether suspects are being seen to, so that claims should pass over them."""
        return self._suspect_id is not None or monotonic() < self._isolate_at

    def run(self, *more: DatabaseLoop) -> None:
        """Run tasks until told to stop, and until all that were begun are recorded."""
        talkers = (self.dispatcher, self.recorder, self.listener, *more)
        loops = (*talkers, self.overseer, Watchdog(*talkers))
        for loop in loops:
            loop.start()
        try:
            self.executor.run()
        finally:
            stop_all(*loops)

    def finish(self) -> None:
        """Claim no more, and end when what is held has run."""
        was_claiming, self.is_claiming = self.is_claiming, False
        if was_claiming:
            for callback in self.on_last_claim:
                callback()
        self.overseer.wake()
        self.recorder.wake()

    def drain(self) -> None:
        """Claim no more, and hand back what has not begun. Safe in a signal handler."""
        self.executor.is_draining = True
        self.finish()

    def retire(self, reason: str, *, hand_back: bool = False) -> None:
        """Leave further work to a successor. What is running here may finish."""
        if self.is_claiming and self.supervisor is not None:
            logger.info("This process makes way for a new one: %s.", reason)
            self.supervisor.replace()
        self.executor.is_draining |= hand_back
        self.finish()

    def hint(self, topic: str) -> None:
        if topic == notify.CANCELLED:
            self.recorder.check_claims_now()
        elif topic == notify.HOUSEKEEPING:
            self.on_housekeeping()
        else:
            self.dispatcher.hint(topic)

    def may_claim(self) -> bool:
        if self.only is not None and self._claimed and self._memory_limit is None and not self.held:
            # What earlier suspects have leaked must not be the end of a later one.
            self._memory_limit = 2 * self._process.memory_info().rss / 2**20
        limit = self._memory_limit
        if self.is_claiming and limit and self._claimed > len(self.executor.unfinished):
            if (used := self._process.memory_info().rss / 2**20) > limit:
                self.retire(f"it uses {used:.0f} MB", hand_back=True)
        if self._suspect_id and all(attempt.id != self._suspect_id for attempt in self.held.copy()):
            self._suspect_id = None
        return self.is_claiming

    def allow(self, count: int) -> int:
        """Cut a claim down to what is left of `--max-tasks`."""
        limit = self.config.max_tasks
        return count if limit is None else min(count, limit - self._claimed)

    def accept(self, attempts: list[Attempt]) -> None:
        self._claimed_bytes += sum([attempt.size for attempt in attempts])
        self.held.update(attempts)
        self.executor.submit(attempts)
        self._claimed += len(attempts)
        if not self.allow(1):
            self.retire(f"it has taken {self._claimed} tasks")

    def release(self, attempts: list[Attempt], outcome_bytes: int) -> None:
        """Let go of recorded attempts."""
        self.executor.begun.remove(attempts)
        argument_bytes = sum([attempt.size for attempt in attempts])
        self._released_bytes += argument_bytes
        self.held.difference_update(attempts)
        self.window.observe(attempts, argument_bytes, outcome_bytes)
        if self._suspect_id is not None:
            # The next suspect may be waiting for this one.
            for queue_name in {attempt.claim.queue_name for attempt in attempts}:
                self.dispatcher.hint(queue_name)
        if self.dispatcher.lacks_room:
            self.dispatcher.wake()

    def may_run_suspect(self, queue_name: str, candidate: Candidate) -> bool:
        """A task that has been in two crashes must take no other with it in a third."""
        if self.supervisor is not None:
            self.supervisor.isolate(queue_name, candidate.id)
            self._isolate_at = monotonic() + _ISOLATE_EVERY
            return False
        # With no process to spare, one suspect at a time at least shows which is guilty.
        if self._suspect_id is not None:
            return False
        self._suspect_id = candidate.id
        return True
