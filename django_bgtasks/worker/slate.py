"""Keeps a thread's database connections fit for its next task."""

from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any

from django import db as django_db
from django.core.cache import caches
from django.db.transaction import TransactionManagementError

from django_bgtasks.store import tables
from django_bgtasks.store.keepalives import usual_patience
from django_bgtasks.worker.connections import answers, timeouts

# Open connections are tested this often, before a task gets them: the last may not have used them.
_TRUSTED_FOR = 0.25


def blank_context() -> Context:
    """Return a context to copy for each task: no language, time zone or variable is set in it."""
    context = Context()
    # Cache clients live in the context too, and are worth keeping from one task to the next.
    with suppress(Exception):
        context.run(caches.all)
    return context


def left_open_error(alias: str) -> TransactionManagementError:
    return TransactionManagementError(
        f"The task left a transaction open on {alias!r}, so it was rolled back. "
        "Use `with transaction.atomic():`."
    )


class Slate:
    """Create it on the thread that it serves.

    Connections stay open between tasks even with `CONN_MAX_AGE = 0`, since connecting
    costs more than many a task. They close once the thread has had no work for a while.
    """

    def __init__(self) -> None:
        self.connections: list[Any] = list(django_db.connections.all())
        self.queue_db: Any = tables.connection()
        # The queue's database failed under the last task, so the next should wait for it.
        self.lost_database = False
        self.is_connected = False
        self._test_at = 0.0
        self._configured = {db: db.settings_dict for db in self.connections}
        for db in self.connections:
            options = timeouts(db, usual_patience()) | db.settings_dict["OPTIONS"]
            db.settings_dict = db.settings_dict | {"OPTIONS": options}

    def prepare(self) -> None:
        if self.is_connected and monotonic() >= self._test_at:
            for db in self.connections:
                if db.connection is not None and not answers(db):
                    self._close(db)
                    self.lost_database |= db is self.queue_db
            self._test_at = monotonic() + _TRUSTED_FOR

    def tidy(self) -> None:
        """Clean up after a task. Raise if it left a transaction open, as that is now undone."""
        left_open = None
        self.is_connected = False
        for db in self.connections:
            if db.connection is not None:
                left_open = db.alias if self._tidy(db) else left_open
            elif db.errors_occurred:
                db.errors_occurred = False
                self.lost_database |= db is self.queue_db
        if left_open is not None:
            raise left_open_error(left_open)

    def reconnect(self) -> bool:
        """Return whether the queue's database answers again."""
        with suppress(django_db.Error):
            self.queue_db.ensure_connection()
            # A pool, Django's or a pooler's, hands out connections that lead nowhere.
            self.is_connected, self.lost_database = True, not answers(self.queue_db)
        if self.lost_database:
            self._close(self.queue_db)
        return not self.lost_database

    def close(self) -> None:
        self.is_connected = False
        for db in self.connections:
            self._close(db)

    def leave(self) -> None:
        """With one thread, that is the caller's, which gets its connections back as they were."""
        self.close()
        for db, configured in self._configured.items():
            db.settings_dict = configured

    def _tidy(self, db: Any) -> bool:
        self.is_connected = True
        db.queries_log.clear()
        config = db.settings_dict
        left_open: bool = db.in_atomic_block or db.autocommit != config["AUTOCOMMIT"]
        # Django takes any SQLite connection for usable, and a new one costs next to nothing.
        is_broken = db.errors_occurred and (db.vendor == "sqlite" or not answers(db))
        db.errors_occurred = False
        self.lost_database |= is_broken and db is self.queue_db
        is_old = config["CONN_MAX_AGE"] and monotonic() >= db.close_at
        if left_open or is_broken or is_old or config["OPTIONS"].get("pool"):
            self._close(db)
        return left_open

    def _close(self, db: Any) -> None:
        db.in_atomic_block = False
        with suppress(django_db.Error):
            db.close()
