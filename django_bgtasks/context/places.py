"""A place is what is stored of a loop, so that the same loop can go on from there in a retry."""

from typing import NamedTuple, Self

import msgspec
from msgspec.structs import astuple

from django_bgtasks import codec
from django_bgtasks.context.sources import Position


class Identity(NamedTuple):
    """What a loop goes through. Its times are apart, as those made from now() move."""

    digest: str
    times: list[float]
    # The task read the clock, if it did, between these two.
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
    """A loop's position, and what a retry needs to decide whether it may use it."""

    identity: Identity
    position: Position = Position()
    # It could be mistaken for another loop's place, so no loop resumes from it.
    is_ambiguous: bool = False
    # Changes when an ambiguous loop starts over, which hides the steps stored for its items.
    run: str = ""
    # Its items run a loop with its own identity, which is thus no second loop after a `break`.
    nests_itself: bool = False

    def encode(self) -> str:
        identity, position, *rest = astuple(self)
        return codec.encode([list(identity), list(position), *rest])

    @classmethod
    def decode(cls, text: str) -> Self:
        identity, position, *rest = codec.decode(text)
        return cls(Identity(*identity), Position(*position), *rest)
