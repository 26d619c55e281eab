"""Holds what is particular to SQLite."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial
from time import sleep
from typing import Self, cast

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.sqlite3.base import DatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.transaction import atomic, on_commit

from django_bgtasks.db.dialect import ONLY_LOCK, BulkInsert, Dialect
from django_bgtasks.db.travel import real_monotonic

# SQLite's default since 3.32. Before, it was 999, which a batch exceeds.
_NEEDED_PARAMETERS = 32_766
# A key in the settings of a worker's private connections: a lock that they take turns by.
_TURNS = "BGTASKS_TURNS"
# Seconds. It is longer than a waiting writer's longest sleep.
_PAUSE = 0.12
# The write lock is left free for at least this long for each second that it is held.
_FREE_SHARE = 0.2


class SQLite(Dialect):
    """The dialect of SQLite."""

    is_supported = True
    folds_only_ascii = True
    is_embedded = True

    _clock = "'now'"
    _constant = "'%Y-%m-%d %H:%M:%S.%f'"
    _now = "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', {clock})"
    _later = "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', julianday({clock}) + ({}) / 86400.0)"
    _until = "((julianday({}) - julianday({clock})) * 86400)"

    def __init__(self) -> None:
        self._writer = _FairWriter()
        self._turns = threading.RLock()

    def at(self, now: datetime) -> Self:
        fixed = super().at(now)
        # SQLite's functions round to milliseconds, so the last three digits go around them.
        text = fixed._clock.strip("'")
        fixed._now = "{clock}"
        fixed._later = self._later.format("{}", clock=f"'{text[:-3]}'").replace(
            "f000", f"f{text[-3:]}"
        )
        return fixed

    def byte_length_sql(self, column: str) -> str:
        return f"length(CAST({column} AS BLOB))"

    def insert_many(self, cursor: CursorWrapper, insert: BulkInsert) -> Sequence[int]:
        rows = insert.rows()
        tail = self.on_duplicate_sql(ONLY_LOCK) if insert.skips_duplicates else ""
        cursor.executemany(f"{insert.head} VALUES {insert.placeholders} {tail}", rows)
        cursor.execute("SELECT last_insert_rowid()")
        [last] = cursor.fetchone()
        return range(last - len(rows) + 1, last + 1)

    @contextmanager
    def write_transaction(self, db: BaseDatabaseWrapper) -> Iterator[None]:
        if db.in_atomic_block:
            with atomic(db.alias):
                yield
            return
        # A transaction that reads first fails at once, with no wait, if another wrote in between.
        db.ensure_connection()
        configured = transaction_mode(db)
        set_transaction_mode(db, "IMMEDIATE")
        try:
            with db.settings_dict.get(_TURNS, nullcontext()), self._writer.transaction(db.alias):
                yield
        finally:
            set_transaction_mode(db, configured)

    def set_up_for_worker(self, db: BaseDatabaseWrapper, timeout: float) -> None:
        # SQLite sleeps between its tries for the write lock. A thread lock wakes the next at once.
        db.settings_dict[_TURNS] = self._turns

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        if (connection := db.connection) is not None:
            connection.interrupt()

    def is_in_transaction(self, db: BaseDatabaseWrapper) -> bool:
        with suppress(sqlite3.ProgrammingError):  # It is closed.
            return bool(db.connection.in_transaction)
        return False

    def poll_for_locks(self, db: BaseDatabaseWrapper) -> None:
        # The lock goes to whoever asks next, and those who have waited long ask ten times a
        # second. Asking more often puts this connection ahead of any number of them.
        db.settings_dict["OPTIONS"]["timeout"] = 0.02

    def is_in_memory(self, db: BaseDatabaseWrapper) -> bool:
        return cast(DatabaseWrapper, db).is_in_memory_db()

    def needed_server(self, db: BaseDatabaseWrapper) -> str | None:
        db.ensure_connection()
        if db.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) >= _NEEDED_PARAMETERS:
            return None
        return f"an SQLite that takes {_NEEDED_PARAMETERS:,} parameters, as 3.32 and later do"


def transaction_mode(db: BaseDatabaseWrapper) -> str | None:
    """Return the mode in which a connected `db` begins its transactions, if one is set."""
    return cast(str | None, vars(db)["transaction_mode"])


def set_transaction_mode(db: BaseDatabaseWrapper, mode: str | None) -> None:
    """Change the mode in which a connected `db` begins its transactions."""
    # The attribute is undocumented, but Django reads the option only before it connects.
    vars(db)["transaction_mode"] = mode
    # Sentry calls this method at every query, and Django's puts the attribute back as it reads.
    vars(db).setdefault("get_connection_params", partial(_read_options, db))


def _read_options(db: BaseDatabaseWrapper) -> dict[str, object]:
    """Do what `get_connection_params` does, but leave an open connection's mode as it is."""
    mode = transaction_mode(db)
    params = type(db).get_connection_params(db)
    if db.connection is not None:
        set_transaction_mode(db, mode)
    return params


class _FairWriter:
    """Pauses this process's transactions now and then, so that others get the one write lock.

    SQLite has no queue for it. A writer that waits only tries again, at least ten times a second,
    so transactions that follow each other with no gap would keep it waiting until its timeout.
    """

    def __init__(self) -> None:
        self._owed = self._released_at = self._paused_until = 0.0

    @contextmanager
    def transaction(self, alias: str) -> Iterator[None]:
        """Run the block in `atomic()`, which must take the write lock as it begins."""
        while True:
            if (remaining := self._paused_until - real_monotonic()) > 0:
                sleep(remaining)
            with atomic(alias):
                # Check with the lock held, as this thread may have waited since before a pause.
                if not self._must_pause(began := real_monotonic()):
                    # The commit is often the longest part, so it counts too.
                    on_commit(partial(self._release, began), alias)
                    yield
                    return

    def _must_pause(self, now: float) -> bool:
        self._owed = max(self._owed - (now - self._released_at), 0)
        self._released_at = now
        if self._owed >= _PAUSE:
            self._owed, self._paused_until = 0, now + _PAUSE
        return now < self._paused_until

    def _release(self, began: float) -> None:
        self._released_at = real_monotonic()
        self._owed += (self._released_at - began) * _FREE_SHARE
