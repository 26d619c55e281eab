"""Defines one attempt at a task, from its claim to its outcome. It imports no model."""

import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, cast

import msgspec

from django_bgtasks.exceptions import Fail, Interruption, Retry, Suspended
from django_bgtasks.scheduling.waits import WaitRequest
from django_bgtasks.store import tracebacks
from django_bgtasks.store.calls import NO_STORED_OPTIONS, StoredOptions

LONGEST_MESSAGE = 2_000
LONGEST_TRACEBACK = 20_000
# From this many crashes on, a task runs alone in a process; a crash there fails it.
ISOLATE_AFTER = 2


class Suspect(NamedTuple):
    """A ready task that has been in `ISOLATE_AFTER` crashes or more."""

    queue_name: str
    task_id: int


def storable(text: str, longest: int) -> str:
    """Cut the middle out of long text, and escape what some database would refuse."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}\n[…]\n{text[-longest // 2 :]}"
    if text.isascii() and "\0" not in text:
        return text
    return re.sub("[\0\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class Problem(msgspec.Struct, frozen=True):
    """An error as it is stored."""

    type: str
    message: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        # This copes with an exception whose own `__str__` raises.
        summary = tracebacks.summarize(error)
        kind, message = type(error), str(summary)
        # A `Retry`, or a `Fail` without a message, only passes on the error that led to it.
        if isinstance(error, Retry) or (kind is Fail and not error.args):
            if error.__cause__ is not None:
                kind, message = type(error.__cause__), str(summary.__cause__)
            elif error.__context__ is not None and not error.__suppress_context__:
                kind, message = type(error.__context__), str(summary.__context__)
        is_familiar = kind.__module__ in ("builtins", "django_bgtasks.exceptions")
        return cls(
            storable(("" if is_familiar else f"{kind.__module__}.") + kind.__qualname__, 190)[:200],
            storable(message, LONGEST_MESSAGE),
            storable("".join(summary.format()), LONGEST_TRACEBACK),
        )


class Verdict(Enum):
    """How an attempt ended."""

    SUCCEEDED = auto()
    FAILED = auto()
    RETRY = auto()
    # It asked to run again later: after a delay, a sleep or a wait for a value.
    SNOOZED = auto()
    # Stopped from outside, by a deploy or a cancel. It spends no retry.
    INTERRUPTED = auto()
    CRASHED = auto()
    # The body never began.
    HANDED_BACK = auto()
    EXPIRED = auto()
    # This worker has no task of that name.
    UNKNOWN = auto()


# With `gc=False` here and on `Claim`, the garbage collector can skip a new `Attempt` too.
class Outcome(msgspec.Struct, frozen=True, gc=False):
    """What is recorded of an attempt. `delay` is the seconds until the task runs again."""

    verdict: Verdict
    result: str | None = None
    problem: Problem | None = None
    delay: float = 0.0
    # What the task is to be suspended at.
    wait: WaitRequest | None = None

    @property
    def is_plain_success(self) -> bool:
        return self.verdict is Verdict.SUCCEEDED and self.problem is None

    @property
    def size(self) -> int:
        """The bytes of memory that its result and its error take."""
        size = sys.getsizeof(self.result)
        if self.problem is not None:
            size += sys.getsizeof(self.problem.message) + sys.getsizeof(self.problem.traceback)
        return size


SUCCEEDED = Outcome(Verdict.SUCCEEDED)
HANDED_BACK = Outcome(Verdict.HANDED_BACK)


class Claim(msgspec.Struct, frozen=True, gc=False):
    """What the tasks of one batch share. Every later write must show the token."""

    token: int
    queue_name: str
    # `time.monotonic()` just before the claim was sent.
    at: float = 0.0
    # A rate-limited task that has not begun by then goes back.
    start_by: float = 0.0


class Announcer(Protocol):
    """Tells another framework that a task has ended for good."""

    # Whether those who listen may use the ORM, which the event loop's thread cannot.
    may_query: bool

    @property
    def logs_failure(self) -> bool:
        """Whether `failed` leads to an ERROR record."""

    def succeeded(self, value: object) -> None: ...

    def failed(self, error: BaseException, problem: Problem) -> None: ...


class RunOptions(Protocol):
    """The options that say how long an attempt may take, and what follows its failure."""

    timeout: float | None
    backoff: float | Callable[[int], object]
    retry_on: tuple[type[BaseException], ...]
    retry_on_false: bool

    def retry_delay(self, failures: int) -> float: ...


class Runnable(Protocol):
    """What a worker needs of a task's `Definition`, which is in a higher layer."""

    # The decorated object, which is the sender of the signals.
    task: object
    function: Callable[..., Any]
    is_atomic: bool
    is_rated: bool

    @property
    def resolved(self) -> RunOptions: ...

    def options_for(self, stored: StoredOptions) -> RunOptions: ...

    def retries_for(self, stored: StoredOptions) -> int: ...


