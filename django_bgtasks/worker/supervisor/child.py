"""Starts a child process. It is imported before Django is set up, so it imports no model."""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import django
from django.utils import autoreload

from django_bgtasks import registry
from django_bgtasks.worker import logs
from django_bgtasks.worker.supervisor.messages import ChildSpec


def main(spec: ChildSpec, pipe: Connection) -> None:
    _tie_life_to_supervisor()
    # Until there is an engine nothing is held, so a signal may simply end the process.
    _handle_signals(signal.SIG_DFL)
    try:
        autoreload.check_errors(_load_project)(spec)
    except Exception:
        if spec.config.reload and not spec.config.burst:
            traceback.print_exc()
            _await_code_change()
            sys.exit(1)
        raise

    # This imports the models, so not before Django is set up.
    from django_bgtasks.worker.supervisor.child_engine import ChildEngine

    # What is loaded by now lives for good, so the collector need not walk it again and again.
    gc.freeze()
    engine = ChildEngine(spec, pipe)
    # A service manager may signal every process, not just the supervisor.
    _handle_signals(lambda *args: engine.drain())
    if spec.config.reload:
        engine.retire_after(_await_code_change)
    engine.run()


def _load_project(spec: ChildSpec) -> None:
    django.setup()
    logs.configure(spec.config.logfile, spec.verbosity)
    registry.discover()


def _handle_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _tie_life_to_supervisor() -> None:
    """Lead a process group, so that the programs that tasks start can be ended with this one."""
    if sys.platform == "win32":
        return
    os.setsid()
    # A process that a task forks must die of SIGTERM, as `multiprocessing.Pool` expects.
    os.register_at_fork(after_in_child=lambda: _handle_signals(signal.SIG_DFL))
    if sys.platform == "linux" and (supervisor := multiprocessing.parent_process()):
        import fcntl

        # The kernel kills the group when the supervisor's end of this pipe closes. Unlike a
        # thread that waits for that, it needs no GIL.
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _await_code_change() -> None:
    # Django's reloader reports a change by exiting.
    with suppress(SystemExit):
        autoreload.get_reloader().run_loop()
