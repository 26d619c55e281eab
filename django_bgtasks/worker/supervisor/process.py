"""Starts, stops and kills a child process, and decides what becomes of the tasks that it held."""

import os
import signal
import sys
from contextlib import suppress
from copy import copy
from functools import cached_property
from multiprocessing.connection import wait
from time import monotonic

import psutil

from django_bgtasks.store import workers
from django_bgtasks.store.attempt import HANDED_BACK, Outcome, Problem, Verdict
from django_bgtasks.store.transitions import LockedTask
from django_bgtasks.worker.engine import force, stacks
from django_bgtasks.worker.engine.shared_state import Deadline
from django_bgtasks.worker.supervisor import launcher, messages

# How long a child gets to begin its dump of stacks, and how long a pause ends that.
_DUMP_TIMEOUT, _DUMP_PAUSE = 0.5, 0.05
_MOST_UNDELIVERED = 100_000


class UndeliveredTasks:
    """Remembers the tasks that were on their way from the database to a child when it crashed.

    Once, that is chance. Twice, the task may be too large to receive, and would crash every child.
    """

    def __init__(self) -> None:
        self._first_tokens: dict[int, int | None] = {}

    def is_repeat(self, row: LockedTask) -> bool:
        """Note the task, and return whether the same happened to an earlier claim of it."""
        if len(self._first_tokens) > _MOST_UNDELIVERED:
            self._first_tokens.clear()
        return self._first_tokens.setdefault(row.id, row.claim) != row.claim


class ChildProcess:
    """Lets the supervisor talk to one child, stop it, and learn what it left unfinished."""

    def __init__(self, spec: messages.ChildSpec, undelivered: UndeliveredTasks) -> None:
        self.spec = spec
        self.is_ready = self.is_done = self.is_replaced = self.was_killed = False
        self.kill_at = float("inf")
        self._undelivered = undelivered
        # The deadlines that had passed when it was killed, by task id.
        self._overdue: dict[int, Deadline] = {}
        # Where its tasks were stuck, by task id.
        self.tracebacks: dict[int, str] = {}
        self._process, self.pipe, self.sentinel = launcher.start(spec)
        self.pid = self._process.pid
        if sys.platform != "win32":
            # A child that cannot read, being frozen or without the GIL, must not hold anyone up.
            os.set_blocking(self.pipe.fileno(), False)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def send(self, message: messages.ToChild) -> None:
        with suppress(OSError):
            self.pipe.send(message)

    def receive(self) -> list[messages.ToSupervisor]:
        received = []
        with suppress(EOFError, OSError):
            while not self.was_killed and self.pipe.poll():
                received.append(message := self.pipe.recv())
                self.is_ready |= isinstance(message, messages.Ready)
                self.is_done |= isinstance(message, messages.Done)
        return received

    def stop(self) -> None:
        """Have the child claim no more, and end when its running tasks have."""
        self.send(messages.Stop())
        if not self.is_ready and not self.spec.missed:
            # It does not read its pipe yet, and may hang in an import.
            self._process.terminate()

    def kill_within(self, seconds: float) -> None:
        self.kill_at = min(self.kill_at, monotonic() + seconds)

    def kill(self) -> None:
        """End the child and the programs that it started. Its tasks count no crash."""
        if self.exit_code is not None or self.was_killed:
            return
        self.was_killed = True
        self._overdue = {each.task_id: copy(each) for each in self.spec.shared.overdue()}
        if unexplained := self._overdue.keys() - self.tracebacks.keys():
            dump = self._dump_stacks()
            for task_id in unexplained:
                frames = stacks.task_frames(dump, self._overdue[task_id].thread_id)
                self.tracebacks[task_id] = stacks.as_traceback(frames)
        with suppress(psutil.NoSuchProcess):
            force.kill_tree(psutil.Process(self.pid))

    def missed_deadlines(self) -> dict[int, Deadline]:
        """Return, by task id, the deadlines of the attempts that its kill ended as timeouts."""
        # Of several, one may have held up the rest, by the GIL or the event loop.
        return {
            task_id: deadline
            for task_id, deadline in self._overdue.items()
            if deadline.forced_id == task_id or len(self._overdue) == 1
        }

    def clean_up(self) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.pipe.close()

    def describe_end(self) -> str:
        code = self.exit_code or 0
        if code >= 0:
            return f"Process {self.pid} exited with code {code}."
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return f"Process {self.pid} was killed by {name}."

    def outcome_of(self, row: LockedTask) -> Outcome:
        """Return the outcome of a task that the child still held when it ended."""
        if self.is_done:
            return HANDED_BACK
        if row.id in self._kept_outcomes:
            return self._kept_outcomes[row.id]
        has_begun = row.id in self._begun_ids
        if self.was_killed:
            return self._outcome_after_kill(row) if has_begun else HANDED_BACK
        was_on_its_way = not has_begun and row.claim not in self._received_tokens
        if has_begun or (was_on_its_way and self._undelivered.is_repeat(row)):
            return workers.crashed(self.describe_end())
        return HANDED_BACK

    def _outcome_after_kill(self, row: LockedTask) -> Outcome:
        if deadline := self.missed_deadlines().get(row.id):
            problem = self._problem(row, "TaskTimeout", deadline.message)
            verdict = Verdict.RETRY if deadline.will_retry else Verdict.FAILED
            return Outcome(verdict, problem=problem, delay=deadline.retry_delay)
        if row.id in self._overdue:
            # Isolation shows which task held up the others.
            return workers.crashed(f"Process {self.pid} stopped responding, and was killed.")
        problem = self._problem(row, "WorkerStopped", "The worker was stopped during this attempt.")
        return Outcome(Verdict.INTERRUPTED, problem=problem)

    def _problem(self, row: LockedTask, kind: str, message: str) -> Problem:
        where = self.tracebacks.get(row.id, "")
        return Problem(kind, message, where and f"{where}{kind}: {message}\n")

    def _dump_stacks(self) -> str:
        """Have a child that cannot answer write its stacks to the pipe, and return them."""
        dump = b""
        if sys.platform != "win32":
            with suppress(OSError):
                os.kill(self.pid, signal.SIGVTALRM)
                deadline = monotonic() + _DUMP_TIMEOUT
                while monotonic() < deadline:
                    if wait([self.pipe], _DUMP_PAUSE):
                        dump += os.read(self.pipe.fileno(), 2**16)
                    elif b"most recent call first" in dump:
                        break
        return dump.decode(errors="replace")

    @cached_property
    def _begun_ids(self) -> set[int]:
        return set(self.spec.shared.begun_ids)

    @cached_property
    def _kept_outcomes(self) -> dict[int, Outcome]:
        return self.spec.shared.kept_outcomes()

    @cached_property
    def _received_tokens(self) -> set[int]:
        return set(self.spec.shared.received_tokens)
