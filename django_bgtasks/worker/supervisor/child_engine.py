"""Runs the engine in a child process, and connects it to the supervisor."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from django_bgtasks import registry
from django_bgtasks.store.attempt import Suspect
from django_bgtasks.worker import pollers
from django_bgtasks.worker.engine import force
from django_bgtasks.worker.engine.engine import Engine
from django_bgtasks.worker.supervisor import killed, messages


class SupervisorPipe:
    """Holds the child's end of the pipe to its supervisor. Any thread may send."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()
        if sys.platform != "win32":
            # The supervisor sends this just before a kill, and reads no message after it.
            faulthandler.register(signal.SIGVTALRM, pipe.fileno())

    def send(self, message: messages.ToSupervisor) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send(message)

    def receive(self) -> messages.ToChild:
        """Wait for a message. If the supervisor has died, end this process and its programs."""
        try:
            message: messages.ToChild = self._pipe.recv()
        except (EOFError, OSError):
            if sys.platform != "win32":
                os.killpg(0, signal.SIGKILL)
            os._exit(1)
        return message

    def replace(self) -> None:
        self.send(messages.Replace())

    def report_stuck(self, task_id: int, traceback: str) -> None:
        self.send(messages.Stuck(task_id, traceback))

    def kill(self) -> None:
        self.send(messages.Kill())

    def isolate(self, suspect: Suspect) -> None:
        self.send(messages.Isolate(suspect))


class ChildEngine:
    """Runs a child's engine. Child number 0 also declares the schedules and hosts the pollers."""

    def __init__(self, spec: messages.ChildSpec, pipe: Connection) -> None:
        self._config, self._is_primary = spec.config, spec.number == 0
        self._missed = spec.missed
        self._supervisor = SupervisorPipe(pipe)
        self._engine = Engine(
            spec.config,
            spec.worker_id,
            spec.shared,
            on_housekeeping=self._wake_housekeeper,
            on_declared=self._report_declared if self._is_primary else None,
            supervisor=self._supervisor,
            suspect=spec.suspect,
        )

    def run(self) -> None:
        self._supervisor.send(messages.Ready(len(registry.definitions())))
        threading.Thread(target=self._obey_supervisor, name="bgtasks-pipe", daemon=True).start()
        if self._missed:
            killed.announce(self._missed)
        else:
            self._run_tasks()
        self._supervisor.send(messages.Done())

    def _run_tasks(self) -> None:
        force.prepare_to_wake()
        hosted = pollers.start_all() if self._is_primary and not self._config.burst else []
        self._engine.lifecycle.when_claiming_stops(*(each.drain for each in hosted))
        self._engine.run()
        pollers.stop_all(hosted, self._config.grace)

    def drain(self) -> None:
        self._engine.lifecycle.drain()

    def retire_after(self, await_code_change: Callable[[], None]) -> None:
        def watch() -> None:
            await_code_change()
            self._engine.lifecycle.retire("the code has changed")

        threading.Thread(target=watch, name="bgtasks-reload", daemon=True).start()

    def _obey_supervisor(self) -> None:
        while True:
            match self._supervisor.receive():
                case messages.Stop():
                    self.drain()
                case messages.Hint(topic):
                    self._engine.hint(topic)

    def _wake_housekeeper(self) -> None:
        if not self._engine.listener.is_listening:
            self._supervisor.send(messages.WakeHousekeeper())

    def _report_declared(self) -> None:
        self._supervisor.send(messages.SchedulesDeclared())
