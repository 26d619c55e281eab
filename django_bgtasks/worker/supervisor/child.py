"""What runs in each of the supervisor's processes."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import django
from django.utils import autoreload

from django_bgtasks import registry
from django_bgtasks.worker import logs, pollers
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.slots import Deadlines

if TYPE_CHECKING:
    from django_bgtasks.worker.engine.engine import Engine

STOP = ",stop"


@dataclass(frozen=True)
class Orders:
    config: Config
    verbosity: int
    worker_id: int
    deadlines: Deadlines
    # Which of `--processes` this is, or else the queue and the id of its one task.
    number: int | None
    only: tuple[str, int] | None


class Link:
    """The child's end of the pipe to its supervisor."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self._sending = threading.Lock()

    def send(self, *message: Any) -> None:
        with self._sending, suppress(OSError):
            self.pipe.send(message)

    def replace(self) -> None:
        self.send("replace")

    def abandon(self) -> None:
        self.send("abandon")

    def isolate(self, queue_name: str, task_id: int) -> None:
        self.send("isolate", queue_name, task_id)

    def wake_housekeeper(self, engine: "Engine") -> None:
        if not engine.listener.is_listening:
            self.send("housekeeping")

    def listen(self, engine: "Engine") -> None:
        with suppress(EOFError, OSError):
            while True:
                if (topic := self.pipe.recv()) == STOP:
                    engine.drain()
                else:
                    engine.hint(topic)
        _die()


def main(orders: Orders, pipe: Connection) -> None:
    _tie_life_to_supervisor()
    # Until there is an engine nothing is held, so a signal may simply end the process.
    _handle_signals(signal.SIG_DFL)
    try:
        autoreload.check_errors(_load)(orders)
    except Exception:
        if orders.config.reload and not orders.config.burst:
            traceback.print_exc()
            _await_change()
            sys.exit(1)
        raise

    # It imports the models, so not before Django is set up.
    from django_bgtasks.worker.engine.engine import Engine

    link = Link(pipe)
    engine = Engine(orders.config, orders.worker_id, orders.deadlines, link, orders.only)
    engine.on_housekeeping = lambda: link.wake_housekeeper(engine)
    # A service manager may signal every process, not just the supervisor.
    _handle_signals(lambda *args: engine.drain())
    link.send("ready", len(registry.definitions()))
    threading.Thread(target=link.listen, args=[engine], name="bgtasks-link", daemon=True).start()
    if orders.config.reload:
        threading.Thread(target=_retire_on_change, args=[engine], daemon=True).start()
    if orders.number == 0:
        _run_as_first(engine, link)
    else:
        engine.run()
    link.send("done")


def _run_as_first(engine: "Engine", link: Link) -> None:
    """One process of a command also declares the schedules, and hosts the pollers."""
    from django_bgtasks.worker.engine.schedule_sync import ScheduleSync

    declarer = ScheduleSync(engine, lambda: link.send("declared"))
    hosted = [] if engine.config.burst else pollers.start_all()
    engine.on_last_claim += [each.drain for each in hosted]
    engine.run(declarer)
    pollers.stop_all(hosted, engine.config.grace)


def _load(orders: Orders) -> None:
    django.setup()
    logs.configure(orders.config.logfile, orders.verbosity)
    registry.discover()
    # The project's modules live for good, so the collector need not walk them again and again.
    gc.freeze()


def _handle_signals(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _tie_life_to_supervisor() -> None:
    """Lead a process group, so that the programs that tasks start can be ended with this one."""
    if sys.platform == "win32":
        return
    os.setsid()
    # A process that a task forks must die of SIGTERM, as `multiprocessing.Pool` expects.
    os.register_at_fork(after_in_child=lambda: _handle_signals(signal.SIG_DFL))
    if sys.platform == "linux":
        import fcntl

        # The kernel kills the group when the supervisor's end of this pipe closes. Unlike a
        # thread that waits for that, it needs no GIL.
        lifeline: Any = multiprocessing.parent_process()
        fcntl.fcntl(lifeline.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _die() -> None:
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _await_change() -> None:
    # Django's reloader reports a change by exiting.
    with suppress(SystemExit):
        autoreload.get_reloader().run_loop()


def _retire_on_change(engine: "Engine") -> None:
    _await_change()
    engine.retire("the code has changed", hand_back=True)
