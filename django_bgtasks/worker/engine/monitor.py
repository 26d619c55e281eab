"""Looks after the engine as a whole. It never waits for the database."""

from collections.abc import Callable, Collection
from time import monotonic

from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine.executor import Executor
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle
from django_bgtasks.worker.engine.prefetch import STALE_AFTER
from django_bgtasks.worker.engine.shared_state import SharedState
from django_bgtasks.worker.engine.timeouts import BUSY_TICK, IDLE_TICK
from django_bgtasks.worker.loop import Loop

# One dropped connection is routine, and is replaced well within this time.
_STALLED_AFTER = 2.0
# How long a stopping worker waits for a claim or a write that is under way.
_WRITE_TIMEOUT = 2.0
# If the host dies, every task that it holds and that may not start twice fails. So none waits long.
_CAUTIOUS_TICK, _CAUTIOUS_STALE_AFTER = 0.02, 0.05


class EngineMonitor(Loop):
    """Hands back tasks that wait too long, reports stalls, and closes the executor at the end."""

    def __init__(
        self,
        shared: SharedState,
        lifecycle: Lifecycle,
        held: HeldTasks,
        executor: Executor,
        *,
        failing_since: Callable[[], list[float | None]],
        is_writing: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._shared, self._lifecycle = shared, lifecycle
        self._held, self._executor = held, executor
        self._failing_since, self._is_writing = failing_since, is_writing
        self._ending_since: float | None = None

    def step(self) -> float:
        now, lifecycle = monotonic(), self._lifecycle
        failing_for = [now - since for since in self._failing_since() if since is not None]
        self._shared.set_stalled(max(failing_for, default=0) > _STALLED_AFTER)
        self.check_caution(self._held.unfinished.copy())
        if self._held.unfinished and lifecycle.is_draining:
            self._executor.hand_back(lambda attempt: True)
        elif self._held.unfinished:
            self._hand_back_stale(now)
        if lifecycle.is_ending:
            self._close_when_quiet(now)
        if self._held.window.is_cautious:
            begun = (each for each in self._held.attempts.copy() if each.begun_index is not None)
            self._shared.set_must_finish(any(map(_starts_only_once, begun)))
            return _CAUTIOUS_TICK if self._held.attempts else BUSY_TICK
        return BUSY_TICK if self._held.attempts or not lifecycle.is_claiming else IDLE_TICK

    def check_caution(self, attempts: Collection[Attempt]) -> None:
        """Hold little from now on, if one of these is prefetched although it fails on a crash."""
        if self._held.window.is_cautious:
            return
        if any(map(_starts_only_once, [each for each in attempts if each.terms])):
            self._held.window.be_cautious()
            self.wake()

    def _hand_back_stale(self, now: float) -> None:
        """Hand back the waiting tasks that are interrupted, or that others could begin sooner."""
        window, running = self._held.window, self._executor.running
        stale = now - STALE_AFTER if window.fixed is None else float("-inf")
        if window.is_cautious:
            stale = now - _CAUTIOUS_STALE_AFTER
        if window.is_overfull(len(self._held.unfinished) - len(running.slots)):
            stale = now

        def is_unwanted(attempt: Attempt) -> bool:
            return attempt.claim.at < stale or attempt.interruption is not None

        if set(filter(is_unwanted, self._held.unfinished.copy())).difference(running.attempts()):
            window.reset()
            self._executor.hand_back(is_unwanted)

    def _close_when_quiet(self, now: float) -> None:
        self._ending_since = self._ending_since or now
        if self._is_writing() and now - self._ending_since < _WRITE_TIMEOUT:
            return
        # A claim that was under way may have brought more.
        if not self._held.attempts:
            self._executor.close()
            self.stop()


def _starts_only_once(attempt: Attempt) -> bool:
    """Return whether it is of a Celery task without `acks_late`."""
    return attempt.stored.fail_on_crash and attempt.stored.message is not None
