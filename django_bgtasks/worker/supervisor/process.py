"""A child process, as its supervisor sees it."""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

import psutil

from django_bgtasks.store import workers
from django_bgtasks.store.attempt import HANDED_BACK, Outcome, Problem, Verdict
from django_bgtasks.store.transitions import Locked
from django_bgtasks.worker.engine import force
from django_bgtasks.worker.engine.slots import Deadline, timeout_message
from django_bgtasks.worker.supervisor import child

# A fresh interpreter on every platform: no connection, pool or lock is ever inherited.
_spawn = multiprocessing.get_context("spawn")
_STOPPED = Outcome(
    Verdict.INTERRUPTED,
    problem=Problem("WorkerStopped", "The worker was stopped during this attempt."),
)


class ChildProcess:
    def __init__(self, orders: child.Orders) -> None:
        self.orders = orders
        self.is_ready = self.is_replaced = self.is_done = self.was_killed = False
        # Once it has nothing left to do, a thread that a task left behind must not keep it alive.
        self.kill_at = float("inf")
        self.pipe, theirs = _spawn.Pipe()
        self._process = _spawn.Process(target=child.main, args=(orders, theirs), name="bgtasks")
        self._process.start()
        theirs.close()
        self.pid: int = self._process.pid  # type: ignore[assignment]
        self.sentinel = self._process.sentinel
        self._overdue: dict[int, Deadline] = {}
        if sys.platform != "win32":
            # A child that cannot read, being frozen or without the GIL, must not hold anyone up.
            os.set_blocking(self.pipe.fileno(), False)

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def send(self, topic: str) -> None:
        with suppress(OSError):
            self.pipe.send(topic)

    def receive(self) -> list[tuple[Any, ...]]:
        messages = []
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                messages.append(self.pipe.recv())
        return messages

    def kill(self) -> None:
        """End the child and the programs that it started. Its tasks are not to blame."""
        if self.exit_code is not None or self.was_killed:
            return
        self.was_killed = True
        self._overdue = {each.task_id: copy(each) for each in self.orders.deadlines.overdue()}
        with suppress(psutil.NoSuchProcess):
            force.kill_tree(psutil.Process(self.pid))

    def stop(self) -> None:
        """Have the child claim no more, and end when its running tasks have."""
        self.send(child.STOP)
        if not self.is_ready:
            # It does not read its pipe yet, and may hang in an import.
            self._process.terminate()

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

    def judge(self, row: Locked) -> Outcome:
        """Return the outcome of a task that the child still held when it ended."""
        if self.is_done or row.id not in self._begun_ids:
            return HANDED_BACK
        if not self.was_killed:
            return workers.crashed(self.describe_end())
        if (deadline := self._overdue.get(row.id)) is None:
            return _STOPPED
        if deadline.forced_id != row.id and len(self._overdue) > 1:
            # One of these held up the others, by the GIL or the event loop. Isolation shows which.
            return workers.crashed(f"Process {self.pid} stopped responding, and was killed.")
        problem = Problem("TaskTimeout", timeout_message(deadline.timeout))
        verdict = Verdict.RETRY if row.failures < deadline.retries else Verdict.FAILED
        return Outcome(verdict, problem=problem, delay=deadline.retry_delay)

    @cached_property
    def _begun_ids(self) -> set[int]:
        return set(self.orders.deadlines.begun_ids)
