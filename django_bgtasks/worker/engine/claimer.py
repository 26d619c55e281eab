"""Makes the claims that the dispatcher has planned, and gives their tasks to the executor."""

from collections.abc import Callable
from functools import partial
from time import monotonic

from django_bgtasks import registry
from django_bgtasks.store import claim, workers
from django_bgtasks.store.attempt import HANDED_BACK, Attempt, Suspect
from django_bgtasks.store.claim import LARGEST_CLAIM_BYTES, Candidate, Position
from django_bgtasks.worker.engine.capacity import CapacityFilter, Load, Pick
from django_bgtasks.worker.engine.executor import Executor
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle, ProcessLimits
from django_bgtasks.worker.engine.prefetch import HELD_BYTES
from django_bgtasks.worker.engine.queue_selector import QueueCursor
from django_bgtasks.worker.engine.suspects import Suspects

# How often a busy worker looks for other queues, and claims from the very top of its own.
RESCAN_EVERY = 0.25
# With room for only sync or only async tasks, look past this many of the other kind.
_LOOK_PAST = 100
_LEAST_CROWDED_PAUSE, _MOST_CROWDED_PAUSE, _CROWDED_PAUSE_PER_TASK = 0.02, 1.0, 0.000_1


class Claimer:
    """Claims from one queue at a time, and moves that queue's cursor."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        held: HeldTasks,
        executor: Executor,
        limits: ProcessLimits,
        suspects: Suspects,
    ) -> None:
        self._lifecycle, self._held, self._executor = lifecycle, held, executor
        self._limits, self._suspects = limits, suspects
        self._known_tasks, self._knows_async_tasks = 0, False

    def load(self) -> Load:
        held = self._held
        if len(registry.by_name) != self._known_tasks:
            # Any thread may import a task at any time, so this reads a copy.
            known = registry.by_name.copy()
            self._known_tasks = len(known)
            self._knows_async_tasks = any(each.is_async for each in known.values())
        return Load(
            held=held.count,
            unfinished=len(held.unfinished),
            coroutines=self._executor.async_count,
            free_bytes=self._free_bytes(),
            outcome_bytes=held.outcome_bytes,
            knows_async_tasks=self._knows_async_tasks,
        )

    def take(self, cursor: QueueCursor, count: int, *, skips_if_crowded: bool) -> bool:
        """Claim the queue's next `count` tasks. Return whether it may have more."""
        began = monotonic()
        limit, byte_limit = self._limits.allow(count), self._byte_limit()
        if cursor.first_attempts.after is not None:
            self._claim(cursor, limit, byte_limit)
            return True
        after = cursor.position if began < cursor.full_pass_at else None
        attempts = self._claim(
            cursor, limit, byte_limit, after=after, skips_if_crowded=skips_if_crowded
        )
        if cursor.crowded_pause:
            return True
        if after is None:
            cursor.full_pass_at = monotonic() + pause_after_scan(began)
        is_full = len(attempts) == limit or sum([each.size for each in attempts]) >= byte_limit
        cursor.position = (attempts[-1].claim_order, attempts[-1].id) if is_full else None
        return is_full or after is not None or cursor.must_pick

    def pick(self, cursor: QueueCursor, pick: Pick) -> bool:
        """Claim the tasks that can begin at once. Return whether the queue may have more."""
        admit = partial(self._suspects.admit, cursor.queue_name)
        choose = CapacityFilter(pick._replace(most=self._limits.allow(pick.most)), admit)
        limit = pick.threads + pick.coroutines + (_LOOK_PAST if pick.is_one_kind else 0)
        margin = self._executor.running.next_start_margin()
        takes_first_attempts = cursor.first_attempts.after is not None
        attempts = self._claim(
            cursor,
            limit,
            self._byte_limit(),
            choose=choose,
            only_async=not pick.threads if pick.is_one_kind else None,
            start_margin=margin,
        )
        if takes_first_attempts:
            return True
        cursor.position = None
        handled = len(attempts) + choose.refused_suspects
        if handled == choose.seen < limit:
            return False
        if not handled:
            cursor.wrong_kind_until = monotonic() + RESCAN_EVERY
        return bool(handled) or pick.is_one_kind

    def take_suspect(self, near: Suspect) -> Suspect | None:
        """Claim one suspect, this or one near it, for an isolated process."""
        cursor = QueueCursor(near.queue_name, weight=1)
        attempts = self._claim(
            cursor, 1, 1, suspects_near=near.task_id, choose=list, start_margin=1.0
        )
        return Suspect(near.queue_name, attempts[0].id) if attempts else None

    def hand_back_undelivered(self) -> int:
        """Hand back the tasks that run in this worker's name but never reached it. Count them."""
        received = [(attempt.id, attempt.claim.token) for attempt in self._held.attempts.copy()]
        count, _ = workers.release(
            self._lifecycle.worker_id, lambda row: HANDED_BACK, keep=received
        )
        return count

    def _free_bytes(self) -> int:
        """Each thread may run a task of any size, so those do not count."""
        return HELD_BYTES - self._held.argument_bytes + self._executor.running.bytes_on_threads

    def _byte_limit(self) -> int:
        """With no bytes free, a claim takes one task."""
        return min(max(self._free_bytes(), 1), LARGEST_CLAIM_BYTES)

    def _claim(
        self,
        cursor: QueueCursor,
        limit: int,
        byte_limit: int,
        *,
        after: Position | None = None,
        skips_if_crowded: bool = False,
        suspects_near: int | None = None,
        choose: Callable[[list[Candidate]], list[Candidate]] | None = None,
        only_async: bool | None = None,
        start_margin: float = 0.0,
    ) -> list[Attempt]:
        request = claim.Request(
            queue_name=cursor.queue_name,
            limit=limit,
            byte_limit=byte_limit,
            worker_id=self._lifecycle.worker_id,
            skips_suspects=self._suspects.are_skipped,
            after=after,
            first_attempts_after=cursor.first_attempts.after,
            skips_if_crowded=skips_if_crowded,
            suspects_near=suspects_near,
            choose=choose,
            only_async=only_async,
            start_margin=start_margin,
        )
        began = monotonic()
        attempts, cursor.must_pick, was_crowded = claim.claim(request)
        cursor.crowded_pause = _crowded_pause(cursor, limit) if was_crowded else 0.0
        cursor.crowded_until = monotonic() + cursor.crowded_pause
        if attempts:
            self._held.window.observe_claim(monotonic() - began)
            self._executor.submit(attempts)
            cursor.first_attempts.note(attempts)
        elif request.first_attempts_after is not None and (choose or not cursor.must_pick):
            cursor.first_attempts.pause(pause_after_scan(began))
        return attempts


def _crowded_pause(cursor: QueueCursor, limit: int) -> float:
    """Wait while the claims of others end, and ever longer if the server stays busy with them."""
    pause = max(_LEAST_CROWDED_PAUSE, limit * _CROWDED_PAUSE_PER_TASK, 3 * cursor.crowded_pause)
    return min(pause, _MOST_CROWDED_PAUSE)


def pause_after_scan(began: float) -> float:
    """Dead index entries can make a scan slow, so scans get a tenth of the time at most."""
    return max(RESCAN_EVERY, 10 * (monotonic() - began))
