"""Finds the queues that have ready tasks, and claims from them while there is room."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from django_bgtasks.conf import settings
from django_bgtasks.db import notify
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store import claim, complete, next_due, workers
from django_bgtasks.store.attempt import Attempt, Suspect
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop
from django_bgtasks.worker.engine.capacity import Pick, Take, Wait, plan_claim
from django_bgtasks.worker.engine.claimer import RESCAN_EVERY, Claimer
from django_bgtasks.worker.engine.executor import Executor
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle, ProcessLimits
from django_bgtasks.worker.engine.queue_selector import QueueCursor, QueueSelector
from django_bgtasks.worker.engine.suspects import Suspects

logger = logging.getLogger(__name__)

_BURST_POLL = 0.01
# With nothing running, a step that is under way is likely to find nothing, and is worth awaiting.
_OFFER_TIMEOUT = 0.005
# Another claim may have locked the next suspect for a moment, and a new process costs far more.
_LOOKS_FOR_A_SUSPECT = 5
# A scan visits every queue. While there is work, it is followed by ten times as long without one.
_SCAN_PAUSE_PER_QUEUE = 0.000_1


class Dispatcher(DatabaseLoop):
    """Claims tasks while the process has room for them and can record their outcomes.

    Given a `suspect`, it claims only that one and the suspects near it.
    """

    def __init__(
        self,
        config: Config,
        lifecycle: Lifecycle,
        held: HeldTasks,
        executor: Executor,
        *,
        can_record: Callable[[], bool],
        awaits_schedules: Callable[[], bool],
        suspect: Suspect | None,
    ) -> None:
        super().__init__()
        self.failing_since: float | None = None
        self._config, self._lifecycle = config, lifecycle
        self._held, self._executor = held, executor
        self._can_record, self._awaits_schedules = can_record, awaits_schedules
        self._suspect, self._looks_left = suspect, _LOOKS_FOR_A_SUSPECT
        self._limits = ProcessLimits(config, lifecycle, held, is_isolated=suspect is not None)
        self._suspects = Suspects(held, lifecycle.supervisor)
        self._claimer = Claimer(lifecycle, held, executor, self._limits, self._suspects)
        self._served = config.served_queues()
        self._queues = QueueSelector(self._served)
        self._hints: deque[str] = deque(maxlen=1000)
        # Whether the latest news of ready tasks came from a hint, not from a scan.
        self._is_hinted = False
        self._lacks_room = False
        self._idle = IdleSleep(settings.IDLE_SLEEP, settings.MAX_IDLE_SLEEP)
        self._scan_at = self._busy_scan_at = self._claimed_at = 0.0
        self._reconcile_at = monotonic() + settings.DEAD_AFTER
        # Held for a step or an offer, so that neither overlooks a claim that the other is making.
        self._claiming = threading.Lock()

    def hint(self, topic: str) -> None:
        """Note that a queue, or any queue, may have ready tasks."""
        if topic == notify.ANY_QUEUE or topic in self._served:
            self._hints.append(topic)
            self.wake()

    def on_recorded(self) -> None:
        if self._lacks_room or self._suspects.running_id is not None:
            self.wake()

    @contextmanager
    def offer(self, ended: list[Attempt]) -> Iterator[claim.Offer | None]:
        """Let the completer claim the successors of `ended`, if they would overtake nothing."""
        if not (complete.may_hand_on(ended) and self._reserve(ended)):
            yield None
            return
        try:
            queue_name = ended[0].claim.queue_name
            yield claim.Offer(queue_name, self._lifecycle.worker_id, self._executor.submit)
        except Exception:
            # The claim may have committed, with only its reply lost.
            self._reconcile_at = self._scan_at = 0
            self.wake()
            raise
        finally:
            self._claiming.release()

    def step(self) -> float:
        with self._claiming:
            seconds = super().step()
        self.failing_since = None
        return seconds

    def work(self) -> float:
        if not self._can_record():
            # If the server is out of connections, the completer needs this one more.
            self.disconnect()
            return RESCAN_EVERY
        if monotonic() >= self._reconcile_at:
            self._reconcile()
        self._limits.check()
        if not self._lifecycle.is_claiming:
            return settings.DEAD_AFTER
        if self._suspect is not None:
            return self._claim_suspect(self._suspect)
        self._update_queues()
        if not self._queues:
            return self._end_burst() if self._config.burst else self._scan_at - monotonic()
        now = monotonic()
        cursor = next((each for each in self._queues if each.crowded_until <= now), None)
        if cursor is None:
            return min(each.crowded_until for each in self._queues) - now
        # Set before the load is read, so that no outcome is recorded unnoticed in between.
        self._lacks_room = True
        self._lacks_room = not self._claim_next(cursor)
        return RESCAN_EVERY if self._lacks_room else 0

    def on_error(self, error: Exception) -> None:
        self.failing_since = self.failing_since or monotonic()
        super().on_error(error)
        self._reconcile_at = self._scan_at = 0

    def _reserve(self, ended: list[Attempt]) -> bool:
        """Take the lock on claiming, if there is room for successors and no other queue waits."""
        if not self._claiming.acquire(timeout=0 if self._held.unfinished else _OFFER_TIMEOUT):
            return False
        count, queue_name = len(ended), ended[0].claim.queue_name
        is_reserved = False
        try:
            self._limits.check()
            is_reserved = (
                self._lifecycle.is_claiming
                and self._suspect is None
                and all(cursor.queue_name == queue_name for cursor in self._queues)
                and set(self._hints.copy()) <= {queue_name}
                and self._limits.allow(count) == count
                and len(self._held.unfinished) + count <= self._config.threads
            )
        finally:
            if not is_reserved:
                self._claiming.release()
        return is_reserved

    def _claim_next(self, cursor: QueueCursor) -> bool:
        """Plan one claim and make it. Return False if there is no room for one."""
        load = self._claimer.load()
        plan = plan_claim(load, self._config, self._held.window, must_pick=cursor.must_pick)
        if isinstance(plan, Pick) and plan.is_one_kind:
            now = monotonic()
            cursor = next((each for each in self._queues if each.wrong_kind_until <= now), cursor)
            plan = plan if cursor.wrong_kind_until <= now else Wait(load.unfinished)
        if isinstance(plan, Wait):
            return self._held.watch_for_room(plan.below)
        self._claim(cursor, plan)
        return True

    def _claim(self, cursor: QueueCursor, plan: Take | Pick) -> None:
        claimed_before = self._held.total_claimed
        if isinstance(plan, Take):
            count = self._queues.share(cursor, plan.size)
            has_more = self._claimer.take(cursor, count, skips_if_crowded=plan.skips_if_crowded)
        else:
            has_more = self._claimer.pick(cursor, plan)
        claimed = self._held.total_claimed - claimed_before
        self._queues.end_turn(cursor, claimed, has_more=has_more)
        if claimed:
            self._idle.reset()
            self._claimed_at = monotonic()
            # Without notifications, only a scan finds what has come in the meantime.
            pause = min(RESCAN_EVERY, settings.IDLE_SLEEP) if self._queues or self._is_hinted else 0
            self._scan_at = min(self._scan_at, self._claimed_at + pause)

    def _claim_suspect(self, last: Suspect) -> float:
        """Claim a suspect only when the last is recorded, so that a crash has one task to blame."""
        self._lacks_room = True
        if not self._held.attempts:
            if suspect := self._claimer.take_suspect(near=last):
                self._suspect, self._looks_left = suspect, _LOOKS_FOR_A_SUSPECT
            elif self._looks_left > 1:
                self._looks_left -= 1
                return _BURST_POLL
            else:
                self._lifecycle.finish()
        return RESCAN_EVERY

    def _update_queues(self) -> None:
        topics = dict.fromkeys(self._hints.popleft() for _ in range(len(self._hints)))
        self._queues.add(topic for topic in topics if topic != notify.ANY_QUEUE)
        self._is_hinted |= bool(topics)
        # The next suspect may be waiting in any queue.
        if self._suspects.forget_recorded() or notify.ANY_QUEUE in topics:
            self._scan_at = 0
        if monotonic() >= max(self._scan_at, self._busy_scan_at if self._queues else 0):
            self._scan_queues()

    def _scan_queues(self) -> bool:
        """Ask the database which queues have ready tasks. Return whether any has."""
        began = monotonic()
        is_paused = claim.ready_queues()
        ready = [name for name in is_paused if not is_paused[name] and name in self._served]
        self._queues.add(ready)
        self._is_hinted &= not ready
        if any(is_paused.values()):
            self._executor.hand_back(lambda each: is_paused.get(each.claim.queue_name, False))
        if not ready and began - self._claimed_at > settings.IDLE_SLEEP / 2:
            # The tasks after a lull may be nothing like those before it.
            self._held.window.reset()
        self._busy_scan_at = monotonic() + len(is_paused) * _SCAN_PAUSE_PER_QUEUE
        self._scan_at = monotonic() + self._idle.next()
        return bool(ready)

    def _end_burst(self) -> float:
        """Drain if nothing is left to do."""
        # In the order in which housekeeping moves a task, so that none slips between two checks.
        if not (
            self._held.attempts
            or self._awaits_schedules()
            or not next_due.read().is_clear
            or workers.vanished()
            or not next_due.read().is_clear
            or self._scan_queues()
        ):
            self._lifecycle.drain()
        return _BURST_POLL

    def _reconcile(self) -> None:
        """A claim can commit while its reply is lost, which leaves tasks that nobody runs."""
        if count := self._claimer.hand_back_undelivered():
            logger.warning("Handed back %d tasks whose claim was lost on its way here.", count)
        self._reconcile_at = monotonic() + settings.DEAD_AFTER
