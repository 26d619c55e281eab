"""Keeps retries, which hold their old places in a queue, from shutting out the tasks behind."""

from time import monotonic

from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.claim import Position

_TURNS = 3


class FirstAttemptTurns:
    """Follows a claim that ends on a retry with a few that take only tasks never tried."""

    def __init__(self) -> None:
        self._left = 0
        # It is kept from one round of turns to the next, so that each retry is passed only once.
        self._position: Position | None = None
        self._paused_until = 0.0
        self._paused_order: int | None = None

    @property
    def after(self) -> Position | None:
        """Where the next claim should look for first attempts. None if it should take any task."""
        return self._position if self._left else None

    def note(self, attempts: list[Attempt]) -> None:
        """Learn from a claim that took `attempts`, which is not empty."""
        last = attempts[-1]
        position = last.claim_order, last.id
        if self._left:
            self._left, self._position = self._left - 1, position
        elif last.number > 1 and not self._is_paused(last.claim_order):
            self._left = _TURNS
            kept = self._position
            if kept is None or kept[0] != last.claim_order or kept < position:
                self._position = position

    def pause(self, seconds: float) -> None:
        """Give up for a while, as there are no first attempts of that priority."""
        self._paused_order = self._position[0] if self._position else None
        self._left, self._position, self._paused_until = 0, None, monotonic() + seconds

    def _is_paused(self, claim_order: int) -> bool:
        return claim_order == self._paused_order and monotonic() < self._paused_until
