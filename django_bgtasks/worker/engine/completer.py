"""Writes outcomes in batches, with the progress and the counts that go with them."""

import logging
import threading
from collections import Counter, deque
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from django_bgtasks.exceptions import ClaimLost, TaskCancelled
from django_bgtasks.store import claim, complete, progress
from django_bgtasks.store.attempt import HANDED_BACK, SUCCEEDED, Attempt, Problem
from django_bgtasks.store.stats import Tallies
from django_bgtasks.worker import logs
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop
from django_bgtasks.worker.engine.prefetch import MOST_UNRECORDED_BYTES
from django_bgtasks.worker.loop import log_throttle

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.engine import Engine

logger = logging.getLogger(__name__)

# While other tasks are running, writes are this far apart, so that each has several outcomes.
_GATHER = 0.008
# A fixed `--prefetch` counts unwritten outcomes too, so there the wait holds up the next claim.
_GATHER_IF_FIXED = 0.004
_LARGEST_BATCH = 4000
_LARGEST_BATCH_BYTES = 2_000_000
_LOCKED_DELAY = 0.05
_LOOK_AT_RUNNING_EVERY = 0.25
_CHECK_CLAIMS_EVERY = 0.75
_TALLY_EVERY = 2.0
# Tries before an outcome counts as unstorable. To MySQL, one that is too big looks like an outage.
_STRIKES = 3
_STRIKES_IF_OUTAGE = 10


