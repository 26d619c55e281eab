"""Claims tasks in batches, when there is room for them."""

import logging
from collections import deque
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from django_bgtasks import registry
from django_bgtasks.conf import settings
from django_bgtasks.db import notify
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store import agenda, claim, workers
from django_bgtasks.store.attempt import HANDED_BACK
from django_bgtasks.worker.database import DatabaseLoop
from django_bgtasks.worker.engine.capacity import CapacityFilter
from django_bgtasks.worker.engine.prefetch import HELD_BYTES, UNRECORDED_BYTES, refill_threshold
from django_bgtasks.worker.engine.queue_selector import QueueCursor, QueueSelector

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.engine import Engine

logger = logging.getLogger(__name__)

_LARGE_CLAIM = 32
_LARGEST_CLAIM = 2000
# How often a busy worker looks for other queues, and claims from the very top of its own.
_LOOK_AROUND_EVERY = 0.25
# With room for only sync or only async tasks, look past this many of the other kind.
_LOOK_PAST = 100
# Stop claiming when the recorder is this far behind.
_MOST_UNRECORDED = 4000


class Dispatcher(DatabaseLoop):
    """Claims tasks while the process has room for them and can record their outcomes."""

    def __init__(self, engine: "Engine") -> None:
        super().__init__()
        self.engine, self.executor, self.window = engine, engine.executor, engine.window
        self.config = engine.config
        self.rota = QueueSelector(self.config.queues)
        # Whether the recorder's progress is worth a wake-up.
        self.lacks_room = False
        self.failing_since: float | None = None
        self._hints: deque[str] = deque(maxlen=1000)
        self._idle = IdleSleep(settings.IDLE_SLEEP, settings.MAX_IDLE_SLEEP)
        self._last_suspect_id: int | None = None
        self._survey_at = self._claimed_at = 0.0
        self._survey_every = _LOOK_AROUND_EVERY
        self._audit_at = monotonic() + settings.DEAD_AFTER

    def hint(self, topic: str) -> None:
        if topic == notify.ANY_QUEUE or self.rota.serves(topic):
            self._hints.append(topic)
            self.wake()

    def step(self) -> float:
        seconds = super().step()
        self.failing_since = None
        return seconds

    def work(self) -> float:
        if not self.engine.recorder.can_record:
            # If the server is out of connections, the recorder needs this one more.
            self.disconnect()
            return _LOOK_AROUND_EVERY
        if monotonic() >= self._audit_at:
            self._audit()
        if not self.engine.may_claim():
            return settings.DEAD_AFTER
        if self.engine.only is not None:
            return self._claim_suspect(*self.engine.only)
        while self._hints:
            if (topic := self._hints.popleft()) == notify.ANY_QUEUE:
                self._survey_at = 0
            else:
                self.rota.add([topic])
        if monotonic() >= self._survey_at:
            self._survey()
        if not self.rota:
            return self._end_burst() if self.config.burst else self._survey_at - monotonic()
        self.lacks_room = True
        if not self._claim_next():
            return _LOOK_AROUND_EVERY
        self.lacks_room = False
        return 0

    def on_error(self, error: Exception) -> None:
        self.failing_since = self.failing_since or monotonic()
        super().on_error(error)
        self._audit_at = self._survey_at = 0

    def _claim_next(self) -> bool:
        """Claim for the queue whose turn it is. Without room, ask to be woken and return False."""
        executor, config = self.executor, self.config
        held, unfinished = len(self.engine.held), len(executor.unfinished)
        coroutines = executor.async_count
        free_threads = config.threads - (unfinished - coroutines)
        has_async = _has_async_tasks()
        free_coroutines = config.async_tasks - coroutines if has_async else 0
        if held - unfinished > _MOST_UNRECORDED or self.engine.recorder.backlog > UNRECORDED_BYTES:
            return False
        if (free_bytes := self.engine.free_bytes) <= 0:
            # Only a free thread gets a task now, and a task that has ended must be recorded first.
            free_threads, free_coroutines = free_threads - (held - unfinished), 0
        turns = self.rota.in_order()
        may_prefetch = free_bytes >= HELD_BYTES / 4 and not turns[0].needs_care
        most = _LARGEST_CLAIM

        if (size := self.window.fixed) is not None:
            if held >= refill_threshold(size):
                return False
            most = size - held
            if may_prefetch and unfinished < refill_threshold(fitting := self.window.fitting):
                return self._claim(turns[0], min(most, fitting - unfinished))
        elif may_prefetch and (prefetched := self.window.prefetched):
            size = config.threads + prefetched + (config.async_tasks if coroutines else 0)
            if unfinished < (threshold := max(refill_threshold(size), size - prefetched)):
                room = min(size - unfinished, most)
                return self._claim(turns[0], room, gives_way=room >= _LARGE_CLAIM)
            return self._await_fewer_than(threshold)

        # From here on, take only what can begin at once.
        free = min(free_threads, free_coroutines) if has_async else free_threads
        if free > 0 and not turns[0].needs_care:
            return self._claim(turns[0], min(free, most))
        if free <= 0:
            now = monotonic()
            turns = [turn for turn in turns if turn.lopsided_at <= now]
        if not turns or max(free_threads, free_coroutines) <= 0:
            return self._await_fewer_than(unfinished)
        return self._pick(turns[0], max(free_threads, 0), max(free_coroutines, 0), most)

    def _await_fewer_than(self, count: int) -> bool:
        self.executor.wake_below = count
        # A task that ended just now rang no bell.
        return len(self.executor.unfinished) < count

    def _claim(self, turn: QueueCursor, room: int, *, gives_way: bool = False) -> bool:
        began = monotonic()
        limit = self.engine.allow(self.rota.share(turn, room))
        after = turn.position if began < turn.full_pass_at else None
        byte_limit = self._byte_limit()
        attempts, turn.needs_care = self._take(
            turn, limit, byte_limit, after=after, gives_way=gives_way
        )
        if after is None:
            turn.full_pass_at = monotonic() + _pause_after(began)
        is_full = (
            len(attempts) == limit or sum([attempt.size for attempt in attempts]) >= byte_limit
        )
        turn.position = (attempts[-1].claim_order, attempts[-1].id) if is_full else None
        if not (is_full or after or turn.needs_care):
            self._rest(turn, found_work=bool(attempts))
        return True

    def _pick(self, turn: QueueCursor, threads: int, coroutines: int, most: int) -> bool:
        may_run_suspect = partial(self.engine.may_run_suspect, turn.queue_name)
        picker = CapacityFilter(threads, coroutines, self.engine.allow(most), may_run_suspect)
        is_lopsided = not threads or (not coroutines and _has_async_tasks())
        limit = threads + coroutines + (_LOOK_PAST if is_lopsided else 0)
        margin = self.executor.start_margin
        attempts, turn.needs_care = self._take(
            turn, limit, self._byte_limit(), choose=picker, start_margin=margin
        )
        self.executor.start_margin = max(margin * 0.99, 0.025)
        turn.position = None
        if picker.seen == picker.suspects + len(attempts) < limit:
            self._rest(turn, found_work=bool(attempts))
        elif not attempts and not picker.suspects:
            turn.lopsided_at = monotonic() + _LOOK_AROUND_EVERY
            if not is_lopsided:
                self._rest(turn, found_work=False)
        return True

    def _claim_suspect(self, queue_name: str, first_id: int) -> float:
        """Claim one when the last is recorded, so that a crash has only one task to blame."""
        self.lacks_room = True
        if not self.engine.held:
            turn, near = (
                QueueCursor(queue_name, weight=1, served=0),
                self._last_suspect_id or first_id,
            )
            attempts, _ = self._take(turn, 1, 1, suspects_near=near, choose=list, start_margin=1.0)
            if attempts:
                self._last_suspect_id = attempts[0].id
            else:
                self.engine.finish()
        return _LOOK_AROUND_EVERY

    def _byte_limit(self) -> int:
        """With no bytes free, a claim takes one task."""
        return min(max(self.engine.free_bytes, 1), claim.LARGEST_CLAIM_BYTES)

    def _take(self, turn: QueueCursor, limit: int, byte_limit: int, **details: Any) -> claim.Batch:
        request = claim.Request(
            queue_name=turn.queue_name,
            limit=limit,
            byte_limit=byte_limit,
            worker_id=self.engine.worker_id,
            skips_suspects=self.engine.skips_suspects,
            **details,
        )
        batch = claim.claim(request)
        if batch.attempts:
            self.engine.accept(batch.attempts)
            turn.served += len(batch.attempts) / turn.weight
            self._idle.reset()
            self._claimed_at = monotonic()
            self._survey_at = min(self._survey_at, monotonic() + self._survey_every)
        return batch

    def _rest(self, turn: QueueCursor, *, found_work: bool) -> None:
        self.rota.rest(turn)
        turn.needs_care = False
        if found_work and not self.rota:
            self._survey_at = 0

    def _survey(self) -> bool:
        """Put the queues that have ready tasks on the rota. Return whether any has."""
        began = monotonic()
        is_paused = claim.ready_queues()
        ready = [name for name in is_paused if not is_paused[name] and self.rota.serves(name)]
        self.rota.add(ready)
        if any(is_paused.values()):
            self.executor.hand_back(lambda attempt: is_paused.get(attempt.claim.queue_name, False))
        if not ready and began - self._claimed_at > settings.IDLE_SLEEP / 2:
            # What comes after a lull may be nothing like what came before it.
            self.window.reset()
        self._survey_every = _pause_after(began)
        self._survey_at = monotonic() + self._idle.next()
        return bool(ready)

    def _end_burst(self) -> float:
        # In the order in which housekeeping moves a task, so that none slips between two looks.
        if not (
            self.engine.held
            or self.engine.is_declaring
            or not agenda.read().is_clear
            or workers.vanished()
            or not agenda.read().is_clear
            or self._survey()
        ):
            self.engine.drain()
        return 0.01

    def _audit(self) -> None:
        """Hand back what the database says this worker runs, but it never received."""
        mine = [(attempt.id, attempt.claim.token) for attempt in self.engine.held.copy()]
        count, _, _ = workers.release(self.engine.worker_id, lambda row: HANDED_BACK, keep=mine)
        if count:
            logger.warning("Handed back %d tasks whose claim was lost on its way here.", count)
        self._audit_at = monotonic() + settings.DEAD_AFTER


def _has_async_tasks() -> bool:
    # Asked anew each time, and of a copy, as any thread may import a task at any time.
    return any(each.is_async for each in registry.by_name.copy().values())


def _pause_after(began: float) -> float:
    """Dead index entries can make a look around slow. It gets a tenth of the time at most."""
    return max(_LOOK_AROUND_EVERY, 10 * (monotonic() - began))
