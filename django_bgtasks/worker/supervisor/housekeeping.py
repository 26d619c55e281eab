"""The work that needs no task code, and is safe on every host at once."""

import logging
import random
from collections.abc import Callable
from time import monotonic

from django_bgtasks.conf import settings
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store import agenda, due, prune, stats
from django_bgtasks.store.blocking import admission, dependencies, limits
from django_bgtasks.store.schedules import ticks
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop
from django_bgtasks.worker.loop import log_throttle
from django_bgtasks.worker.supervisor.heartbeat import Heartbeat
from django_bgtasks.worker.supervisor.reaper import Reaper

logger = logging.getLogger(__name__)

# For each item of the agenda: do one batch, and return how many rows that moved.
CHORES: dict[str, Callable[[], int]] = {
    "expiry": due.cancel_expired,
    "scheduled": due.release_due,
    "dependencies": dependencies.check,
    "limits": admission.admit,
    "schedules": ticks.fire_due,
}
_TIDY_EVERY = 30.0


class Housekeeper(DatabaseLoop):
    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__()
        self.reaper = Reaper(heartbeat)
        self.chores = CHORES | {"silent_worker": self.reaper.bury_silent}
        del self.chores["schedules"]
        # For what is due but cannot be done yet, such as a row that someone has locked.
        self._blocked = IdleSleep(0.005, min(settings.MAX_IDLE_SLEEP, 0.25))
        self._tidy_at = 0.0

    def fire_schedules(self) -> None:
        """Not before the code has declared its own, or one that it dropped would fire once more."""
        self.chores = self.chores | CHORES
        self.wake()

    def work(self) -> float:
        self.reaper.settle_departed()
        due_in = agenda.read()._asdict()
        read_at = monotonic()
        moved = sum(self._do(self.chores[name]) for name in self.chores if due_in[name] <= 0)
        self.reaper.sweep()
        if monotonic() >= self._tidy_at:
            self._do(self._tidy)
        if moved:
            self._blocked.reset()
            return 0
        waits = [due_in[name] - (monotonic() - read_at) for name in self.chores if due_in[name] > 0]
        if len(waits) < len(self.chores) or self.reaper.departed:
            waits.append(self._blocked.next())
        else:
            self._blocked.reset()
        return min(*waits, self._tidy_at - monotonic(), settings.MAX_IDLE_SLEEP)

    def _tidy(self) -> int:
        began = monotonic()
        self._tidy_at = began + _TIDY_EVERY * random.uniform(0.8, 1.2)
        _, has_more = prune.prune()
        if stats.merge() or has_more:
            # Half of the time at most, which leaves SQLite's one lock free for the rest.
            self._tidy_at = monotonic() + (monotonic() - began)
        else:
            limits.forget_old_starts()
        return 0

    def _do(self, chore: Callable[[], int]) -> int:
        """A fault in one chore stops no other."""
        try:
            return chore()
        except OUTAGES:
            raise
        except Exception as error:
            if log_throttle.allows((chore, type(error))):
                logger.exception("Housekeeping failed in %s.", chore.__qualname__)
            return 0
