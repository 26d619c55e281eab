"""Watches the tasks that a process holds. It never waits for the database."""

import logging
import sys
import traceback
from time import monotonic
from typing import TYPE_CHECKING

from django_bgtasks.exceptions import Interruption, TaskTimeout
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine import coroutines, force, verdicts
from django_bgtasks.worker.engine.prefetch import STALE_AFTER
from django_bgtasks.worker.engine.slots import Slot, timeout_message
from django_bgtasks.worker.loop import Loop

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.engine import Engine

logger = logging.getLogger(__name__)

_BUSY_TICK = 0.05
_IDLE_TICK = 0.25
# How long an interrupted task gets to reach a safe point, if it has ever passed one.
_COURTESY = 2.0
# How long after that, with time for its `finally` blocks, it counts as stuck.
_STUCK_AFTER = 1.0
# How long a stopping worker waits for a claim that is under way.
_CLAIM_PATIENCE = 2.0


class TimeoutMonitor(Loop):
    def __init__(self, engine: "Engine") -> None:
        super().__init__()
        self.engine, self.executor = engine, engine.executor
        self._interrupted_at: dict[Attempt, float] = {}
        self._forced_at: dict[Attempt, float] = {}
        self._reported: set[Attempt] = set()
        self._delayed: set[Attempt] = set()
        self._empty_since: float | None = None

    def interrupt(self, attempt: Attempt, interruption: Interruption) -> None:
        if attempt.interruption is None:
            attempt.interruption = interruption
            self.wake()

    def step(self) -> float:
        now = monotonic()
        self.engine.deadlines.is_stalled = self.engine.is_stalled
        if self.executor.unfinished:
            self._hand_back(now)
            self._enforce(now)
            self._give_up_on_stuck(now)
        if self.engine.is_ending:
            self._finish(now)
        return _BUSY_TICK if self.engine.held or not self.engine.is_claiming else _IDLE_TICK

    def _hand_back(self, now: float) -> None:
        executor = self.executor
        if executor.is_draining:
            executor.hand_back(lambda attempt: True)
            return
        window = self.engine.window
        stale = now - STALE_AFTER if window.fixed is None else float("-inf")
        if window.is_overfull(len(executor.unfinished) - len(executor.slots)):
            stale = now

        def is_unwanted(attempt: Attempt) -> bool:
            return attempt.claim.at < stale or attempt.interruption is not None

        suspects = set(filter(is_unwanted, executor.unfinished.copy()))
        if suspects.difference(executor.running()):
            window.reset()
            executor.hand_back(is_unwanted)

    def _enforce(self, now: float) -> None:
        interrupted = {}
        for slot in self.executor.slots:
            if (attempt := slot.attempt) is None:
                continue
            deadline = slot.deadline
            if 0 < deadline.at <= now and deadline.task_id == attempt.id:
                self.interrupt(attempt, TaskTimeout(timeout_message(deadline.timeout)))
            if attempt.interruption is not None:
                since = interrupted[attempt] = self._interrupted_at.get(attempt, now)
                self._escalate(slot, attempt, now - since)
                deadline.forced_id = attempt.id if attempt.was_forced else 0
        self._interrupted_at = interrupted
        self._forced_at = {
            attempt: at for attempt, at in self._forced_at.items() if attempt in interrupted
        }

    def _give_up_on_stuck(self, now: float) -> None:
        stuck = [attempt for attempt, at in self._forced_at.items() if now - at > _STUCK_AFTER]
        if not stuck or self.engine.supervisor is None:
            return
        for slot in self.executor.slots:
            if (
                (attempt := slot.attempt) in stuck
                and attempt is not None
                and attempt not in self._reported
            ):
                self._reported.add(attempt)
                message = "%s #%d is stuck%s, so its process will be killed. %s"
                logger.warning(
                    message, attempt.name, attempt.id, _whereabouts(slot), attempt.interruption
                )
        self.engine.retire(f"{stuck[0].name} #{stuck[0].id} is stuck", hand_back=True)
        grace = self.engine.config.grace
        is_overdue = now - min(self._forced_at.values()) > grace
        must_end = is_overdue or self.engine.held.copy().issubset(stuck)
        # The supervisor needs no asking once a deadline is `grace` past.
        if must_end or any(self.engine.deadlines.overdue(by=grace - _STUCK_AFTER)):
            self._set_retry_delays(stuck)
        if must_end:
            self.engine.supervisor.abandon()

    def _set_retry_delays(self, stuck: list[Attempt]) -> None:
        """Leave the supervisor the backoff of each timed-out task that it is about to kill."""
        for slot in self.executor.slots:
            if (
                (attempt := slot.attempt) is not None
                and attempt in stuck
                and attempt not in self._delayed
            ):
                self._delayed.add(attempt)
                if (
                    isinstance(attempt.interruption, TaskTimeout)
                    and attempt.failures < slot.deadline.retries
                ):
                    slot.deadline.retry_delay = verdicts.retry_delay(attempt)

    def _escalate(self, slot: Slot, attempt: Attempt, waited: float) -> None:
        if attempt in self._forced_at or not attempt.in_body:
            return
        if slot.thread_id is None:
            coroutines.cancel(attempt, slot)
            force.cancel_queries(slot.holder.connections)
            # There is no telling which coroutine started a program, but all end with the process.
            if self.engine.supervisor is not None and force.programs_since(attempt):
                self.engine.retire(
                    f"{attempt.name} #{attempt.id} may leave a program", hand_back=True
                )
        elif waited < (_COURTESY if attempt.passes_safe_points else _BUSY_TICK):
            return
        elif self.engine.supervisor is None:
            message = "%s #%d should stop, but only run_bgtasks can force it to: %s"
            logger.warning(message, attempt.name, attempt.id, attempt.interruption)
        elif force.inject(attempt, slot.thread_id, slot.holder.connections):
            self.engine.retire(
                f"{attempt.name} #{attempt.id} had to be forced to stop", hand_back=True
            )
        self._forced_at[attempt] = monotonic()

    def _finish(self, now: float) -> None:
        self._empty_since = self._empty_since or now
        is_writing = self.engine.dispatcher.query is not None or self.engine.recorder.tallies
        if is_writing and now - self._empty_since < _CLAIM_PATIENCE:
            return
        if not self.engine.held:
            self.executor.close()
            self.stop()


def _whereabouts(slot: Slot) -> str:
    """Name the line of the task's own function that a stuck thread is in, and the innermost."""
    if (attempt := slot.attempt) is None or (
        frame := sys._current_frames().get(slot.thread_id or 0)
    ) is None:
        return ""
    frames = traceback.extract_stack(frame)
    own = [each for each in frames if each.name == attempt.definition.function.__name__]
    lines = dict.fromkeys(f"{each.filename}:{each.lineno}" for each in [*own[:1], frames[-1]])
    return f" at {' > '.join(lines)}"
