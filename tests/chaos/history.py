"""The ledger of a run, put in order. It holds nothing that the queue has said of itself."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

# After a host is let back in, this long may pass before it has learnt what it lost.
RECONNECTING = 3.0
THAWING = 0.5


@dataclass(eq=False)
class Attempt:
    number: int
    attempt: int
    key: int | None
    host: str
    process: str
    pid: int
    start: float
    # If its process died first, the last sign of life from that process.
    end: float | None = None
    # None if its process died first.
    returned: bool | None = None
    # The items of its loop, each with the time at which it began.
    items: list[tuple[int, float]] = field(default_factory=list)


class History:
    def __init__(self, entries):
        self.events = defaultdict(list)
        self.attempts = defaultdict(list)
        self.last_sign = {}
        for entry in entries:
            if entry.event in ("start", "item", "end"):
                self._add(entry)
            else:
                self.events[entry.event].append(entry)
        for attempts in self.attempts.values():
            attempts.sort(key=lambda each: (each.attempt, each.start))
            for attempt in attempts:
                attempt.end = attempt.end or self.last_sign[attempt.process]

    def _add(self, entry):
        self.last_sign[entry.process] = max(entry.time, self.last_sign.get(entry.process, 0))
        attempts = self.attempts[entry.number]
        if entry.event == "start":
            origin = (entry.key, entry.host, entry.process, entry.pid)
            attempts.append(Attempt(entry.number, entry.attempt, *origin, entry.time))
            return
        mine = (entry.attempt, entry.process)
        attempt = next(each for each in reversed(attempts) if (each.attempt, each.process) == mine)
        if entry.event == "item":
            attempt.items.append((entry.item, entry.time))
        else:
            attempt.end, attempt.returned = entry.time, entry.returned

    def was_stranded(self, attempt):
        """Whether another attempt took its place because the run had cut its host off."""
        successors = [a.start for a in self.attempts[attempt.number] if a.attempt > attempt.attempt]
        return bool(successors) and any(
            each.host == attempt.host
            and each.since <= min(successors)
            and attempt.start <= each.time + RECONNECTING
            for each in self.events["cut off"]
        )

    def resumptions(self):
        """Yield each host after each new leader, with the seconds until it started a task."""
        every = [each for attempts in self.attempts.values() for each in attempts]
        for election in self.events["new leader"]:
            later = [each for each in every if each.start >= election.time]
            for host in election.hosts:
                first = min((each.start for each in later if each.host == host), default=math.inf)
                yield host, first - election.time

    def was_just_thawed(self, attempt):
        return any(
            each.host == attempt.host and abs(attempt.start - each.time) < THAWING
            for each in self.events["thawed"]
        )
