"""Tracks the attempts that a process holds, from their claim until their outcome is recorded."""

import threading
from collections import deque
from collections.abc import Callable, Collection

from django_bgtasks.store.attempt import SUCCEEDED, Attempt
from django_bgtasks.worker.engine.prefetch import MOST_UNRECORDED_BYTES, PrefetchWindow

_LARGEST_BATCH = 4000
_LARGEST_BATCH_BYTES = 2_000_000
# Attempts with a locked row have an allowance of their own. Beyond it they count like the rest.
_MOST_LOCKED = 16_000
_MOST_LOCKED_BYTES = 64 * 2**20


class HeldTasks:
    """The attempts that a process has claimed and not yet recorded, and the bytes that they take.

    The dispatcher calls `add`, the executor `end`, and the completer `take_ended` and `release`.
    """

    def __init__(
        self, window: PrefetchWindow, on_ended: Callable[[], None], on_room: Callable[[], None]
    ) -> None:
        self.attempts: set[Attempt] = set()
        # Those that are waiting to begin, or running.
        self.unfinished: set[Attempt] = set()
        # Those whose outcome is waiting for the completer.
        self.ended: deque[Attempt] = deque()
        self.total_claimed = 0
        self.argument_bytes = self.outcome_bytes = 0
        # Whether outcomes take so much memory that no task may begin.
        self.is_backlogged = False
        self.window = window
        self._on_ended, self._on_room = on_ended, on_room
        self._has_called_on_ended = False
        self._room_below = 0
        self._locked: set[Attempt] = set()
        self._locked_bytes = 0
        self._counting = threading.Lock()

    @property
    def count(self) -> int:
        """The number that counts against the bounds on claiming, so without the locked ones."""
        return len(self.attempts) - len(self._locked)

    def add(self, attempts: list[Attempt]) -> None:
        self._count_bytes(sum([attempt.size for attempt in attempts]), 0)
        self.attempts.update(attempts)
        self.unfinished.update(attempts)
        self.total_claimed += len(attempts)

    def end(self, attempt: Attempt) -> None:
        """Queue an attempt for the completer. Its outcome is final."""
        if attempt.outcome is not SUCCEEDED:
            attempt.outcome_size = attempt.outcome.size
            self._count_bytes(0, attempt.outcome_size)
        self.unfinished.discard(attempt)
        self.ended.append(attempt)
        if not self._has_called_on_ended:
            self._has_called_on_ended = True
            self._on_ended()
        if self._room_below and len(self.unfinished) < self._room_below:
            self._room_below = 0
            self._on_room()

    def watch_for_room(self, below: int) -> bool:
        """Call `on_room` once fewer than `below` are unfinished. Return whether that is so now."""
        self._room_below = below
        return len(self.unfinished) < below

    def take_ended(self) -> list[Attempt]:
        """Return the next batch of attempts to record."""
        self._has_called_on_ended = False
        count, take = min(len(self.ended), _LARGEST_BATCH), self.ended.popleft
        if self.outcome_bytes + self._locked_bytes <= _LARGEST_BATCH_BYTES:
            return [take() for _ in range(count)]
        batch: list[Attempt] = []
        size = 0
        while len(batch) < count and size <= _LARGEST_BATCH_BYTES:
            batch.append(attempt := take())
            size += attempt.outcome_size
        return batch

    def put_back(self, attempts: list[Attempt]) -> None:
        """Queue attempts again that could not be recorded."""
        self.ended.extend(attempts)

    def mark_locked(self, attempts: list[Attempt]) -> None:
        """Stop counting attempts whose rows a caller has locked, so that other work goes on."""
        for attempt in set(attempts) - self._locked:
            locked_bytes = self._locked_bytes + attempt.size + attempt.outcome_size
            if len(self._locked) < _MOST_LOCKED and locked_bytes <= _MOST_LOCKED_BYTES:
                self._locked.add(attempt)
                self._locked_bytes = locked_bytes
                self._count_bytes(-attempt.size, -attempt.outcome_size)

    def release(self, attempts: Collection[Attempt]) -> None:
        """Forget attempts whose outcomes are recorded."""
        counted = attempts
        if self._locked and (unlocked := self._locked.intersection(attempts)):
            self._locked -= unlocked
            self._locked_bytes -= sum(each.size + each.outcome_size for each in unlocked)
            counted = set(attempts) - unlocked
        arguments = sum([attempt.size for attempt in counted])
        outcomes = sum([attempt.outcome_size for attempt in counted]) if self.outcome_bytes else 0
        self._count_bytes(-arguments, -outcomes)
        self.attempts.difference_update(attempts)
        self.window.observe(counted, arguments, outcomes)

    def _count_bytes(self, arguments: int, outcomes: int) -> None:
        with self._counting:
            self.argument_bytes += arguments
            self.outcome_bytes += outcomes
            self.is_backlogged = self.outcome_bytes > MOST_UNRECORDED_BYTES
