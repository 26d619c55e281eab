"""The places where tasks run, and what a process shares about them with its supervisor."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawArray
from time import monotonic
from typing import Any

from django_bgtasks.scheduling import backoff
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine import verdicts

# Stands in for a `backoff` function that could not be called before its process was killed.
_USUAL_BACKOFF = 30.0
# Well above the number of ended tasks at which a process stops claiming.
_MOST_UNRECORDED = 16_000


class Deadline(ctypes.Structure):
    """When a task must end, and how to record its timeout if its process has to be killed."""

    _fields_ = [
        # On the monotonic clock, which all processes of a host share. 0 for none.
        ("at", ctypes.c_double),
        ("task_id", ctypes.c_int64),
        ("timeout", ctypes.c_double),
        ("retries", ctypes.c_int64),
        ("retry_delay", ctypes.c_double),
        # The id again, once the timeout has been raised into that very task.
        ("forced_id", ctypes.c_int64),
    ]


class Deadlines:
    """What a process writes for its supervisor to read: its deadlines, and how it stands.

    It is in shared memory, which can be read while a task holds the GIL and after a crash.
    """

    def __init__(self, count: int, *, shared: bool) -> None:
        def array(kind: Any, length: int) -> Any:
            return RawArray(kind, length) if shared else (kind * length)()

        self.cells = array(Deadline, count)
        # The ids of the tasks that have begun and are not yet recorded, and otherwise zeros.
        self.begun_ids = array(ctypes.c_int64, count + _MOST_UNRECORDED)
        self._flags = array(ctypes.c_bool, 1)

    @property
    def is_stalled(self) -> bool:
        """Whether the database keeps the process from recording outcomes or claiming tasks."""
        return bool(self._flags[0])

    @is_stalled.setter
    def is_stalled(self, value: bool) -> None:
        self._flags[0] = value

    def overdue(self, by: float = 0.0) -> Iterator[Deadline]:
        cutoff = monotonic() - by
        return (cell for cell in self.cells if 0 < cell.at <= cutoff)


class BegunTasks:
    """Keeps `Deadlines.begun_ids`, so that a crash counts only against tasks that had begun."""

    def __init__(self, deadlines: Deadlines) -> None:
        self._ids = deadlines.begun_ids
        self._free = deque(range(len(self._ids)))

    def add(self, attempt: Attempt) -> bool:
        """Note that the attempt begins. Return False if there is no room, and so it must not."""
        try:
            index = attempt.begun_index = self._free.pop()
        except IndexError:
            return False
        self._ids[index] = attempt.id
        return True

    def remove(self, attempts: Iterable[Attempt]) -> None:
        ids = self._ids
        indexes = [attempt.begun_index for attempt in attempts if attempt.begun_index is not None]
        for index in indexes:
            ids[index] = 0
        self._free.extend(indexes)


def timeout_message(timeout: float) -> str:
    return f"The attempt took longer than its timeout of {timeout:g} s."


@dataclass(eq=False, slots=True)
class Slot:
    """A thread, or room for one coroutine."""

    deadline: Deadline
    attempt: Attempt | None = None
    # Where the attempt runs: a thread with its connections, or an asyncio task with its `Seat`.
    thread_id: int | None = None
    holder: Any = None
    task: Any = None
    is_timed: bool = False

    def set_deadline(self, attempt: Attempt, timeout: float) -> None:
        deadline = self.deadline
        deadline.task_id = attempt.id
        deadline.timeout = timeout
        deadline.retries = verdicts.retries(attempt)
        # A `backoff` function is for failed attempts, so the overseer calls it before a kill.
        given = attempt.definition.resolved.backoff
        first = _USUAL_BACKOFF if callable(given) else given
        deadline.retry_delay = backoff.retry_delay(first, attempt.failures + 1)
        deadline.at = monotonic() + timeout
        self.is_timed = True