class Completer(DatabaseLoop):
    """Writes the outcomes of ended tasks. It connects before the first is claimed."""

    def __init__(self, engine: "Engine") -> None:
        super().__init__()
        self.engine = engine
        self.tallies = Tallies()
        # Whether its latest step reached the database, and if that failed, since when they have.
        self.can_record = False
        self.failing_since: float | None = None
        # The bytes of the outcomes that are not yet written.
        self.backlog = 0
        self._backlog_lock = threading.Lock()
        self._gather = _GATHER if engine.window.fixed is None else _GATHER_IF_FIXED
        self._ended: deque[Attempt] = deque()
        self._is_rung = False
        # Locked or refused, and to be tried again at `_again_at`.
        self._postponed: list[Attempt] = []
        self._strikes: Counter[Attempt] = Counter()
        self._written_progress: dict[Attempt, progress.Reading | None] = {}
        self._wrote_at = self._again_at = self._look_at = self._check_at = self._tally_at = 0.0
        self._must_check = False

    def add(self, attempt: Attempt) -> None:
        if attempt.outcome is not SUCCEEDED:
            attempt.outcome_size = attempt.outcome.size
            self._add_to_backlog(attempt.outcome_size)
        self._ended.append(attempt)
        if not self._is_rung:
            self._is_rung = True
            self.wake()

    def check_claims_now(self) -> None:
        self._must_check = True
        self.wake()

    def work(self) -> float:
        self.db.ensure_connection()
        executor = self.engine.executor
        if self._ended and executor.unfinished:
            if (early := self._wrote_at + self._gather - monotonic()) > 0:
                return early
        self._is_rung = False
        if attempts := self._next_batch():
            self._wrote_at = monotonic()
            self._write(attempts)
        if self._must_check or monotonic() >= self._look_at:
            self._look_at_running()
        if self.tallies and (monotonic() >= self._tally_at or self.engine.is_ending):
            self.tallies.write()
            self._tally_at = monotonic() + _TALLY_EVERY
        if not self.can_record:
            self.can_record, self.failing_since = True, None
            self.engine.dispatcher.wake()
        if self.engine.is_ending:
            self.engine.overseer.wake()
        if self._ended:
            return 0
        return _LOCKED_DELAY if self._postponed else _LOOK_AT_RUNNING_EVERY

    def on_error(self, error: Exception) -> None:
        self.can_record, self.failing_since = False, self.failing_since or monotonic()
        super().on_error(error)
        self.engine.dispatcher.wake()

    def _add_to_backlog(self, size: int) -> None:
        with self._backlog_lock:
            self.backlog += size
            self.engine.executor.is_backlogged = self.backlog > MOST_UNRECORDED_BYTES

    def _next_batch(self) -> list[Attempt]:
        if self._postponed and monotonic() >= self._again_at:
            self._ended.extend(self._postponed)
            self._postponed = []
        attempts, size, take = [], 0, self._ended.popleft
        for _ in range(min(len(self._ended), _LARGEST_BATCH)):
            attempts.append(attempt := take())
            size += attempt.outcome_size
            if size > _LARGEST_BATCH_BYTES:
                break
        return attempts

    def _write(self, attempts: list[Attempt]) -> None:
        """Write `attempts`, or keep them for later and raise. One bad row stalls no other."""
        parts = [attempts]
        try:
            while parts:
                part = parts[-1]
                try:
                    report = complete.record(
                        [attempt for attempt in part if not attempt.is_recorded]
                    )
                except Exception as error:
                    self.disconnect()
                    # This raises if the fault is the database's, not the rows'.
                    complete.check_writable()
                    parts[-1:] = self._split(part, error)
                else:
                    self._accept(parts.pop(), report)
        finally:
            self._ended.extendleft(attempt for part in parts for attempt in reversed(part))

    def _split(self, attempts: list[Attempt], error: Exception) -> list[list[Attempt]]:
        if half := len(attempts) // 2:
            return [attempts[half:], attempts[:half]]
        [attempt] = attempts
        self._strikes[attempt] += 1
        if self._strikes[attempt] < (
            _STRIKES_IF_OUTAGE if isinstance(error, OUTAGES) else _STRIKES
        ):
            self._postpone(attempts)
        else:
            self._write_bare(attempt, error)
        return []

    def _write_bare(self, attempt: Attempt, error: Exception) -> None:
        """Leave out the result, the error and the progress, but only if that is what helps."""
        whole = attempt.outcome, attempt.progress
        problem = Problem("OutcomeRefused", "The details are in the worker's log.")
        attempt.outcome = msgspec.structs.replace(attempt.outcome, result=None, problem=problem)
        attempt.progress = None
        try:
            report = complete.record([attempt])
        except Exception:
            self.disconnect()
            (attempt.outcome, attempt.progress), self._strikes[attempt] = whole, 0
            self._postpone([attempt])
            if log_throttle.allows("refused outcome"):
                message = "The database refuses the outcome of %s #%d. The worker keeps trying."
                logger.error(message, attempt.name, attempt.id, exc_info=error)
        else:
            message = "The database refused the outcome of %s #%d, so it is stored without details."
            logger.error(message, attempt.name, attempt.id, exc_info=error)
            self._accept([attempt], report)

    def _postpone(self, attempts: list[Attempt]) -> None:
        self._postponed += attempts
        self._again_at = monotonic() + _LOCKED_DELAY

    def _accept(self, attempts: list[Attempt], report: complete.Report) -> None:
        if report.locked:
            self._postpone(report.locked)
            attempts = list(set(attempts).difference(report.locked))
        if report.lost:
            lost = ", ".join(f"{attempt.name} #{attempt.id}" for attempt in report.lost[:10])
            message = "Discarded %d outcomes, as this worker had lost their claims: %s"
            logger.warning(message, len(report.lost), lost)
        logs.report_failures(report.condemned)
        self.tallies.count(set(attempts).difference(report.lost) if report.lost else attempts)
        self.tallies.count_failures(row for row, _ in report.condemned)
        if self._strikes:
            for attempt in attempts:
                del self._strikes[attempt]
        size = sum([attempt.outcome_size for attempt in attempts]) if self.backlog else 0
        self._add_to_backlog(-size)
        self.engine.release(attempts, size)

    def _look_at_running(self) -> None:
        running = self.engine.executor.running()
        self._look_at = monotonic() + _LOOK_AT_RUNNING_EVERY
        written = {attempt: self._written_progress.get(attempt) for attempt in running}
        readings = {j: now for j in running if (now := j.progress) and now != written[j]}
        if readings:
            written |= {attempt: readings[attempt] for attempt in progress.write(readings)}
        self._written_progress = written
        if self._must_check or monotonic() >= self._check_at:
            self._check_claims()

    def _check_claims(self) -> None:
        """Learn of cancellations and lost claims. Tasks that end quickly cost no query."""
        before = monotonic() - (0 if self._must_check else _LOOK_AT_RUNNING_EVERY)
        self._must_check = False
        unfinished = self.engine.executor.unfinished.copy()
        if not (attempts := [attempt for attempt in unfinished if attempt.claim.at <= before]):
            return
        cancelled, lost = claim.standing(attempts)
        self._check_at = monotonic() + _CHECK_CLAIMS_EVERY
        interrupt = self.engine.overseer.interrupt
        for attempt in cancelled:
            interrupt(attempt, TaskCancelled("The task was cancelled."))
        for attempt in lost:
            # An atomic task gives up its claim by succeeding.
            if attempt.outcome is HANDED_BACK:
                interrupt(attempt, ClaimLost("This worker no longer holds the task."))
