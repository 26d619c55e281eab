"""Does the queue's background work, which needs no task code and is safe on every host at once."""

import logging
import random
from collections.abc import Callable
from time import monotonic

from django_bgtasks.conf import settings
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store import due, next_due, prune, stats, waits
from django_bgtasks.store.blocking import admission, dependencies, limits, turns
from django_bgtasks.store.schedules import ticks
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop
from django_bgtasks.worker.loop import log_throttle
from django_bgtasks.worker.supervisor.reaper import Reaper

logger = logging.getLogger(__name__)

# The steps that move tasks along, by their field in `NextDue`. Each handles one batch, and returns
# how many rows it moved.
HOUSEKEEPING_STEPS: dict[str, Callable[[], int]] = {
    "expiry": due.cancel_expired,
    "scheduled": due.release_due,
    "waits": waits.end_due,
    "messages": waits.deliver,
    "dependencies": dependencies.check,
    "limits": admission.admit,
    "schedules": ticks.fire_due,
}
_PRUNE_EVERY = 30.0


class Housekeeper(DatabaseLoop):
    """Runs each housekeeping step when it is due. The reaper runs on its thread and connection."""

    def __init__(self, reaper: Reaper) -> None:
        super().__init__()
        self._reaper = reaper
        self._steps = HOUSEKEEPING_STEPS | {"silent_worker": reaper.remove_dead_workers}
        del self._steps["schedules"]
        # The pause before trying again what is due but cannot be done, as for a locked row.
        self._blocked_sleep = IdleSleep(0.005, min(settings.MAX_IDLE_SLEEP, 0.25))
        self._prune_at = 0.0

    def enable_schedules(self) -> None:
        """Start firing schedules. Until they are synced, a removed one would fire once more."""
        self._steps = self._steps | HOUSEKEEPING_STEPS
        self.wake()

    def work(self) -> float:
        self._reaper.release_exited()
        steps, due_in, read_at = self._steps, next_due.read()._asdict(), monotonic()
        moved = sum(_run_step(step) for name, step in steps.items() if due_in[name] <= 0)
        self._reaper.release_orphans()
        if monotonic() >= self._prune_at:
            _run_step(self._prune)
        if moved:
            self._blocked_sleep.reset()
            return 0
        pauses = [due_in[name] - (monotonic() - read_at) for name in steps if due_in[name] > 0]
        if len(pauses) < len(steps) or self._reaper.has_exited_workers:
            pauses.append(self._blocked_sleep.next())
        else:
            self._blocked_sleep.reset()
        return min(*pauses, self._prune_at - monotonic(), settings.MAX_IDLE_SLEEP)

    def _prune(self) -> int:
        began = monotonic()
        self._prune_at = began + _PRUNE_EVERY * random.uniform(0.8, 1.2)
        _, has_more = prune.prune()
        if stats.merge() or has_more:
            self._prune_at = monotonic()
            if not self.db.features.has_select_for_update:
                # Pause for as long as that took, to leave SQLite's one lock free half of the time.
                self._prune_at += self._prune_at - began
        else:
            limits.forget_old_starts()
            turns.forget_empty_lines()
            # A 0.1 worker may have left a reminder in a state that `next_due` does not see.
            dependencies.check()
        return 0


def _run_step(step: Callable[[], int]) -> int:
    """Run one step, and log its error so that it stops no other. Only an outage is raised."""
    try:
        return step()
    except OUTAGES:
        raise
    except Exception as error:
        if log_throttle.allows((step, type(error))):
            logger.exception("Housekeeping failed in %s.", step.__qualname__)
        return 0
