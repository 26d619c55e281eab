"""Decides how many tasks a process should hold, and when it should claim more."""

import math
from collections.abc import Collection

from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.config import Config

REFILL_BELOW = 0.6
# Under `auto`, a claim is put off until the waiting tasks would last only this many times as long.
_CLAIMS_AHEAD = 3
# Under `auto`, a claimed task that has not begun this soon is handed back.
STALE_AFTER = 0.4
# Under `auto`: seconds of work to hold, the most tasks to hold, and what counts as a slow task.
_HORIZON = 0.1
_MOST_PREFETCHED = 4000
_SLOW = 0.15
# The seconds of work to hold of tasks that would all fail if the host died while it held them.
_CAUTIOUS_HORIZON = 0.01
# A write costs as much as several short tasks, however few outcomes it has.
_LONGEST_WRITE_PAUSE = 0.05
# The most bytes of arguments to hold, besides those of the tasks that are running on threads.
HELD_BYTES = 32 * 2**20
# Past the first size of unrecorded outcomes nothing is claimed, and past the second nothing begins.
UNRECORDED_BYTES = 8 * 2**20
MOST_UNRECORDED_BYTES = 2 * UNRECORDED_BYTES


class PrefetchWindow:
    """Sizes the prefetch from the time and the bytes that the latest tasks took."""

    def __init__(self, config: Config) -> None:
        self.threads = config.threads
        self.fixed = config.prefetch if isinstance(config.prefetch, int) else None
        # The bytes of a task's arguments and its outcome together.
        self._mean_size = 0.0
        self._claim_duration = _HORIZON
        self.is_cautious = False
        self._most = _MOST_PREFETCHED
        self.reset()

    def be_cautious(self) -> None:
        """From now on hold only a moment's work, even under a fixed `--prefetch`."""
        if self.fixed is not None:
            self._most = max(self.fixed - self.threads, 0)
        self.is_cautious, self.fixed = True, None

    def reset(self) -> None:
        """Assume that tasks are slow, until they show otherwise."""
        self._mean_duration = 0.0
        # The shortest of the latest durations, so that one slow task among quick ones is ignored.
        self._quickest = 0.0
        self._seen = 0

    @property
    def prefetched(self) -> int:
        """How many tasks to hold under `auto`, beyond those that are running."""
        if not self._seen or self._mean_duration >= _SLOW:
            return 0
        horizon = _CAUTIOUS_HORIZON if self.is_cautious else _HORIZON
        enough = self.threads * horizon / max(self._mean_duration, 1e-9)
        # A few quick tasks are no proof, so the window grows with the evidence.
        return int(min(enough, 4 * self._seen, self.fitting, self._most))

    @property
    def fitting(self) -> int:
        """How many tasks like the latest can be prefetched without their outcomes piling up."""
        return int(UNRECORDED_BYTES / max(self._mean_size, 1))

    @property
    def reserve(self) -> int:
        """How many waiting tasks keep the threads busy during a claim, even during a slow one."""
        # A cautious window is so short that a wide margin would leave room only for tiny claims.
        seconds = (1 if self.is_cautious else _CLAIMS_AHEAD) * self._claim_duration
        return math.ceil(self.threads * seconds / max(self._mean_duration, 1e-9))

    def write_pause(self, unfinished: int) -> float:
        """Return how long outcomes may gather, as the tasks that wait keep the threads busy."""
        waiting = min(unfinished - self.threads, self.prefetched) if self.fixed is None else 0
        return min(max(waiting, 0) * self._mean_duration / self.threads, _LONGEST_WRITE_PAUSE)

    def is_overfull(self, waiting: int) -> bool:
        """Whether tasks have turned so slow that most of those waiting will go stale."""
        return self.fixed is None and waiting * self._quickest / self.threads > 2 * STALE_AFTER

    def observe_claim(self, seconds: float) -> None:
        self._claim_duration += 0.3 * (seconds - self._claim_duration)

    def observe(
        self, attempts: Collection[Attempt], argument_bytes: int = 0, outcome_bytes: int = 0
    ) -> None:
        """Learn from recorded attempts. Those that were handed back have no duration."""
        if durations := [attempt.duration for attempt in attempts if attempt.duration]:
            mean_size = argument_bytes / len(attempts) + outcome_bytes / len(durations)
            mean = sum(durations) / len(durations)
            weight = max(0.2, len(durations) / (len(durations) + min(self._seen, 200)))
            self._mean_duration += weight * (mean - self._mean_duration)
            self._mean_size += weight * (mean_size - self._mean_size)
            self._seen += len(durations)
            self._quickest = min(durations)


def refill_threshold(size: int) -> int:
    """Claim again only when fewer than this many are held: with 32, when 19 are left."""
    return math.ceil(REFILL_BELOW * size)