class Attempt(msgspec.Struct, eq=False):
    """A claimed task. Workers make tens of thousands a second, so it is no model instance."""

    claim: Claim
    claim_order: int
    id: int
    name: str
    payload: str
    # The encoded `StoredOptions`.
    terms: str | None
    # 1 for the task's first attempt.
    number: int
    failures: int
    # Seconds from the claim until the task was due (so, negative) and until it expires.
    due_in: float
    expires_in: float | None
    # The bytes of `payload` and `terms`.
    size: int

    outcome: Outcome = HANDED_BACK
    # The bytes of the outcome, from when it is given to the completer.
    outcome_size: int = 0
    # Its place in the list of begun tasks that the supervisor reads after a crash.
    begun_index: int | None = None
    # An atomic task records its own success.
    is_recorded: bool = False
    duration: float = 0.0
    is_atomic: bool = False
    # Set before the attempt runs, and read only from then on.
    definition: Runnable = cast("Runnable", None)
    # What `current_task()` returns, once it has been called.
    context: object = None
    # The latest (done, total, message). The worker writes it out a few times a second.
    progress: tuple[float, float | None, str] | None = None
    # Called on the task's own thread, or off the event loop, once the body has ended.
    before_end: Callable[[], None] | None = None
    # The timeout or cancellation to raise at the next safe point.
    interruption: Interruption | None = None
    # Raised again at each safe point and at the end, in case the task has caught it.
    suspension: Suspended | None = None
    passes_safe_points: bool = False
    in_body: bool = False
    # The interruption was raised into the body. Whatever surfaces then, that is the reason.
    was_forced: bool = False
    announcer: Announcer | None = None
    _stored: StoredOptions | None = None

    @property
    def stored(self) -> StoredOptions:
        """The options in `terms`, which are decoded on first use."""
        if self.terms is None:
            return NO_STORED_OPTIONS
        if self._stored is None:
            self._stored = StoredOptions.decode(self.terms)
        return self._stored

    def safe_point(self) -> None:
        """Raise the timeout, cancellation or suspension that is waiting, if one is."""
        self.passes_safe_points = True
        if self.interruption is not None:
            raise self.interruption
        if self.suspension is not None:
            # A copy, as a traceback would tie the attempt into a cycle.
            raise copy(self.suspension)

    def reason_for(self, error: BaseException) -> BaseException:
        """Return why the attempt ended, given what its body raised."""
        if self.was_forced and self.interruption is not None and error is not self.interruption:
            # The traceback shows where the body was stuck.
            return self.interruption.with_traceback(error.__traceback__)
        if self.suspension is not None and isinstance(error, BaseExceptionGroup):
            # A `TaskGroup` has wrapped it.
            return error if error.split(Suspended)[1] else self.suspension
        return error


current_attempt: ContextVar[Attempt | None] = ContextVar("bgtasks_attempt", default=None)
