"""Which queue to claim from next."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from django_bgtasks.store.claim import Position

# Weights are shared out in claims of at least this many, where there is room for them.
_SMALLEST_SHARE = 16


@dataclass(eq=False, slots=True)
class QueueCursor:
    """A queue that is thought to have ready tasks."""

    queue_name: str
    weight: int
    # Tasks claimed over weight. The queue that is furthest behind goes next, so none starves.
    served: float
    position: Position | None = None
    # When to claim from the very top again, which finds late commits and returned tasks.
    full_pass_at: float = 0.0
    needs_care: bool = False
    # When to look again for tasks of the one kind, sync or async, that there is room for.
    lopsided_at: float = 0.0


class QueueSelector:
    def __init__(self, weights: dict[str, int] | None) -> None:
        self.weights = weights
        self._turns: dict[str, QueueCursor] = {}
        self._resting: dict[str, QueueCursor] = {}
        self._clock = 0.0

    def __bool__(self) -> bool:
        return bool(self._turns)

    def serves(self, queue_name: str) -> bool:
        return self.weights is None or queue_name in self.weights

    def add(self, queue_names: Iterable[str]) -> None:
        for name in queue_names:
            if name not in self._turns and self.serves(name):
                weight = 1 if self.weights is None else self.weights[name]
                turn = self._resting.pop(name, None) or QueueCursor(name, weight, 0)
                # An empty queue saves up no credit.
                turn.served = max(turn.served, self._clock)
                self._turns[name] = turn

    def rest(self, turn: QueueCursor) -> None:
        """Skip a queue until a hint or a survey finds work in it."""
        del self._turns[turn.queue_name]
        if len(self._resting) > 1000:
            self._resting.clear()
        self._resting[turn.queue_name] = turn

    def in_order(self) -> list[QueueCursor]:
        turns = sorted(self._turns.values(), key=attrgetter("served"))
        self._clock = turns[0].served
        return turns

    def share(self, turn: QueueCursor, room: int) -> int:
        """Return how much of `room` one claim may fill, so that rivals do not wait for long."""
        weights = self.weights
        total = len(self._turns) if weights is None else sum(map(weights.__getitem__, self._turns))
        return min(room, max(room * turn.weight // min(total, 8 * turn.weight), _SMALLEST_SHARE))
