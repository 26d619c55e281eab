"""Forces a task to stop: raises into its thread, cancels its queries and kills its programs.

That can leave a lock held or a connection in mid-query, so the process retires afterwards.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic, time

import psutil
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_bgtasks.db import dialect_of
from django_bgtasks.store.attempt import Attempt

_injecting = threading.Lock()


@receiver(connection_created)
def _prepare_to_cancel(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
    dialect_of(connection).prepare_to_cancel(connection)


def inject(attempt: Attempt, thread_id: int, connections: Iterable[BaseDatabaseWrapper]) -> bool:
    """Raise the attempt's interruption on its thread, unless the body has just ended."""
    with _injecting:
        if not attempt.in_body:
            return False
        attempt.was_forced = True
        error_class = ctypes.py_object(type(attempt.interruption))
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), error_class)
    cancel_queries(connections)
    # The exception cannot surface while the thread waits for a program, so end those too.
    [native_id] = [each.native_id for each in threading.enumerate() if each.ident == thread_id]
    for program in programs_since(attempt, native_id):
        kill_tree(program)
    return True


def prepare_to_wake() -> None:
    """Let `wake` work. Call this on the main thread."""
    if sys.platform != "win32":
        # Programs have next to no use for this signal, and by default it is ignored.
        signal.signal(signal.SIGURG, lambda *args: None)


def wake(thread_id: int) -> None:
    """Make an injected exception surface in a sleep or a blocking read, on the main thread.

    Python runs a signal's handler even there, and the exception is raised in that handler.
    """
    if thread_id != threading.main_thread().ident:
        return
    if sys.platform == "win32":
        # Only this one ends a sleep. Its handler drains the process, which is retiring anyway.
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(thread_id, signal.SIGURG)


def programs_since(attempt: Attempt, thread: int | None = None) -> list[psutil.Process]:
    """Return the programs that one thread, or any, started since the claim. Linux only."""
    # The system knows its own boot time, and so any start time, only to the second.
    claimed_at = time() - (monotonic() - attempt.claim.at) - 1
    programs = []
    for path in Path("/proc/self/task").glob(f"{thread or '*'}/children"):
        with suppress(OSError, psutil.Error):
            started = map(psutil.Process, map(int, path.read_text().split()))
            programs += [each for each in started if each.create_time() >= claimed_at]
    return programs


def kill_tree(root: psutil.Process) -> None:
    family = [root]
    with suppress(psutil.Error):
        family += root.children(recursive=True)
    for member in family:
        with suppress(psutil.Error):
            member.kill()


def await_injection() -> None:
    """Make an exception that is being injected surface here, not later in the worker's code."""
    with _injecting:
        pass
    # The interpreter looks for one at each backward jump.
    for _ in range(2):
        pass


def cancel_queries(connections: Iterable[BaseDatabaseWrapper]) -> None:
    # Cancelling talks to the server, which may be the very thing that is stuck.
    for db in connections:
        if db.connection is not None:
            threading.Thread(target=_cancel_query, args=[db], daemon=True).start()


def _cancel_query(db: BaseDatabaseWrapper) -> None:
    # Each driver has its own errors, and the query may have ended or lost its connection by now.
    with suppress(Exception):
        dialect_of(db).cancel_query(db)
