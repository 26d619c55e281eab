"""Keeps the child processes of `run_bgtasks` running. It runs no task code itself."""

import logging
import signal
from collections import deque
from contextlib import closing, suppress
from multiprocessing.connection import wait
from time import monotonic

from django_bgtasks.db import notify
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store.attempt import Suspect
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.shared_state import Deadline, SharedState
from django_bgtasks.worker.listener import Listener
from django_bgtasks.worker.loop import SocketSleeper
from django_bgtasks.worker.supervisor import launcher, messages
from django_bgtasks.worker.supervisor.heartbeat import new_worker_id
from django_bgtasks.worker.supervisor.maintenance import Maintenance
from django_bgtasks.worker.supervisor.process import ChildProcess, UndeliveredTasks

logger = logging.getLogger(__name__)

_TICK = 0.5
# A child deals with a timeout itself within this time, unless a task holds the GIL.
_UNRESPONSIVE_AFTER = 3.0
_EXIT_TIMEOUT = 5.0
# How long the receivers of a killed attempt's signal get, the project's import included.
_SIGNAL_TIMEOUT = 60.0
# Even with no grace, a child gets a moment to hand back what it has not begun.
_LEAST_GRACE = 0.25
# A wrapper such as `timeout` or `uv run` passes on a signal that has come straight here too.
_SAME_SIGNAL_WITHIN = 0.2


class StartError(Exception):
    """The first child could not load the project."""


