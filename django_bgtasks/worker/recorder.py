"""Writes outcomes in batches, with the progress and the counts that go with them."""

import logging
import threading
from collections import Counter, deque
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from django_bgtasks.exceptions import ClaimLost, TaskCancelled
from django_bgtasks.job import HANDED_BACK, SUCCEEDED, Job, Problem
from django_bgtasks.store import claims, outcomes, progress
from django_bgtasks.store.tallies import Tallies
from django_bgtasks.worker import logs
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop
from django_bgtasks.worker.loop import news
from django_bgtasks.worker.window import MOST_UNRECORDED_BYTES

if TYPE_CHECKING:
    from django_bgtasks.worker.engine import Engine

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


class Recorder(DatabaseLoop):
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
        self._ended: deque[Job] = deque()
        self._is_rung = False
        # Locked or refused, and to be tried again at `_again_at`.
        self._postponed: list[Job] = []
        self._strikes: Counter[Job] = Counter()
        self._written_progress: dict[Job, progress.Reading | None] = {}
        self._wrote_at = self._again_at = self._look_at = self._check_at = self._tally_at = 0.0
        self._must_check = False

    def add(self, job: Job) -> None:
        if job.outcome is not SUCCEEDED:
            job.outcome_size = job.outcome.size
            self._add_to_backlog(job.outcome_size)
        self._ended.append(job)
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
        if jobs := self._next_batch():
            self._wrote_at = monotonic()
            self._write(jobs)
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

    def _next_batch(self) -> list[Job]:
        if self._postponed and monotonic() >= self._again_at:
            self._ended.extend(self._postponed)
            self._postponed = []
        jobs, size, take = [], 0, self._ended.popleft
        for _ in range(min(len(self._ended), _LARGEST_BATCH)):
            jobs.append(job := take())
            size += job.outcome_size
            if size > _LARGEST_BATCH_BYTES:
                break
        return jobs

    def _write(self, jobs: list[Job]) -> None:
        """Write `jobs`, or keep them for later and raise. One bad row stalls no other."""
        parts = [jobs]
        try:
            while parts:
                part = parts[-1]
                try:
                    report = outcomes.record([job for job in part if not job.is_recorded])
                except Exception as error:
                    self.disconnect()
                    # This raises if the fault is the database's, not the rows'.
                    outcomes.check_writable()
                    parts[-1:] = self._split(part, error)
                else:
                    self._accept(parts.pop(), report)
        finally:
            self._ended.extendleft(job for part in parts for job in reversed(part))

    def _split(self, jobs: list[Job], error: Exception) -> list[list[Job]]:
        if half := len(jobs) // 2:
            return [jobs[half:], jobs[:half]]
        [job] = jobs
        self._strikes[job] += 1
        if self._strikes[job] < (_STRIKES_IF_OUTAGE if isinstance(error, OUTAGES) else _STRIKES):
            self._postpone(jobs)
        else:
            self._write_bare(job, error)
        return []

    def _write_bare(self, job: Job, error: Exception) -> None:
        """Leave out the result, the error and the progress, but only if that is what helps."""
        whole = job.outcome, job.progress
        problem = Problem("OutcomeRefused", "The details are in the worker's log.")
        job.outcome = msgspec.structs.replace(job.outcome, result=None, problem=problem)
        job.progress = None
        try:
            report = outcomes.record([job])
        except Exception:
            self.disconnect()
            (job.outcome, job.progress), self._strikes[job] = whole, 0
            self._postpone([job])
            if news.is_fresh("refused outcome"):
                message = "The database refuses the outcome of %s #%d. The worker keeps trying."
                logger.error(message, job.name, job.id, exc_info=error)
        else:
            message = "The database refused the outcome of %s #%d, so it is stored without details."
            logger.error(message, job.name, job.id, exc_info=error)
            self._accept([job], report)

    def _postpone(self, jobs: list[Job]) -> None:
        self._postponed += jobs
        self._again_at = monotonic() + _LOCKED_DELAY

    def _accept(self, jobs: list[Job], report: outcomes.Report) -> None:
        if report.locked:
            self._postpone(report.locked)
            jobs = list(set(jobs).difference(report.locked))
        if report.lost:
            lost = ", ".join(f"{job.name} #{job.id}" for job in report.lost[:10])
            message = "Discarded %d outcomes, as this worker had lost their claims: %s"
            logger.warning(message, len(report.lost), lost)
        logs.report_failures(report.condemned)
        self.tallies.count(set(jobs).difference(report.lost) if report.lost else jobs)
        self.tallies.count_failures(row for row, _ in report.condemned)
        if self._strikes:
            for job in jobs:
                del self._strikes[job]
        size = sum([job.outcome_size for job in jobs]) if self.backlog else 0
        self._add_to_backlog(-size)
        self.engine.release(jobs, size)

    def _look_at_running(self) -> None:
        running = self.engine.executor.running()
        self._look_at = monotonic() + _LOOK_AT_RUNNING_EVERY
        written = {job: self._written_progress.get(job) for job in running}
        readings = {j: now for j in running if (now := j.progress) and now != written[j]}
        if readings:
            written |= {job: readings[job] for job in progress.write(readings)}
        self._written_progress = written
        if self._must_check or monotonic() >= self._check_at:
            self._check_claims()

    def _check_claims(self) -> None:
        """Learn of cancellations and lost claims. Tasks that end quickly cost no query."""
        before = monotonic() - (0 if self._must_check else _LOOK_AT_RUNNING_EVERY)
        self._must_check = False
        unfinished = self.engine.executor.unfinished.copy()
        if not (jobs := [job for job in unfinished if job.claim.at <= before]):
            return
        cancelled, lost = claims.standing(jobs)
        self._check_at = monotonic() + _CHECK_CLAIMS_EVERY
        interrupt = self.engine.overseer.interrupt
        for job in cancelled:
            interrupt(job, TaskCancelled("The task was cancelled."))
        for job in lost:
            # An atomic task gives up its claim by succeeding.
            if job.outcome is HANDED_BACK:
                interrupt(job, ClaimLost("This worker no longer holds the task."))
