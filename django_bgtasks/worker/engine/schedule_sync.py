"""Keeps the schedules in line with the task code of the process that it runs in."""

from collections.abc import Callable
from math import inf
from time import monotonic

from django_bgtasks import registry
from django_bgtasks.conf import settings
from django_bgtasks.models import Schedule
from django_bgtasks.store.schedules import declarations
from django_bgtasks.worker.database import OUTAGES, DatabaseLoop
from django_bgtasks.worker.engine.lifecycle import Lifecycle

# A review also finds schedules that a web process with other code has stored meanwhile.
_REVIEW_EVERY = 60.0
_AWAIT_OWN_ROW = 0.02
_LOCKED_DELAY = 0.25


class ScheduleSync(DatabaseLoop):
    """Stores the schedules that this process's code declares, and again during a deploy.

    It calls `on_declared` once, when none is left from earlier code and so schedules may fire.
    """

    def __init__(self, lifecycle: Lifecycle, on_declared: Callable[[], None]) -> None:
        super().__init__()
        self.has_declared = False
        self._lifecycle, self._on_declared = lifecycle, on_declared
        self.code = declarations.LocalRelease()
        self._own_id = 0
        self._running: set[int] = set()
        # When each newer release was last seen running.
        self._newer: dict[int, float] = {}
        self._review_at = -inf
        self._has_no_schedules = False

    def work(self) -> float:
        if self.has_declared and not self._lifecycle.is_claiming:
            return inf
        if self._has_no_schedules:
            if not Schedule.rows.exists():
                return self._idle()
            self._review_at = -inf
        if len(self.code.tasks) != len(registry.by_name):
            self.code, self._review_at = declarations.LocalRelease(), -inf
        running = self._running_releases()
        if running != self._running or monotonic() >= self._review_at:
            if (
                own_id := declarations.register_release(self.code, self._lifecycle.worker_id)
            ) is None:
                return _AWAIT_OWN_ROW
            if not self._review(own_id, running):
                self._has_no_schedules, self._review_at = False, -inf
                return _LOCKED_DELAY
            self._has_no_schedules = not Schedule.rows.exists()
        if self._has_no_schedules:
            return self._idle()
        is_deploying = len(running) > 1
        return min(settings.DEAD_AFTER / 5, 0.5 if is_deploying else inf)

    def on_error(self, error: Exception) -> None:
        super().on_error(error)
        if not isinstance(error, OUTAGES):
            self._let_schedules_fire()

    def _idle(self) -> float:
        """Disconnect, so that a project without schedules uses no connection for them."""
        self.disconnect()
        return settings.DEAD_AFTER

    def _running_releases(self) -> set[int]:
        """Return the running releases. A newer one still counts while it replaces a process."""
        running, now = declarations.running_releases(), monotonic()
        seen = self._newer | dict.fromkeys(running, now)
        since = now - settings.DEAD_AFTER / 3
        self._newer = {each: at for each, at in seen.items() if each > self._own_id and at > since}
        return running | self._newer.keys()

    def _review(self, own_id: int, running: set[int]) -> bool:
        """Declare and update the schedules. Return False if a locked one had to be skipped."""
        self._own_id = own_id
        lingering = [each for each in running if each > own_id]
        other_releases, are_declared = declarations.store_declared(self.code, own_id, lingering)
        is_first = not self.has_declared
        are_updated = declarations.update_outdated(self.code, other_releases, retry_broken=is_first)
        self._running, self._review_at = running | {own_id}, monotonic() + _REVIEW_EVERY
        self._let_schedules_fire()
        return are_declared and are_updated

    def _let_schedules_fire(self) -> None:
        if not self.has_declared:
            self._on_declared()
            self.has_declared = True
