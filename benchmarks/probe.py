"""A ledger in shared memory, written by task bodies and read by the trial that waits for them.

Each task has a number, and a slot of its own under that number. So a mark takes no lock and no
system call, and the figures owe nothing to any queue's own counters.
"""

import mmap
import os
from pathlib import Path
from time import monotonic

SLOTS = 4_000_000
SIZE = SLOTS * 9  # A byte that counts runs, and a double that holds the time.


def create(path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(SIZE)


def _open() -> mmap.mmap:
    if path := os.environ.get("BENCH_LEDGER"):
        # Opened as a log is. A worker that finds any other open file does not fork its processes.
        with open(path, "a+b") as file:
            return mmap.mmap(file.fileno(), SIZE)
    return mmap.mmap(-1, SIZE)  # Imported only to list the cases.


_runs = _open()
_times = memoryview(_runs)[SLOTS:].cast("d")


def mark(number: int) -> None:
    """Record that this task ran, and when."""
    _times[number] = monotonic()
    _runs[number] += 1


def first_unmarked(numbers: range) -> int | None:
    found = _runs.find(b"\0", numbers.start, numbers.stop)
    return None if found < 0 else found


def read(numbers: range) -> list[float]:
    """Return when each of these tasks ran. Raise unless each ran exactly once."""
    runs = _runs[numbers.start : numbers.stop]
    once, never = runs.count(1), runs.count(0)
    if once != len(numbers):
        repeated = len(numbers) - once - never
        raise AssertionError(
            f"Of {len(numbers):,} tasks, {never:,} never ran and {repeated:,} ran more than once."
        )
    return _times[numbers.start : numbers.stop].tolist()


def rate(times: list[float]) -> float:
    """Tasks a second, from the first mark to the last."""
    return (len(times) - 1) / (max(times) - min(times))
