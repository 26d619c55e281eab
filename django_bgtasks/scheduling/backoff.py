"""Works out how long to wait: before a retry, and between polls that find nothing."""

import random

LONGEST_RETRY_DELAY = 3600.0
JITTER = 0.1


def retry_delay(first: float, failures: int) -> float:
    """Return the wait after the `failures`-th failure: doubling up to an hour, plus jitter."""
    doubled = first * 2.0 ** min(failures - 1, 64)
    return min(doubled, max(first, LONGEST_RETRY_DELAY)) * (1 + random.random() * JITTER)


class IdleSleep:
    """Gives waits that double up to a limit: 0.1 and 0.45 give 0.1, 0.2, 0.4, 0.45."""

    def __init__(self, shortest: float, longest: float) -> None:
        self.shortest = min(shortest, longest)
        self.longest = longest
        self.reset()

    def reset(self) -> None:
        self._next = self.shortest

    def next(self) -> float:
        seconds, self._next = self._next, min(self._next * 2, self.longest)
        return seconds
