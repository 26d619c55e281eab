"""Raising an exception into a thread that reaches no safe point.

That can leave a lock held or a connection in mid-query, so the process retires afterwards.
"""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic, time
from typing import Any
from weakref import WeakKeyDictionary

import psutil
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_bgtasks.store.attempt import Attempt

_injecting = threading.Lock()
_mysql_ids: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@receiver(connection_created)
def _note_mysql_id(connection: Any, **kwargs: Any) -> None:
    """During a query, mysqlclient answers no other thread, not even about the connection's id."""
    if connection.vendor == "mysql":
        _mysql_ids[connection] = connection.connection.thread_id()


def inject(attempt: Attempt, thread_id: int, connections: Iterable[Any]) -> bool:
    """Raise the attempt's interruption on its thread, unless the body has just ended."""
    with _injecting:
        if not attempt.in_body:
            return False
        attempt.was_forced = True
        error_class = ctypes.py_object(type(attempt.interruption))
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), error_class)
    cancel_queries(connections)
    # This also ends a wait for one of them, in which the exception could not surface.
    [native_id] = [each.native_id for each in threading.enumerate() if each.ident == thread_id]
    for program in programs_since(attempt, native_id):
        kill_tree(program)
    return True


def programs_since(attempt: Attempt, thread: int | None = None) -> list[psutil.Process]:
    """Return what one thread, or any, has started since the attempt's claim. Only Linux tells."""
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


def let_land() -> None:
    """Have an injection that is under way surface here, not later in the worker's own code."""
    with _injecting:
        pass
    # The interpreter looks for one at each backward jump.
    for _ in range(2):
        pass


def cancel_queries(connections: Iterable[Any]) -> None:
    # Cancelling talks to the server, which may be the very thing that is stuck.
    for db in connections:
        threading.Thread(target=_cancel_query, args=[db, db.connection], daemon=True).start()


def _cancel_query(db: Any, connection: Any) -> None:
    if connection is None:
        return
    with suppress(db.Database.Error):
        if db.vendor == "postgresql":
            connection.cancel_safe()
        elif db.vendor == "sqlite":
            connection.interrupt()
        elif db in _mysql_ids:
            with closing(db.get_new_connection(db.get_connection_params())) as other:
                other.query(f"KILL QUERY {_mysql_ids[db]:d}")
