"""Writes the progress of running tasks, and learns which were cancelled or taken over."""

from collections.abc import Callable
from time import monotonic

from django_bgtasks.exceptions import ClaimLost, Interruption, TaskCancelled
from django_bgtasks.store import claim, progress
from django_bgtasks.store.attempt import HANDED_BACK, Attempt
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.running import RunningTasks

SYNC_EVERY = 0.25
_CHECK_CLAIMS_EVERY = 0.75


class RunningSync:
    """Keeps unfinished attempts and their rows in step. The completer calls it between writes."""

    def __init__(
        self,
        held: HeldTasks,
        running: RunningTasks,
        interrupt: Callable[[Attempt, Interruption], None],
    ) -> None:
        self._held, self._running, self._interrupt = held, running, interrupt
        self._written: dict[Attempt, progress.Reading | None] = {}
        self._sync_at = self._check_at = 0.0
        self._must_check = False

    def check_claims_soon(self) -> None:
        self._must_check = True

    def run_if_due(self) -> None:
        if self._must_check or monotonic() >= self._sync_at:
            self._sync_at = monotonic() + SYNC_EVERY
            self._write_progress()
            if self._must_check or monotonic() >= self._check_at:
                self._check_claims()

    def _write_progress(self) -> None:
        written = {attempt: self._written.get(attempt) for attempt in self._running.attempts()}
        readings = {
            attempt: reading
            for attempt, last in written.items()
            if (reading := attempt.progress) and reading != last
        }
        if readings:
            written |= {attempt: readings[attempt] for attempt in progress.write(readings)}
        self._written = written

    def _check_claims(self) -> None:
        # Tasks that end quickly cost no query.
        before = monotonic() - (0 if self._must_check else SYNC_EVERY)
        self._must_check = False
        attempts = [each for each in self._held.unfinished.copy() if each.claim.at <= before]
        if not attempts:
            return
        cancelled, lost = claim.cancelled_and_lost(attempts)
        self._check_at = monotonic() + _CHECK_CLAIMS_EVERY
        for attempt in cancelled:
            self._interrupt(attempt, TaskCancelled("The task was cancelled."))
        for attempt in lost:
            # An atomic task gives up its claim by succeeding.
            if attempt.outcome is HANDED_BACK:
                self._interrupt(attempt, ClaimLost("This worker no longer holds the task."))
