"""Describes a sleep or a wait for a value, from its call until it is stored."""

from typing import NamedTuple

from django_bgtasks.status import WaitingFor


class WaitRequest(NamedTuple):
    """Describes one call of `sleep()` or `wait_for()`."""

    # The name of the checkpoint that will hold its result.
    step: str
    kind: WaitingFor
    name: str
    # None waits for ever.
    seconds: float | None
    # `time.time()` at the call, as the wait is stored only with the attempt's outcome.
    called_at: float

    @property
    def activity(self) -> str:
        verb = "sleeps in" if self.kind == WaitingFor.SLEEP else "waits for"
        return f"{verb} {self.name!r}"