class Supervisor:
    """Starts children, answers their messages, replaces those that end, and stops on a signal."""

    def __init__(self, config: Config, verbosity: int = 1, *, is_patient: bool = False) -> None:
        """If it `is_patient`, a stop waits beyond `grace` for the tasks that it would fail."""
        self._is_patient = is_patient
        self.config = config
        self.verbosity = verbosity
        self.children: list[ChildProcess] = []
        self._listener = Listener(self._on_hint, notify.HOUSEKEEPING_CHANNEL)
        self._maintenance = Maintenance(
            config,
            self._on_lost,
            self._listener,
            on_registered=lambda: self._hint_children(notify.ANY_QUEUE),
        )
        self._undelivered = UndeliveredTasks()
        # For each of `--processes` that has no child, when to start one.
        self._pending_starts = dict.fromkeys(range(config.processes), 0.0)
        self._restart_sleep = IdleSleep(0.25, 0.25 if config.reload else 10)
        self._has_started = self._has_had_first = self._is_stopping = False
        # Other threads and signal handlers leave these for `step()`.
        self._lost_worker_ids: deque[int] = deque()
        self._hints: deque[str] = deque()
        self._signals = 0
        self._signalled_at = float("-inf")
        self._sleeper = SocketSleeper()

    def run(self) -> None:
        numbers = (signal.SIGTERM, signal.SIGINT)
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            with closing(self._sleeper), self._maintenance:
                try:
                    while self.children or self._pending_starts:
                        self._wait(self.step())
                finally:
                    self._kill_children()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        logger.info("Worker stopped.")

    def step(self) -> float:
        """Do one pass over the children. Return the seconds to wait before the next."""
        if self._signals and not self._is_stopping:
            self._begin_stopping()
        for child in list(self.children):
            self._check(child)
        while self._lost_worker_ids:
            self._kill_lost(self._lost_worker_ids.popleft())
        for topic in {self._hints.popleft() for _ in range(len(self._hints))}:
            for child in self.children:
                child.send(messages.Hint(topic))
        starts = {n: at for n, at in self._pending_starts.items() if self._may_start(n)}
        for number, start_at in starts.items():
            if monotonic() >= start_at and not launcher.is_loading():
                del self._pending_starts[number]
                self._start(number=number)
        if not self.children and not self._pending_starts:
            return 0
        times = [*starts.values(), *(child.kill_at for child in self.children)]
        return max(0.01, min(_TICK, min(times) - monotonic()))

    def _may_start(self, number: int) -> bool:
        """Each predecessor that is still finishing a task uses up a thread, unless it is stuck."""
        predecessors = [child.spec for child in self.children if child.spec.number == number]
        return sum(not any(each.shared.overdue()) for each in predecessors) < self.config.threads

    def _start(
        self,
        number: int | None = None,
        suspect: Suspect | None = None,
        missed: tuple[Deadline, ...] = (),
    ) -> None:
        config, worker_id = self.config, new_worker_id()
        shared = SharedState(config.slots)
        is_first = number == 0 and not self._has_had_first
        spec = messages.ChildSpec(
            config, self.verbosity, worker_id, shared, number, suspect, missed, is_first
        )
        self.children.append(child := ChildProcess(spec, self._undelivered))
        if missed:
            child.kill_within(_EXIT_TIMEOUT if self._signals else _SIGNAL_TIMEOUT)
        else:
            self._maintenance.add_worker(worker_id, child.pid, shared)

    def _check(self, child: ChildProcess) -> None:
        # Read first, so that none of its last messages is missed.
        has_exited = child.exit_code is not None
        for message in child.receive():
            self._answer(child, message)
        if self._is_patient and child.spec.shared.must_finish and not child.is_done:
            child.kill_at = max(child.kill_at, monotonic() + _EXIT_TIMEOUT)
        if has_exited:
            self._on_exit(child)
        elif self._signals > 1 or monotonic() >= child.kill_at:
            child.kill()
        elif overdue := next(child.spec.shared.overdue(by=_UNRESPONSIVE_AFTER), None):
            if not child.is_replaced:
                warning = "Process %d does not act on the timeout of task #%d, so it is replaced."
                logger.warning(warning, child.pid, overdue.task_id)
                self._replace(child)
                child.stop()
            if any(child.spec.shared.overdue(by=max(self.config.grace, _UNRESPONSIVE_AFTER))):
                child.kill()

    def _answer(self, child: ChildProcess, message: messages.ToSupervisor) -> None:
        match message:
            case messages.Ready(known_tasks):
                if not self._has_started:
                    summary = f"processes {self.config.processes}; {self.config.describe()}"
                    logger.info("Worker started: known tasks %d; %s.", known_tasks, summary)
                self._has_started = True
                self._has_had_first |= child.spec.is_first
                self._restart_sleep.reset()
            case messages.SchedulesDeclared():
                self._maintenance.enable_schedules()
            case messages.WakeHousekeeper():
                self._maintenance.wake()
            case messages.Replace():
                self._replace(child)
            case messages.Stuck(task_id, traceback):
                child.tracebacks[task_id] = traceback
            case messages.Kill():
                child.kill()
            case messages.Isolate(suspect):
                self._isolate(suspect)
            case messages.Done():
                # A thread that a task left behind must not keep the process alive.
                child.kill_within(_EXIT_TIMEOUT)

    def _replace(self, child: ChildProcess, delay: float = 0.0) -> None:
        if child.is_replaced:
            return
        child.is_replaced = True
        self._maintenance.mark_stopping(child.spec.worker_id)
        if child.spec.number is not None and not self._signals:
            self._pending_starts[child.spec.number] = monotonic() + delay

    def _isolate(self, suspect: Suspect) -> None:
        """Start a process for the suspect if there is room. If not, the child asks again."""
        isolated = [child.spec.suspect for child in self.children if child.spec.suspect]
        if suspect not in isolated and len(isolated) < self.config.threads and not self._signals:
            self._start(suspect=suspect)

    def _on_exit(self, child: ChildProcess) -> None:
        self.children.remove(child)
        self._settle(child)
        if (missed := child.missed_deadlines()) and self._signals < 2:
            self._start(missed=tuple(missed.values()))
        if not (child.is_done or child.was_killed or (self._signals and not child.is_ready)):
            logger.warning("%s", child.describe_end())
        could_not_load = not child.is_ready and (child.exit_code or 0) > 0
        if could_not_load and (self.config.burst or not (self._has_started or self.config.reload)):
            raise StartError("The worker could not load the project's tasks; see the error above.")
        if not (self.config.burst and child.is_done):
            self._replace(child, 0 if child.is_ready else self._restart_sleep.next())
        if self.config.burst and child.spec.suspect and not self._signals:
            # What follows from an isolated task is part of the burst too.
            if all(each.spec.number is None for each in self.children):
                self._pending_starts[0] = 0

    def _settle(self, child: ChildProcess) -> None:
        child.clean_up()
        self._maintenance.settle(child.spec.worker_id, child.outcome_of)

    def _kill_lost(self, worker_id: int) -> None:
        for child in self.children:
            if child.spec.worker_id == worker_id:
                logger.warning("Process %d was taken for dead, so it is ended.", child.pid)
                child.kill()

    def _begin_stopping(self) -> None:
        grace = self.config.grace
        logger.info("Stopping. Running tasks get %g s, or until a second signal.", grace)
        if self._is_patient and any(each.spec.shared.must_finish for each in self.children):
            logger.info("Celery's tasks without acks_late get as long as they need.")
        self._is_stopping = True
        self._pending_starts.clear()
        for child in self.children:
            self._replace(child)
            child.stop()
            child.kill_within(max(grace, _LEAST_GRACE))

    def _kill_children(self) -> None:
        for child in self.children:
            child.kill()
            wait([child.sentinel], _EXIT_TIMEOUT)
            self._settle(child)

    def _wait(self, seconds: float) -> None:
        readable = [each for child in self.children for each in (child.pipe, child.sentinel)]
        # On Windows, Ctrl-C ends the wait with this error.
        with suppress(InterruptedError):
            self._sleeper.wait(seconds, *readable)

    def _on_signal(self, *args: object) -> None:
        if monotonic() - self._signalled_at > _SAME_SIGNAL_WITHIN:
            self._signals, self._signalled_at = self._signals + 1, monotonic()
        self._sleeper.wake()

    def _on_lost(self, worker_id: int) -> None:
        self._lost_worker_ids.append(worker_id)
        self._sleeper.wake()

    def _on_hint(self, topic: str) -> None:
        if topic == notify.HOUSEKEEPING:
            self._maintenance.wake()
        elif not self._listener.is_listening:
            self._hint_children(topic)

    def _hint_children(self, topic: str) -> None:
        self._hints.append(topic)
        self._sleeper.wake()
