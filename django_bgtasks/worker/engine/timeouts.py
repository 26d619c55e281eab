"""Stops the tasks that have timed out or were interrupted. It never waits for the database."""

import logging
from dataclasses import dataclass
from time import monotonic

from django_bgtasks.exceptions import Interruption, TaskTimeout
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine import force, outcomes, stacks
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle, Supervision
from django_bgtasks.worker.engine.running import Slot
from django_bgtasks.worker.loop import Loop

logger = logging.getLogger(__name__)

BUSY_TICK, IDLE_TICK = 0.05, 0.25
# How long an interrupted task gets to reach a safe point, if it has ever passed one.
_SAFE_POINT_TIMEOUT = 2.0
# A cancelled query ends within this time. Woken before that, it would leave its connection busy.
_WAKE_AFTER = 0.2
# How long a task gets for its `finally` blocks after it was forced, before it counts as stuck.
_STUCK_AFTER = 1.0


@dataclass(slots=True)
class _Interrupted:
    """A running attempt that has been told to stop, and the steps taken so far."""

    attempt: Attempt
    slot: Slot
    since: float
    forced_at: float = float("inf")
    was_woken: bool = False
    was_reported: bool = False
    has_retry_delay: bool = False

    def is_stuck(self, now: float) -> bool:
        # A thread that has left the body is sending its signals, which may well take longer.
        # A coroutine that has left it may still have a sync call under way.
        is_held_up = self.attempt.in_body or not self.slot.deadline.thread_id
        return is_held_up and now - self.forced_at > _STUCK_AFTER


class TimeoutMonitor(Loop):
    """Asks a task to stop, then forces it to, and at last has the supervisor kill the process."""

    def __init__(
        self, slots: list[Slot], lifecycle: Lifecycle, held: HeldTasks, grace: float
    ) -> None:
        super().__init__()
        self._slots, self._lifecycle, self._held, self._grace = slots, lifecycle, held, grace
        self._interrupted: dict[Attempt, _Interrupted] = {}

    def interrupt(self, attempt: Attempt, interruption: Interruption) -> None:
        """Have the attempt raise `interruption` at its next safe point, or not begin."""
        if attempt.interruption is None:
            attempt.interruption = interruption
            self.wake()

    def step(self) -> float:
        if not self._held.unfinished:
            self._interrupted = {}
            return BUSY_TICK if self._held.attempts else IDLE_TICK
        now = monotonic()
        self._find_interrupted(now)
        for each in self._interrupted.values():
            if each.forced_at > now and each.attempt.in_body:
                self._force(each, now)
            elif not each.was_woken and now - each.forced_at > _WAKE_AFTER:
                each.was_woken = True
                if each.attempt.was_forced and each.attempt.in_body:
                    force.wake(each.slot.deadline.thread_id)
            each.slot.deadline.forced_id = each.attempt.id if each.attempt.was_forced else 0
        stuck = [each for each in self._interrupted.values() if each.is_stuck(now)]
        if stuck and (supervisor := self._lifecycle.supervisor) is not None:
            self._give_up(stuck, supervisor, now)
        return BUSY_TICK

    def _find_interrupted(self, now: float) -> None:
        known, self._interrupted = self._interrupted, {}
        for slot in self._slots:
            if (attempt := slot.attempt) is None:
                continue
            if 0 < slot.deadline.at <= now and slot.deadline.task_id == attempt.id:
                self.interrupt(attempt, TaskTimeout(slot.deadline.message))
            if attempt.interruption is not None:
                self._interrupted[attempt] = known.get(attempt) or _Interrupted(attempt, slot, now)

    def _force(self, interrupted: _Interrupted, now: float) -> None:
        """Cancel a coroutine at once. Raise into a thread if it reaches no safe point in time."""
        attempt, slot, lifecycle = interrupted.attempt, interrupted.slot, self._lifecycle
        patience = _SAFE_POINT_TIMEOUT if attempt.passes_safe_points else BUSY_TICK
        if not slot.deadline.thread_id:
            _cancel_coroutine(attempt, slot)
            force.cancel_queries(slot.connections())
            # Nothing says which coroutine started a program, but all end with the process.
            if lifecycle.supervisor is not None and force.programs_since(attempt):
                lifecycle.retire(f"{attempt.name} #{attempt.id} may leave a program")
        elif now - interrupted.since < patience:
            return
        elif lifecycle.supervisor is None:
            message = "%s #%d should stop, but only run_bgtasks can force it to: %s"
            logger.warning(message, attempt.name, attempt.id, attempt.interruption)
        elif force.inject(attempt, slot.deadline.thread_id, slot.connections()):
            lifecycle.retire(f"{attempt.name} #{attempt.id} had to be forced to stop")
        interrupted.forced_at = monotonic()

    def _give_up(self, stuck: list[_Interrupted], supervisor: Supervision, now: float) -> None:
        """Retire the process, and have it killed once the other tasks end or `grace` is over."""
        for each in stuck:
            if not each.was_reported:
                each.was_reported = True
                _report(each.attempt, each.slot, supervisor)
        self._lifecycle.retire(f"{stuck[0].attempt.name} #{stuck[0].attempt.id} is stuck")
        is_overdue = now - min(each.forced_at for each in stuck) > self._grace
        must_end = is_overdue or self._held.attempts.copy() <= {each.attempt for each in stuck}
        # The supervisor kills without being asked once a deadline is `grace` past.
        cutoff = now - self._grace + _STUCK_AFTER
        if must_end or any(0 < slot.deadline.at <= cutoff for slot in self._slots):
            for each in stuck:
                _set_retry_delay(each)
        if must_end:
            supervisor.kill()


def _cancel_coroutine(attempt: Attempt, slot: Slot) -> None:
    """Cancel the attempt's coroutine, unless its body has ended by the time the loop gets to it."""

    def on_loop() -> None:
        if attempt.in_body and slot.coroutine is not None:
            attempt.was_forced = True
            slot.coroutine.cancel()

    if slot.loop is not None:
        slot.loop.call_soon_threadsafe(on_loop)


def _set_retry_delay(stuck: _Interrupted) -> None:
    """Tell the supervisor the backoff of a timed-out task that it is about to kill."""
    attempt, deadline = stuck.attempt, stuck.slot.deadline
    has_timed_out = isinstance(attempt.interruption, TaskTimeout)
    if has_timed_out and deadline.will_retry and not stuck.has_retry_delay:
        stuck.has_retry_delay = True
        deadline.retry_delay = outcomes.retry_delay(attempt)


def _report(attempt: Attempt, slot: Slot, supervisor: Supervision) -> None:
    """Tell the supervisor where a task is stuck. Log its function's line, and the innermost."""
    frames = stacks.task_frames(stacks.dump(), slot.deadline.thread_id)
    supervisor.report_stuck(attempt.id, stacks.as_traceback(frames))
    own = [each for each in frames if each.name == attempt.definition.function.__name__]
    lines = dict.fromkeys(f"{each.filename}:{each.lineno}" for each in own[:1] + frames[-1:])
    where = f" at {' > '.join(lines)}" if lines else ""
    message = "%s #%d is stuck%s, so its process will be killed. %s"
    logger.warning(message, attempt.name, attempt.id, where, attempt.interruption)
