"""Decides which queue to claim from next, so that each gets its share by weight."""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from django_bgtasks.scheduling.served_queues import ServedQueues
from django_bgtasks.store.claim import Position
from django_bgtasks.worker.engine.first_attempts import FirstAttemptTurns

# Weights are shared out in claims of at least this many, where there is room for them.
_SMALLEST_SHARE = 16
_MOST_EMPTY_REMEMBERED = 1000
_served = attrgetter("served")


@dataclass(eq=False, slots=True)
class QueueCursor:
    """How far a process has got in one queue."""

    queue_name: str
    weight: int
    # Tasks claimed, divided by weight. The queue with the least goes next, so none starves.
    served: float = 0.0
    # Where the next claim resumes.
    position: Position | None = None
    # When to claim from the very top again, which finds late commits and returned tasks.
    full_pass_at: float = 0.0
    # Whether tasks that may not be prefetched are at its head.
    must_pick: bool = False
    # When to look again, after it had no task of the only kind (sync or async) that had room.
    wrong_kind_until: float = 0.0
    # When to claim again after giving way to other workers' claims, and how long that pause was.
    crowded_until: float = 0.0
    crowded_pause: float = 0.0
    first_attempts: FirstAttemptTurns = field(default_factory=FirstAttemptTurns)


class QueueSelector:
    """Holds the queues that are thought to have ready tasks, and yields the next in turn first.

    A claim costs it no more with thousands of queues than with one.
    """

    def __init__(self, served: ServedQueues) -> None:
        self._served = served
        self._in_turn: list[QueueCursor] = []
        self._active: set[str] = set()
        self._empty: dict[str, QueueCursor] = {}
        self._total_weight = 0
        self._least_served = 0.0

    def __bool__(self) -> bool:
        return bool(self._in_turn)

    def __iter__(self) -> Iterator[QueueCursor]:
        return iter(self._in_turn)

    def add(self, queue_names: Iterable[str]) -> None:
        for name in queue_names:
            if name not in self._active and (weight := self._served.weight(name)):
                cursor = self._empty.pop(name, None) or QueueCursor(name, weight)
                # A queue saves up no credit while it is empty.
                cursor.served = max(cursor.served, self._least_served)
                insort(self._in_turn, cursor, key=_served)
                self._active.add(name)
                self._total_weight += weight

    def end_turn(self, cursor: QueueCursor, claimed: int, *, has_more: bool) -> None:
        """Count a claim against its queue. One with no more is skipped until it is added again."""
        self._least_served = self._in_turn[0].served
        self._in_turn.remove(cursor)
        cursor.served += claimed / cursor.weight
        if has_more:
            insort(self._in_turn, cursor, key=_served)
            return
        self._active.remove(cursor.queue_name)
        self._total_weight -= cursor.weight
        if len(self._empty) > _MOST_EMPTY_REMEMBERED:
            self._empty.clear()
        cursor.must_pick, cursor.first_attempts = False, FirstAttemptTurns()
        self._empty[cursor.queue_name] = cursor

    def share(self, cursor: QueueCursor, room: int) -> int:
        """Return how much of `room` one claim may fill, so that other queues do not wait long."""
        share = room * cursor.weight // min(self._total_weight, 8 * cursor.weight)
        return min(room, max(share, _SMALLEST_SHARE))
