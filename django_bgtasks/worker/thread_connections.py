"""Gives each task a thread that shows no trace of the task before."""

from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any

from django import db as django_db
from django.conf import settings as django_settings
from django.core.cache import caches
from django.db.transaction import TransactionManagementError
from django.urls import set_script_prefix

from django_bgtasks.db.alias import queue_alias
from django_bgtasks.worker.engine import event_loops
from django_bgtasks.worker.reuse import TRUSTED_FOR, Attributes, ReusedConnection

# An idle thread closes connections that no task has used for this long.
_CLOSE_AFTER = 10.0
# How often such a thread calls `ThreadConnections.rest()` until then.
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
    """Holds the database connections of the thread that creates it, and cleans up after tasks.

    Connections stay open between tasks even with `CONN_MAX_AGE = 0`, since connecting
    costs more than many a task. They close once the thread has had no work for a while.
    """

    def __init__(self) -> None:
        self._used: list[ReusedConnection] = []
        by_alias = {a: ReusedConnection(a, self._used.append) for a in django_db.connections}
        self._all, self._queues = list(by_alias.values()), by_alias[queue_alias()]
        self.connections: list[Any] = [each.db for each in self._all]
        # The queue's database failed under the last task, so the next should wait for it.
        self.lost_database = False
        self.is_connected = False
        self._live = [vars(db) for db in self.connections]
        self._saved = [each.saved for each in self._all]
        self._needs_reset = False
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
        """Test the open connections now and then, so that no task begins during an outage."""
        if self.is_connected and monotonic() >= self._prepared_at + TRUSTED_FOR:
            for each in self._all:
                each.check()
            self._release(everything=False)
            self._prepared_at = monotonic()

    def tidy(self) -> None:
        """Clean up after a call. Raise if it left a transaction open, as that is now undone."""
        if event_loops.running() is not self._loop:
            event_loops.restore(self._loop)
        if self._used:
            left_open = [each.db.alias for each in self._used if each.end_use()]
            self._used.clear()
            self._needs_reset, self._used_at = True, monotonic()
            self._note_state()
            if left_open:
                raise left_open_error(left_open[0])

    def reset(self) -> None:
        """Undo all that a task, its middleware and its receivers did to the connections."""
        if self._used or self._needs_reset or self._live != self._saved:
            with suppress(TransactionManagementError):
                self.tidy()
            for each in self._all:
                if each.has_session_state:
                    each.close()
            self.take_attributes()
            self._needs_reset = False

    def take_attributes(self) -> list[Attributes]:
        """Take off the connections what a task has set on them, and return it."""
        if self._live == self._saved:
            return []
        return [each.take_attributes() for each in self._all]

    def put_attributes(self, taken: list[Attributes]) -> None:
        for live, attributes in zip(self._live, taken, strict=False):
            live |= attributes

    def reconnect(self) -> bool:
        """Return whether the queue's database answers again."""
        with suppress(django_db.Error):
            self._queues.connect()
            # A pooler accepts connections that lead nowhere.
            self._queues.check()
            self._queues.end_use()
        self._note_state()
        return not self.lost_database

    def rest(self) -> None:
        """While the thread has no work, close the connections that it should no longer hold."""
        self._release(everything=monotonic() >= self._used_at + _CLOSE_AFTER)

    def close(self) -> None:
        self._release(everything=True)

    def leave(self) -> None:
        """With one thread, that is the caller's, which gets its own connections back."""
        self.close()
        for db in self.connections:
            del django_db.connections[db.alias]
        for db in self._replaced:
            django_db.connections[db.alias] = db

    def _release(self, *, everything: bool) -> None:
        for each in self._all:
            if everything or each.is_wanted_elsewhere:
                each.close()
        self._note_state()

    def _note_state(self) -> None:
        self.lost_database = self._queues.is_lost
        self.is_connected = any(db.connection is not None for db in self.connections)
