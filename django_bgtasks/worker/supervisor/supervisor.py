"""`run_bgtasks`: keeps children running, and runs no task code itself."""

import logging
import signal
from collections import deque
from contextlib import closing
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from django_bgtasks.db import notify
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.slots import Deadlines
from django_bgtasks.worker.listener import Listener
from django_bgtasks.worker.loop import SocketSleeper
from django_bgtasks.worker.supervisor.child import Orders
from django_bgtasks.worker.supervisor.heartbeat import new_worker_id
from django_bgtasks.worker.supervisor.maintenance import Maintenance
from django_bgtasks.worker.supervisor.process import ChildProcess

logger = logging.getLogger(__name__)

_TICK = 0.5
# A child deals with a timeout itself within this time, unless a task holds the GIL.
_UNRESPONSIVE_AFTER = 3.0
_EXIT_PATIENCE = 5.0
# A wrapper such as `timeout` or `uv run` passes on a signal that has come straight here too.
_SAME_SIGNAL_WITHIN = 0.2


class StartError(Exception):
    """The first child could not even load the project."""


class Supervisor:
    def __init__(self, config: Config, verbosity: int = 1) -> None:
        self.config = config
        self.verbosity = verbosity
        self.children: list[ChildProcess] = []
        self._listener = Listener(self._on_hint, notify.HOUSEKEEPING_CHANNEL)
        self._keeper = Maintenance(config, self._on_lost, self._listener)
        self._keeper.heartbeat.on_registered = lambda: self._tell_children(notify.ANY_QUEUE)
        # For each of `--processes` that has no child, when to start one.
        self._vacancies = dict.fromkeys(range(config.processes), 0.0)
        self._restart_sleep = IdleSleep(0.25, 0.25 if config.reload else 10)
        self._has_started = False
        # Filled by other threads and by signals.
        self._lost: deque[int] = deque()
        self._topics: deque[str] = deque()
        self._signals = 0
        self._signalled_at = float("-inf")
        self._stop_by: float | None = None
        self._sleeper = SocketSleeper()

    def run(self) -> None:
        numbers = (signal.SIGTERM, signal.SIGINT)
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            with closing(self._sleeper), self._keeper:
                try:
                    while self.children or self._vacancies:
                        self._wait(self.step())
                finally:
                    self._end_children()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        logger.info("Worker stopped.")

    def step(self) -> float:
        if self._signals and self._stop_by is None:
            self._begin_stopping()
        for child in list(self.children):
            self._tend(child)
        while self._lost:
            self._give_up(self._lost.popleft())
        for topic in {self._topics.popleft() for _ in range(len(self._topics))}:
            for child in self.children:
                child.send(topic)
        vacancies = {n: at for n, at in self._vacancies.items() if not self._is_crowded(n)}
        for number, start_at in vacancies.items():
            if monotonic() >= start_at:
                del self._vacancies[number]
                self._start(number=number)
        if not self.children and not self._vacancies:
            return 0
        times = [*vacancies.values(), *(child.kill_at for child in self.children)]
        return max(0.01, min(_TICK, min(times) - monotonic()))

    def _is_crowded(self, number: int) -> bool:
        """Each predecessor that is still finishing a task stands for a thread, unless stuck."""
        others = [child.orders for child in self.children if child.orders.number == number]
        return sum(not any(each.deadlines.overdue()) for each in others) >= self.config.threads

    def _start(self, number: int | None = None, only: tuple[str, int] | None = None) -> None:
        deadlines = Deadlines(self.config.threads + self.config.async_tasks, shared=True)
        orders = Orders(self.config, self.verbosity, new_worker_id(), deadlines, number, only)
        self.children.append(child := ChildProcess(orders))
        self._keeper.heartbeat.add(orders.worker_id, child.pid, deadlines)

    def _tend(self, child: ChildProcess) -> None:
        has_exited = child.exit_code is not None
        for message in child.receive():
            self._answer(child, *message)
        if has_exited:
            self._bury(child)
        elif self._signals > 1 or monotonic() >= child.kill_at:
            child.kill()
        elif overdue := next(child.orders.deadlines.overdue(by=_UNRESPONSIVE_AFTER), None):
            if not child.is_replaced:
                warning = "Process %d does not act on the timeout of task #%d, so it is replaced."
                logger.warning(warning, child.pid, overdue.task_id)
                self._replace(child)
                child.stop()
            if any(child.orders.deadlines.overdue(by=max(self.config.grace, _UNRESPONSIVE_AFTER))):
                child.kill()

    def _answer(self, child: ChildProcess, kind: str, *details: Any) -> None:
        if kind == "ready":
            if not self._has_started:
                summary = f"processes {self.config.processes}; {self.config.describe()}"
                logger.info("Worker started: known tasks %d; %s.", *details, summary)
            child.is_ready = self._has_started = True
            self._restart_sleep.reset()
        elif kind == "housekeeping":
            self._keeper.housekeeper.wake()
        elif kind == "declared":
            self._keeper.housekeeper.fire_schedules()
        elif kind == "replace":
            self._replace(child)
        elif kind == "abandon":
            child.kill()
        elif kind == "isolate":
            self._isolate(details)
        elif kind == "done":
            child.is_done = True
            child.kill_at = min(child.kill_at, monotonic() + _EXIT_PATIENCE)

    def _replace(self, child: ChildProcess, delay: float = 0.0) -> None:
        if child.is_replaced:
            return
        child.is_replaced = True
        self._keeper.heartbeat.mark_stopping(child.orders.worker_id)
        if child.orders.number is not None and not self._signals:
            self._vacancies[child.orders.number] = monotonic() + delay

    def _isolate(self, task: tuple[str, int]) -> None:
        """A request that is turned down comes again, as long as the task is ready."""
        isolated = [child.orders.only for child in self.children if child.orders.only]
        if task not in isolated and len(isolated) < self.config.threads and not self._signals:
            self._start(only=task)

    def _bury(self, child: ChildProcess) -> None:
        self.children.remove(child)
        child.clean_up()
        self._keeper.settle(child.orders.worker_id, child.judge)
        if not (child.is_done or child.was_killed or (self._signals and not child.is_ready)):
            logger.warning("%s", child.describe_end())
        is_broken = not child.is_ready and (child.exit_code or 0) > 0
        if is_broken and (self.config.burst or not (self._has_started or self.config.reload)):
            raise StartError("The worker could not load the project's tasks; see the error above.")
        if not (self.config.burst and child.is_done):
            self._replace(child, 0 if child.is_ready else self._restart_sleep.next())
        if self.config.burst and child.orders.only and not self._signals:
            # What follows from an isolated task is part of the burst too.
            if all(each.orders.number is None for each in self.children):
                self._vacancies[0] = 0

    def _give_up(self, worker_id: int) -> None:
        for child in self.children:
            if child.orders.worker_id == worker_id:
                logger.warning("Process %d was taken for dead, so it is ended.", child.pid)
                child.kill()

    def _begin_stopping(self) -> None:
        logger.info(
            "Stopping. Running tasks get %g s, or until a second signal.", self.config.grace
        )
        self._stop_by = monotonic() + self.config.grace
        self._vacancies.clear()
        for child in self.children:
            self._replace(child)
            child.stop()
            # Even with no grace, a child gets a moment to hand back what it has not begun.
            child.kill_at = min(child.kill_at, max(self._stop_by, monotonic() + 0.25))

    def _end_children(self) -> None:
        for child in self.children:
            child.kill()
            wait([child.sentinel], _EXIT_PATIENCE)
            child.clean_up()
            self._keeper.settle(child.orders.worker_id, child.judge)

    def _wait(self, seconds: float) -> None:
        links = [link for child in self.children for link in (child.pipe, child.sentinel)]
        self._sleeper.wait(seconds, *links)

    def _on_signal(self, *args: object) -> None:
        if monotonic() - self._signalled_at > _SAME_SIGNAL_WITHIN:
            self._signals, self._signalled_at = self._signals + 1, monotonic()
        self._sleeper.wake()

    def _on_lost(self, worker_id: int) -> None:
        self._lost.append(worker_id)
        self._sleeper.wake()

    def _on_hint(self, topic: str) -> None:
        if topic == notify.HOUSEKEEPING:
            self._keeper.housekeeper.wake()
        elif not self._listener.is_listening:
            self._tell_children(topic)

    def _tell_children(self, topic: str) -> None:
        self._topics.append(topic)
        self._sleeper.wake()
