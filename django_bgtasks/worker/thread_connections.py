"""Reuses a thread's database connections, without letting one task see the traces of another.

Connecting costs more than many a task, so connections stay open even with `CONN_MAX_AGE = 0`.
Around each task, the thread calls:

    prepare()   before it, to notice an outage
    tidy()      after its body, to roll back an open transaction and close broken connections
    reset()     after its signals, to close changed sessions and restore changed attributes

Async tasks share threads. So around each of their sync calls, `put_attributes()` and
`take_attributes()` swap the task's attributes in and out.
"""

from contextlib import suppress
from contextvars import Context
from time import monotonic

from django import db as django_db
from django.conf import settings as django_settings
from django.core.cache import caches
from django.db.transaction import TransactionManagementError
from django.urls import set_script_prefix

from django_bgtasks.db.alias import queue_alias
from django_bgtasks.worker.engine import event_loops
from django_bgtasks.worker.leftovers import Attributes
from django_bgtasks.worker.reused_connection import PING_EVERY, ReusedConnection

# An idle thread closes connections that no task has used for this long.
_CLOSE_AFTER = 10.0
# How often an idle thread calls `rest()` until then.
REST_EVERY = 0.5


def blank_context() -> Context:
    """Return a context to copy for each task: no language, time zone or variable is set in it."""
    context = Context()
    context.run(set_script_prefix, django_settings.FORCE_SCRIPT_NAME or "/")
    # Cache clients live in the context too, and are worth keeping from one task to the next.
    with suppress(Exception):
        context.run(caches.all)
    return context


def left_open_error(alias: str) -> TransactionManagementError:
    return TransactionManagementError(
        f"The task left a transaction open on {alias!r}, so it was rolled back. "
        "Use `with transaction.atomic():`."
    )


class ThreadConnections:
    """The connections that tasks use on the thread that creates it, one for each alias."""

    def __init__(self) -> None:
        # Those that have been used since the last `tidy()`.
        self._used: list[ReusedConnection] = []
        self._all: list[ReusedConnection] = []
        for alias in django_db.connections:
            # A back end that cannot be loaded raises again, in only the tasks that use it.
            with suppress(Exception):
                self._all.append(ReusedConnection(alias, self._used.append))
        [self._to_queue] = [each for each in self._all if each.db.alias == queue_alias()]
        self.connections = [each.db for each in self._all]
        # The connection to the queue's database has failed, so the next task should wait for it.
        self.lost_database = False
        self.is_connected = False
        self._prepared_at = self._used_at = 0.0
        self._loop = event_loops.running()
        self._replaced = django_db.connections.all(initialized_only=True)
        self.install()

    @property
    def has_session_state(self) -> bool:
        return any(each.has_session_state for each in self._all)

    def install(self) -> None:
        """Make these the connections that Django uses on this thread."""
        for db in self.connections:
            django_db.connections[db.alias] = db

    def prepare(self) -> None:
        """Check the open connections now and then, so that no task begins during an outage."""
        if self.is_connected and monotonic() >= self._prepared_at + PING_EVERY:
            for each in self._all:
                each.check()
            self._release_scarce()
            self._prepared_at = monotonic()

    def tidy(self) -> None:
        """Clean up after a call. If it left a transaction open, roll that back and raise."""
        if event_loops.running() is not self._loop:
            event_loops.restore(self._loop)
        if self._used:
            left_open = [each.db.alias for each in self._used if each.end_use()]
            self._used.clear()
            self._used_at = monotonic()
            self._update_flags()
            if left_open:
                raise left_open_error(left_open[0])

    def reset(self) -> None:
        """Undo all that a task, its middleware and its receivers did to the connections."""
        if self._used:
            with suppress(TransactionManagementError):
                self.tidy()
        for each in self._all:
            if each.has_session_state:
                each.close()
            each.attributes.take()

    def take_attributes(self) -> list[Attributes]:
        """Remove the attributes that a task has set on the connections, and return them."""
        return [each.attributes.take() for each in self._all]

    def put_attributes(self, taken: list[Attributes]) -> None:
        """Set again what `take_attributes()` returned."""
        for each, changes in zip(self._all, taken, strict=False):
            each.attributes.put(changes)

    def reconnect(self) -> bool:
        """Try to connect to the queue's database, and return whether it answers."""
        with suppress(django_db.Error):
            self._to_queue.connect()
            # A pooler accepts connections even when the server behind it is down.
            self._to_queue.check()
            self._to_queue.end_use()
        self._update_flags()
        return not self.lost_database

    def rest(self) -> None:
        """Close the connections that an idle thread should no longer hold."""
        if monotonic() >= self._used_at + _CLOSE_AFTER:
            self.close()
        else:
            self._release_scarce()

    def close(self) -> None:
        for each in self._all:
            each.close()
        self._update_flags()

    def leave(self) -> None:
        """Close these, and give the thread back the connections that it had before."""
        self.close()
        for db in self.connections:
            del django_db.connections[db.alias]
        for db in self._replaced:
            django_db.connections[db.alias] = db

    def _release_scarce(self) -> None:
        for each in self._all:
            if each.is_scarce():
                each.release()
        self._update_flags()

    def _update_flags(self) -> None:
        self.lost_database, self.is_connected = self._to_queue.is_lost, False
        for db in self.connections:
            self.is_connected |= db.connection is not None
