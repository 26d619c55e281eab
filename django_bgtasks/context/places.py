"""Defines what is stored of a loop (its place), and what an attempt knows of it in memory."""

from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import astuple

from django_bgtasks import codec
from django_bgtasks.context.sources import Position
from django_bgtasks.context.storage import RollbackDetector
from django_bgtasks.exceptions import Unresumable
from django_bgtasks.store.checkpoints import Entry


class Identity(NamedTuple):
    """Identifies a loop by its name and its items. Times are kept apart, as now() moves."""

    digest: str
    times: list[float]
    # If the task read the clock, it did so between these two.
    attempt_began: float
    loop_began: float

    def matches(self, earlier: "Identity") -> bool:
        """Return whether the two are equal, but for times that moved as far as the clock did."""
        least = self.attempt_began - earlier.loop_began
        most = self.loop_began - earlier.attempt_began
        return self.digest == earlier.digest and all(
            new == old or least <= new - old <= most
            for new, old in zip(self.times, earlier.times, strict=True)
        )


class Place(msgspec.Struct):
    """Holds a loop's position, and what a retry needs to decide whether it may resume there."""

    identity: Identity
    position: Position = Position()
    # It could be mistaken for another loop's place, so no loop resumes from it.
    is_ambiguous: bool = False
    # Changes when the loop starts over, which hides the steps stored for its items.
    run: str = ""
    # Its body runs a loop with the same identity, which is therefore not one after a `break`.
    nests_itself: bool = False
    # The `Scope.history` when the loop began.
    history: int = 0

    def encode(self) -> str:
        identity, position, *rest = astuple(self)
        return codec.encode([list(identity), list(position), *rest])

    @classmethod
    def decode(cls, text: str) -> Self:
        identity, position, *rest = codec.decode(text)
        return cls(Identity(*identity), Position(*position), *rest)


@dataclass(eq=False)
class LoopState:
    """Holds what this attempt knows of a loop that it has begun."""

    # The name of its row, and the group of rows that it is read with.
    name: str
    group: str
    identity: Identity
    place: Place
    has_resumed: bool
    has_duplicate: bool
    start: Position = field(default_factory=Position)
    # Only an item beyond this count is progress that resets the task's retry count.
    best: float = -1
    transaction: RollbackDetector = field(default_factory=RollbackDetector)
    # Whether the place has changed since it was last written.
    has_moved: bool = True
    # The rows of the steps and loops inside finished items, which the next write deletes.
    obsolete: set[str] = field(default_factory=set)
    precedes_checkpoint: bool = False
    # Set once the loop is assumed to have been left by `break`, and raised if it goes on.
    refusal: Unresumable | None = None

    def take_entry(self) -> Entry:
        """Return the row to write, and count the place as written."""
        self.has_moved = False
        place = copy(self.place)
        if self.transaction.saw_rollback:
            place.position = self.start  # The items since then were undone.
        return Entry(self.name, place.encode(), self.group)

    def take_obsolete(self) -> set[str]:
        obsolete, self.obsolete = self.obsolete, set()
        return obsolete
