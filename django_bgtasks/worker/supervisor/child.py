"""Turns a process that has set Django up into a child. Importing this imports no model."""

import gc
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from django.db import connections
from django.utils import autoreload

from django_bgtasks import registry
from django_bgtasks.worker import logs
from django_bgtasks.worker.engine.shared_state import SharedState
from django_bgtasks.worker.hosting import refuse_gevent
from django_bgtasks.worker.supervisor import handles, template
from django_bgtasks.worker.supervisor.messages import ChildSpec

# In a process that a task has forked, the driver's connections that belong to its parent.
_inherited: list[object] = []


def main(from_launcher: str, around: Callable[[ChildSpec], AbstractContextManager[None]]) -> None:
    """Load the tasks, leave a template behind if asked to, and run the engine inside `around`."""
    # This imports the models, so not before Django is set up.
    from django_bgtasks.worker.supervisor.child_engine import ChildEngine

    given = json.loads(from_launcher)
    # Until there is an engine nothing is held, so a signal may simply end the process.
    _handle_signals(signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    logs.configure(*given["logging"])
    registry.discover()
    refuse_gevent()
    # What is loaded by now lives for good. If the collector walked it, forks would not share it.
    gc.freeze()
    ours = handles.Handles(*given["handles"])
    if given["link"] is not None:
        ours = template.leave_behind(given["link"], ours)

    pipe, memory = handles.open_inherited(ours)
    spec = _receive_spec(pipe, memory)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_after_fork_in_task)
    with around(spec):
        engine = ChildEngine(spec, pipe)
        # A service manager may signal every process, not just the supervisor.
        _handle_signals(lambda *args: engine.drain())
        if spec.config.reload:
            engine.retire_after(_await_code_change)
        engine.run()


def await_fix(error: Exception) -> NoReturn:
    """Show why the project did not load, and exit once its code has changed."""
    traceback.print_exception(error)

    # This adds the broken file, which is not among the modules, to those that are watched.
    @autoreload.check_errors
    def fail() -> None:
        raise error

    with suppress(Exception):
        fail()
    _await_code_change()
    sys.exit(1)


def _receive_spec(pipe: Connection, memory: int) -> ChildSpec:
    try:
        fields = pipe.recv()
    except (EOFError, OSError):
        # The supervisor has died, or has given up on this process.
        os._exit(1)
    shared = SharedState(fields["config"].slots)
    handles.share(shared, memory)
    os.close(memory)
    return ChildSpec(**fields | {"shared": shared})


def _after_fork_in_task() -> None:
    """Give a process that a task forks, as for a pool, none of what the worker has set up."""
    # `multiprocessing.Pool` expects it to die of SIGTERM.
    _handle_signals(signal.SIG_DFL)
    for db in connections.all(initialized_only=True):
        # Closing the connection, or dropping it, would end the session for the parent too.
        _inherited.append(db.connection)
        db.connection, db.in_atomic_block = None, False
        db.settings_dict["OPTIONS"].pop("pool", None)


def _handle_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _await_code_change() -> None:
    # Django's reloader reports a change by exiting.
    with suppress(SystemExit):
        autoreload.get_reloader().run_loop()
