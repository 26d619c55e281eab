"""Gives the queue's SQLite database safe modes, wherever the project has chosen none.

By default a transaction that reads and then writes fails at once if a worker wrote in between.
In IMMEDIATE mode it waits its turn, and with a write-ahead log (WAL) readers wait for nobody.
"""

import os
import re
import sqlite3
import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeGuard

from django.core.signals import request_finished, request_started
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.backends.sqlite3.base import DatabaseWrapper

from django_bgtasks.db import dialect_of
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.sqlite import set_transaction_mode, transaction_mode

# Seconds that one try at WAL may delay a new connection. The next connection tries again.
_WAL_TIMEOUT = 0.1


@dataclass
class _Wanted:
    """The modes that are still ours to set for one database file."""

    wal: bool = True
    immediate: bool = True


class _Request(threading.local):
    """What is known of the request that this thread is serving."""

    only_reads = False


_wanted: dict[str, _Wanted] = {}
_request = _Request()


def install() -> None:
    """Set the modes on each connection that is opened from now on."""
    connection_created.connect(_on_connect)
    if any(database["ATOMIC_REQUESTS"] for database in connections.settings.values()):
        request_started.connect(_on_request)
        request_finished.connect(_on_request)


def unsafe_modes(db: BaseDatabaseWrapper) -> str | None:
    """Describe the modes of an SQLite file, if they let a worker lock the site's queries out."""
    if not _is_file(db):
        return None
    with db.cursor() as cursor:
        [journal] = cursor.execute("PRAGMA journal_mode").fetchone()
    mode = transaction_mode(db) or "DEFERRED"
    if (journal == "wal" or _is_test_database(db)) and mode != "DEFERRED":
        return None
    return f"journal mode {journal.upper()} and transaction mode {mode}"


def _is_file(db: BaseDatabaseWrapper) -> TypeGuard[DatabaseWrapper]:
    return db.vendor == "sqlite" and not dialect_of(db).is_in_memory(db)


def _is_test_database(db: DatabaseWrapper) -> bool:
    """Return whether this is the file that tests run on, or a parallel run's copy of it."""
    stem, suffix = map(re.escape, os.path.splitext(db.settings_dict["TEST"]["NAME"] or ""))
    return bool(re.fullmatch(rf"{stem}(_\d+)?{suffix}", str(db.settings_dict["NAME"])))


def _on_connect(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
    if not _is_file(connection):
        return
    is_probe = isinstance(connection.settings_dict["OPTIONS"].get("factory"), _JournalWatch)
    if is_probe or connection.alias != queue_alias():
        return
    wanted = _wanted.setdefault(str(connection.settings_dict["NAME"]), _Wanted())
    wanted.immediate &= transaction_mode(connection) is None
    if wanted.wal:
        _probe(connection, wanted)
    _choose_transaction_mode(connection)


def _on_request(
    environ: Mapping[str, object] | None = None,
    scope: Mapping[str, object] | None = None,
    **kwargs: object,
) -> None:
    method = (environ or {}).get("REQUEST_METHOD") or (scope or {}).get("method")
    _request.only_reads = method in ("GET", "HEAD", "OPTIONS")
    _choose_transaction_mode(queue_connection())


def _choose_transaction_mode(db: BaseDatabaseWrapper) -> None:
    wanted = _wanted.get(str(db.settings_dict["NAME"]))
    if wanted and wanted.immediate and "transaction_mode" not in db.settings_dict["OPTIONS"]:
        # If each page view took the one write lock, the site would serve them one at a time.
        is_page_view = db.settings_dict["ATOMIC_REQUESTS"] and _request.only_reads
        set_transaction_mode(db, "DEFERRED" if is_page_view else "IMMEDIATE")


class _JournalWatch:
    """A factory for sqlite3 connections that notes whether a statement sets the journal mode."""

    def __init__(self, factory: type[sqlite3.Connection]) -> None:
        self.factory = factory
        self.saw_choice = False

    def __call__(self, *args: Any, **kwargs: Any) -> sqlite3.Connection:
        connection = self.factory(*args, **kwargs)
        connection.set_authorizer(self._authorize)
        return connection

    def _authorize(self, action: int, name: str | None, value: str | None, *rest: object) -> int:
        if action == sqlite3.SQLITE_PRAGMA and value and str(name).lower() == "journal_mode":
            self.saw_choice = True
        return sqlite3.SQLITE_OK


def _probe(db: DatabaseWrapper, wanted: _Wanted) -> None:
    """Learn what the project chooses, and turn on WAL, which the file then keeps.

    That takes a second connection. On `db`, the project's `connection_created` receivers may
    be yet to run, and a chosen DELETE mode looks just like the default.
    """
    options = db.settings_dict["OPTIONS"]
    watch = _JournalWatch(options.get("factory", sqlite3.Connection))
    options = {**options, "factory": watch, "timeout": _WAL_TIMEOUT}
    with closing(type(db)({**db.settings_dict, "OPTIONS": options}, db.alias)) as probe:
        try:
            with probe.cursor() as cursor:
                wanted.immediate &= transaction_mode(probe) is None
                # Django copies and deletes a test database's file without its log.
                wanted.wal &= not (watch.saw_choice or _is_test_database(db))
                # This fails if the database is read-only.
                cursor.execute("BEGIN IMMEDIATE")
                cursor.execute("ROLLBACK")
                if wanted.wal:
                    cursor.execute("PRAGMA journal_mode = WAL")
                    wanted.wal = False
        except Error as error:
            if getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_READONLY"):
                wanted.wal = wanted.immediate = False
