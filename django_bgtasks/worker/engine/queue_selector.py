"""Decides which queue to claim from next, so that each gets its share by weight."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from django_bgtasks.store.claim import Position

# Weights are shared out in claims of at least this many, where there is room for them.
_SMALLEST_SHARE = 16
_MOST_EMPTY_REMEMBERED = 1000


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


class QueueSelector:
    """Holds the queues that are thought to have ready tasks. It is false if there are none."""

    def __init__(self, weights: dict[str, int] | None) -> None:
        self._weights = weights
        self._active: dict[str, QueueCursor] = {}
        self._empty: dict[str, QueueCursor] = {}
        self._least_served = 0.0

    def __bool__(self) -> bool:
        return bool(self._active)

    def serves(self, queue_name: str) -> bool:
        return self._weights is None or queue_name in self._weights

    def add(self, queue_names: Iterable[str]) -> None:
        for name in queue_names:
            if name not in self._active and self.serves(name):
                weight = 1 if self._weights is None else self._weights[name]
                cursor = self._empty.pop(name, None) or QueueCursor(name, weight)
                # A queue saves up no credit while it is empty.
                cursor.served = max(cursor.served, self._least_served)
                self._active[name] = cursor

    def mark_empty(self, cursor: QueueCursor) -> None:
        """Skip a queue until it is added again."""
        del self._active[cursor.queue_name]
        if len(self._empty) > _MOST_EMPTY_REMEMBERED:
            self._empty.clear()
        cursor.must_pick = False
        self._empty[cursor.queue_name] = cursor

    def in_order(self) -> list[QueueCursor]:
        cursors = sorted(self._active.values(), key=attrgetter("served"))
        self._least_served = cursors[0].served
        return cursors

    def share(self, cursor: QueueCursor, room: int) -> int:
        """Return how much of `room` one claim may fill, so that other queues do not wait long."""
        total = sum(each.weight for each in self._active.values())
        share = room * cursor.weight // min(total, 8 * cursor.weight)
        return min(room, max(share, _SMALLEST_SHARE))
