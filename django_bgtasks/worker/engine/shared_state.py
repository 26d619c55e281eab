"""Defines the memory that a process shares with its supervisor. It imports no model."""

import ctypes
import mmap
from collections.abc import Iterator
from time import monotonic

import msgspec

from django_bgtasks.store.attempt import Outcome, Problem, storable

# Well above the number of ended tasks, locked ones included, at which a process stops claiming.
_MOST_UNRECORDED = 32_000
_CLAIMS_REMEMBERED = 4096
_OUTCOME_BYTES = 1024
# An outcome is kept whole if its result is no longer than this.
LONGEST_KEPT_RESULT = _OUTCOME_BYTES - 100


class Deadline(ctypes.Structure):
    """When a task must end, and how to record its timeout if its process has to be killed."""

    _fields_ = [
        # On the monotonic clock, which all processes of a host share. 0 means no deadline.
        ("at", ctypes.c_double),
        ("task_id", ctypes.c_int64),
        ("timeout", ctypes.c_double),
        ("attempt", ctypes.c_int64),
        ("failures", ctypes.c_int64),
        ("will_retry", ctypes.c_bool),
        ("retry_delay", ctypes.c_double),
        # Equals `task_id` once the timeout has been raised inside that task.
        ("forced_id", ctypes.c_int64),
        # 0 for an async task.
        ("thread_id", ctypes.c_uint64),
    ]

    @property
    def message(self) -> str:
        return f"The attempt took longer than its timeout of {self.timeout:g} s."


class SharedState:
    """The state that a process writes for its supervisor to read.

    The launcher moves its arrays to shared memory, which can be read while a task holds the GIL,
    and after the process has crashed.
    """

    def __init__(self, slots: int) -> None:
        # One for each thread, and then one for each async task that may run.
        self.deadlines: ctypes.Array[Deadline] = (Deadline * slots)()
        # The ids of the tasks that have begun and are not yet recorded. Unused cells are 0.
        # An id is negated once its outcome is kept, at the same index of the next two arrays.
        self.begun_ids = (ctypes.c_int64 * (cells := slots + _MOST_UNRECORDED))()
        self._outcome_sizes = (ctypes.c_uint16 * cells)()
        # Only the few pages that are written take memory.
        unused = mmap.mmap(-1, _OUTCOME_BYTES * cells)
        self._outcomes = (ctypes.c_char * _OUTCOME_BYTES * cells).from_buffer(unused)
        # The tokens of the latest claims that reached the process.
        self.received_tokens = (ctypes.c_int64 * _CLAIMS_REMEMBERED)()
        self._claims_received = 0
        self._is_stalled = (ctypes.c_bool * 1)()
        self._must_finish = (ctypes.c_bool * 1)()

    @property
    def is_stalled(self) -> bool:
        """Whether the database keeps the process from recording outcomes or claiming tasks."""
        return bool(self._is_stalled[0])

    def set_stalled(self, is_stalled: bool) -> None:
        self._is_stalled[0] = is_stalled

    @property
    def must_finish(self) -> bool:
        """Whether a Celery task without `acks_late` has begun, which a kill would fail."""
        return bool(self._must_finish[0])

    def set_must_finish(self, must_finish: bool) -> None:
        self._must_finish[0] = must_finish

    def note_received(self, token: int) -> None:
        self.received_tokens[self._claims_received % _CLAIMS_REMEMBERED] = token
        self._claims_received += 1

    def keep_outcome(self, index: int, outcome: Outcome) -> None:
        """Keep the outcome of the task at that index of `begun_ids`, for after a crash."""
        if len(data := msgspec.msgpack.encode(outcome)) > _OUTCOME_BYTES:
            data = msgspec.msgpack.encode(_shortened(outcome))
        if len(data) <= _OUTCOME_BYTES:
            self._outcomes[index].raw, self._outcome_sizes[index] = data, len(data)
            self.begun_ids[index] *= -1

    def kept_outcomes(self) -> dict[int, Outcome]:
        """Return, by task id, the outcomes that are kept and not yet recorded."""
        decode = msgspec.msgpack.Decoder(Outcome).decode
        return {
            -task_id: decode(self._outcomes[index].raw[: self._outcome_sizes[index]])
            for index, task_id in enumerate(self.begun_ids)
            if task_id < 0
        }

    def overdue(self, by: float = 0.0) -> Iterator[Deadline]:
        """Yield the deadlines that passed at least `by` seconds ago."""
        cutoff = monotonic() - by
        return (deadline for deadline in self.deadlines if 0 < deadline.at <= cutoff)


def _shortened(outcome: Outcome) -> Outcome:
    """Leave out the result and the traceback, both of which Celery's back end has."""
    problem = outcome.problem
    short = problem and Problem(problem.type, storable(problem.message, 150))
    return msgspec.structs.replace(outcome, result=None, problem=short)
