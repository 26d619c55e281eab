"""Records the outcomes of ended attempts in batches, and counts them for the charts."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic

import msgspec

from django_bgtasks.store import complete
from django_bgtasks.store.attempt import Attempt, Problem
from django_bgtasks.store.claim import Offer
from django_bgtasks.store.stats import Tallies
from django_bgtasks.worker import logs
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle
from django_bgtasks.worker.engine.running_sync import SYNC_EVERY, RunningSync
from django_bgtasks.worker.loop import log_throttle

logger = logging.getLogger(__name__)

# While other tasks are running, writes are this far apart, so that each has several outcomes.
_WRITE_EVERY = 0.008
# A fixed `--prefetch` counts unwritten outcomes too, so there the wait holds up the next claim.
_WRITE_EVERY_IF_FIXED = 0.004
# Dependants, and the tasks that need its slot, wait until a task is recorded.
_WRITE_EVERY_IF_AWAITED = 0.001
_RETRY_DELAY = 0.05
_WRITE_STATS_EVERY = 2.0
# Tries before an outcome counts as unstorable. To MySQL, one that is too big looks like an outage.
_TRIES, _TRIES_IF_OUTAGE = 3, 10


class Completer(DatabaseLoop):
    """Writes outcomes until each is stored. It connects before the first task is claimed.

    `on_recorded` gets each batch that was written. `on_change` is called when `can_record`
    changes, and when a process that is ending has nothing left to write. `offer` is
    `Dispatcher.offer`.
    """

    def __init__(
        self,
        lifecycle: Lifecycle,
        held: HeldTasks,
        running_sync: RunningSync,
        *,
        on_recorded: Callable[[list[Attempt]], None],
        on_change: Callable[[], None],
        offer: Callable[[list[Attempt]], AbstractContextManager[Offer | None]],
    ) -> None:
        super().__init__()
        # Whether its latest step reached the database.
        self.can_record = False
        self.failing_since: float | None = None
        self._lifecycle, self._held, self._running_sync = lifecycle, held, running_sync
        self._on_recorded, self._on_change, self._offer = on_recorded, on_change, offer
        self._stats = Tallies()
        self._write_every = _WRITE_EVERY if held.window.fixed is None else _WRITE_EVERY_IF_FIXED
        # Locked or refused, and to be tried again at `_retry_at`.
        self._postponed: list[Attempt] = []
        self._refusals: Counter[Attempt] = Counter()
        self._write_at = self._retry_at = self._write_stats_at = 0.0

    @property
    def has_unwritten_stats(self) -> bool:
        return bool(self._stats)

    def check_claims_now(self) -> None:
        self._running_sync.check_claims_soon()
        self.wake()

    def work(self) -> float:
        self.db.ensure_connection()
        held = self._held
        if held.ended and held.unfinished and (early := self._write_at - monotonic()) > 0:
            return early
        if self._postponed and monotonic() >= self._retry_at:
            held.put_back(self._postponed)
            self._postponed = []
        if attempts := held.take_ended():
            least = _WRITE_EVERY_IF_AWAITED if complete.are_awaited(attempts) else self._write_every
            pause = max(least, held.window.write_pause(len(held.unfinished)))
            self._write_at = monotonic() + pause
            self._write(attempts)
        self._running_sync.run_if_due()
        is_ending = self._lifecycle.is_ending
        if self._stats and (is_ending or monotonic() >= self._write_stats_at):
            self._stats.write()
            self._write_stats_at = monotonic() + _WRITE_STATS_EVERY
        if is_ending or not self.can_record:
            self.can_record, self.failing_since = True, None
            self._on_change()
        if held.ended:
            return 0
        return _RETRY_DELAY if self._postponed else SYNC_EVERY

    def on_error(self, error: Exception) -> None:
        self.can_record, self.failing_since = False, self.failing_since or monotonic()
        super().on_error(error)
        self._on_change()

    def _write(self, attempts: list[Attempt]) -> None:
        """Write `attempts`, or put them back and raise. A refused batch is halved until it fits."""
        parts = [attempts]
        threads = self._held.window.threads - len(self._held.unfinished)
        has_room = self._lifecycle.is_claiming and len(attempts) <= threads
        try:
            while parts:
                part = parts[-1]
                try:
                    unrecorded = [each for each in part if not each.is_recorded]
                    with self._offer(unrecorded) as offer:
                        report = complete.record(unrecorded, has_room=has_room, offer=offer)
                except Exception as error:
                    self.disconnect()
                    # This raises if the fault is the database's, not the rows'.
                    complete.check_writable()
                    if half := len(part) // 2:
                        parts[-1:] = [part[half:], part[:half]]
                    else:
                        self._on_refused(parts.pop()[0], error)
                else:
                    self._on_written(parts.pop(), report)
        finally:
            self._held.put_back([attempt for part in parts for attempt in part])

    def _on_refused(self, attempt: Attempt, error: Exception) -> None:
        self._refusals[attempt] += 1
        if self._refusals[attempt] < (_TRIES_IF_OUTAGE if isinstance(error, OUTAGES) else _TRIES):
            self._postpone([attempt])
        else:
            self._write_without_details(attempt, error)

    def _write_without_details(self, attempt: Attempt, error: Exception) -> None:
        """Leave out the result, the error and the progress. Keep them if that does not help."""
        details = attempt.outcome, attempt.progress
        problem = Problem("OutcomeRefused", "The details are in the worker's log.")
        attempt.outcome = msgspec.structs.replace(attempt.outcome, result=None, problem=problem)
        attempt.progress = None
        try:
            report = complete.record([attempt])
        except Exception:
            self.disconnect()
            attempt.outcome, attempt.progress = details
            self._refusals[attempt] = 0
            self._postpone([attempt])
            if log_throttle.allows("refused outcome"):
                message = "The database refuses the outcome of %s #%d. The worker keeps trying."
                logger.error(message, attempt.name, attempt.id, exc_info=error)
        else:
            message = "The database refused the outcome of %s #%d, so it is stored without details."
            logger.error(message, attempt.name, attempt.id, exc_info=error)
            self._on_written([attempt], report)

    def _postpone(self, attempts: list[Attempt]) -> None:
        self._postponed += attempts
        self._retry_at = monotonic() + _RETRY_DELAY

    def _on_written(self, attempts: list[Attempt], report: complete.Report) -> None:
        if report.locked:
            self._postpone(report.locked)
            self._held.mark_locked(report.locked)
            attempts = list(set(attempts).difference(report.locked))
        if report.lost:
            lost = ", ".join(f"{attempt.name} #{attempt.id}" for attempt in report.lost[:10])
            message = "Discarded %d outcomes, as this worker had lost their claims: %s"
            logger.warning(message, len(report.lost), lost)
        logs.report_failures(report.new_failures, self._stats)
        self._stats.count(set(attempts).difference(report.lost) if report.lost else attempts)
        if self._refusals:
            for attempt in attempts:
                del self._refusals[attempt]
        self._held.release(attempts)
        self._on_recorded(attempts)
