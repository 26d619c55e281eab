"""Begins and finishes attempts in the slots where they run."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.scheduling import backoff
from django_bgtasks.store.attempt import Attempt, Outcome, Problem, Verdict
from django_bgtasks.worker.engine import outcomes
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle
from django_bgtasks.worker.engine.shared_state import Deadline, SharedState

logger = logging.getLogger(__name__)

_EXPIRED = Outcome(Verdict.EXPIRED)
_LEAST_START_MARGIN, _MOST_START_MARGIN = 0.025, 60.0


@dataclass(eq=False, slots=True)
class Slot:
    """A place where one attempt runs: a thread, or room for one coroutine."""

    deadline: Deadline
    attempt: Attempt | None = None
    # Mirrors `deadline.at`, which is slower to read.
    has_deadline: bool = False
    loop: asyncio.AbstractEventLoop | None = None
    coroutine: asyncio.Task[None] | None = None
    # Returns the connections on which the attempt may be running a query.
    connections: Callable[[], list[BaseDatabaseWrapper]] = list

    def set_deadline(self, attempt: Attempt, timeout: float) -> None:
        deadline = self.deadline
        deadline.task_id = attempt.id
        deadline.timeout = timeout
        deadline.attempt, deadline.failures = attempt.number, attempt.failures
        deadline.will_retry = outcomes.has_retries_left(attempt)
        # A `backoff` function is only for failed attempts, so it is called just before a kill.
        given = attempt.definition.resolved.backoff
        first = outcomes.FALLBACK_BACKOFF if callable(given) else given
        deadline.retry_delay = backoff.retry_delay(first, attempt.failures + 1)
        deadline.at = monotonic() + timeout
        self.has_deadline = True


class RunningTasks:
    """The slots of a process. It also tells the supervisor which tasks a crash counts against."""

    def __init__(
        self, threads: int, shared: SharedState, lifecycle: Lifecycle, held: HeldTasks
    ) -> None:
        self.slots = [Slot(deadline) for deadline in shared.deadlines]
        self.thread_slots, self.async_slots = self.slots[:threads], self.slots[threads:]
        self._shared, self._lifecycle, self._held = shared, lifecycle, held
        # A view is written twice as fast as a ctypes array.
        self._begun_ids = memoryview(shared.begun_ids).cast("B").cast("q")
        self._free_indexes = deque(range(len(self._begun_ids)))
        self._start_margin = _LEAST_START_MARGIN

    def attempts(self) -> list[Attempt]:
        return [attempt for slot in self.slots if (attempt := slot.attempt) is not None]

    @property
    def bytes_on_threads(self) -> int:
        return sum(each.size for slot in self.thread_slots if (each := slot.attempt) is not None)

    def next_start_margin(self) -> float:
        """Return how soon after its claim a rate-limited task must begin.

        The margin grows when a task misses it, and shrinks a little with each claim.
        """
        margin = self._start_margin
        self._start_margin = max(margin * 0.99, _LEAST_START_MARGIN)
        return margin

    def begin(self, attempt: Attempt, slot: Slot) -> bool:
        """Put the attempt in its slot. Return False if it may no longer begin."""
        if (
            self._lifecycle.is_draining
            or self._held.is_backlogged
            or attempt.interruption is not None
        ):
            return False
        definition = attempt.definition
        if (attempt.expires_in is not None or definition.is_rated) and self._is_too_late(attempt):
            return False
        try:
            index = attempt.begun_index = self._free_indexes.pop()
        except IndexError:
            return False
        self._begun_ids[index] = attempt.id
        timeout = definition.resolved.timeout
        if attempt.terms is not None and attempt.stored.timeout is not None:
            timeout = attempt.stored.timeout
        if timeout:
            slot.set_deadline(attempt, timeout)
        slot.attempt = attempt
        return True

    def finish(self, attempt: Attempt, slot: Slot) -> None:
        """Free the slot and pass the attempt on to be recorded, whether or not it began."""
        slot.attempt = None
        if slot.has_deadline:
            slot.has_deadline, slot.deadline.at = False, 0
        if attempt.context is not None or attempt.announcer is not None:
            if attempt.begun_index is not None and attempt.stored.message is not None:
                # Celery has gone on to its callbacks, so a crash must neither fail nor repeat it.
                self._shared.keep_outcome(attempt.begun_index, attempt.outcome)
            # These refer back to the attempt, which would then wait for the garbage collector.
            attempt.context = attempt.announcer = attempt.before_end = None
        self._held.end(attempt)

    def on_worker_error(self, attempt: Attempt, error: BaseException) -> None:
        """Give the attempt an outcome after an error in the worker's own code."""
        logger.error("The worker could not run %s #%d.", attempt.name, attempt.id, exc_info=error)
        if attempt.outcome.verdict is Verdict.HANDED_BACK:
            attempt.outcome = Outcome(Verdict.FAILED, problem=Problem.of(error))

    def forget(self, recorded: Iterable[Attempt]) -> None:
        """Take recorded attempts off the list of those that a crash counts against."""
        begun_ids, free = self._begun_ids, self._free_indexes
        for attempt in recorded:
            if (index := attempt.begun_index) is not None:
                begun_ids[index] = 0
                free.append(index)

    def _is_too_late(self, attempt: Attempt) -> bool:
        waited = (now := monotonic()) - attempt.claim.at
        if attempt.expires_in is not None and waited >= attempt.expires_in:
            attempt.outcome = _EXPIRED
            return True
        if attempt.definition.is_rated and now > attempt.claim.start_by:
            self._start_margin = min(max(self._start_margin, 2 * waited), _MOST_START_MARGIN)
            return True
        return False
