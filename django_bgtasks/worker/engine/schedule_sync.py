"""Keeps the schedules in line with the task code of the process that it runs in."""

from collections.abc import Callable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from django_bgtasks import registry
from django_bgtasks.conf import settings
from django_bgtasks.models import Schedule
from django_bgtasks.store.schedules import releases
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.engine import Engine

# Finds what a web process with other code has stored meanwhile.
_REVIEW_EVERY = 60.0
_AWAIT_OWN_ROW = 0.02
_LOCKED_DELAY = 0.25


class ScheduleSync(DatabaseLoop):
    """`on_declared` is told once that the schedules may fire: none is left from earlier code."""

    def __init__(self, engine: "Engine", on_declared: Callable[[], None]) -> None:
        super().__init__()
        self.engine, self.on_declared = engine, on_declared
        self.code = releases.Code()
        self._own_id = 0
        self._running: set[int] = set()
        # When each newer release was last seen running.
        self._newer: dict[int, float] = {}
        self._review_at = -inf
        self._is_needless = False
        engine.is_declaring = True

    def work(self) -> float:
        if not (self.engine.is_claiming or self.engine.is_declaring):
            return inf
        if self._is_needless:
            if not Schedule.rows.exists():
                return self._rest()
            self._review_at = -inf
        if len(self.code.tasks) != len(registry.by_name):
            self.code, self._review_at = releases.Code(), -inf
        running = self._count_running()
        if running != self._running or monotonic() >= self._review_at:
            if (own_id := releases.enlist(self.code, self.engine.worker_id)) is None:
                return _AWAIT_OWN_ROW
            if not self._review(own_id, running):
                self._is_needless, self._review_at = False, -inf
                return _LOCKED_DELAY
            self._is_needless = not Schedule.rows.exists()
        if self._is_needless:
            return self._rest()
        is_deploying = len(running) > 1
        return min(settings.DEAD_AFTER / 5, 0.5 if is_deploying else inf)

    def on_error(self, error: Exception) -> None:
        super().on_error(error)
        if not isinstance(error, OUTAGES):
            self._let_schedules_fire()

    def _rest(self) -> float:
        """A project without schedules pays for no connection."""
        self.disconnect()
        return settings.DEAD_AFTER

    def _count_running(self) -> set[int]:
        """A newer release that is only replacing a process must not lose its say meanwhile."""
        running, now = releases.running(), monotonic()
        seen = self._newer | dict.fromkeys(running, now)
        since = now - settings.DEAD_AFTER / 3
        self._newer = {each: at for each, at in seen.items() if each > self._own_id and at > since}
        return running | self._newer.keys()

    def _review(self, own_id: int, running: set[int]) -> bool:
        """Return False if a locked schedule was passed over. The others do not wait for it."""
        self._own_id = own_id
        lingering = [each for each in running if each > own_id]
        rivals, are_declared = releases.declare(self.code, own_id, lingering)
        is_first = self.engine.is_declaring
        are_updated = releases.update_outdated(self.code, rivals, retry_broken=is_first)
        self._running, self._review_at = running | {own_id}, monotonic() + _REVIEW_EVERY
        self._let_schedules_fire()
        return are_declared and are_updated

    def _let_schedules_fire(self) -> None:
        if self.engine.is_declaring:
            self.on_declared()
            self.engine.is_declaring = False
