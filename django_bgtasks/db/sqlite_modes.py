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
from typing import Any

from django.core.signals import request_finished, request_started
from django.db import Error, connections
from django.db.backends.signals import connection_created
from django.db.backends.sqlite3.base import DatabaseWrapper

from django_bgtasks.db.alias import queue_alias, queue_connection

# Seconds that one try at WAL may delay a new connection. The next connection tries again.
_PATIENCE = 0.1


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
    """Act on each new connection. This opens none."""
    connection_created.connect(_on_connect)
    if any(database["ATOMIC_REQUESTS"] for database in connections.settings.values()):
        request_started.connect(_on_request)
        request_finished.connect(_on_request)


def is_test_database(db: DatabaseWrapper) -> bool:
    """Return whether this is the file that tests run on, or a parallel run's copy of it."""
    stem, suffix = map(re.escape, os.path.splitext(db.settings_dict["TEST"]["NAME"] or ""))
    return bool(re.fullmatch(rf"{stem}(_\d+)?{suffix}", str(db.settings_dict["NAME"])))


def _on_connect(connection: Any, **kwargs: object) -> None:
    if connection.vendor != "sqlite" or connection.is_in_memory_db():
        return
    is_probe = isinstance(connection.settings_dict["OPTIONS"].get("factory"), _JournalWatch)
    if is_probe or connection.alias != queue_alias():
        return
    wanted = _wanted.setdefault(str(connection.settings_dict["NAME"]), _Wanted())
    wanted.immediate &= connection.transaction_mode is None
    if wanted.wal:
        _probe(connection, wanted)
    _set_transaction_mode(connection)


def _on_request(
    environ: Mapping[str, object] | None = None,
    scope: Mapping[str, object] | None = None,
    **kwargs: object,
) -> None:
    method = (environ or {}).get("REQUEST_METHOD") or (scope or {}).get("method")
    _request.only_reads = method in ("GET", "HEAD", "OPTIONS")
    _set_transaction_mode(queue_connection())


def _set_transaction_mode(db: Any) -> None:
    wanted = _wanted.get(str(db.settings_dict["NAME"]))
    if wanted and wanted.immediate and "transaction_mode" not in db.settings_dict["OPTIONS"]:
        # If each page view took the one write lock, the site would serve them one at a time.
        is_page_view = db.settings_dict["ATOMIC_REQUESTS"] and _request.only_reads
        # The attribute is undocumented, but Django reads the option only before it connects.
        db.transaction_mode = "DEFERRED" if is_page_view else "IMMEDIATE"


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
    options = {**options, "factory": watch, "timeout": _PATIENCE}
    with closing(type(db)({**db.settings_dict, "OPTIONS": options}, db.alias)) as probe:
        try:
            with probe.cursor() as cursor:
                wanted.immediate &= vars(probe)["transaction_mode"] is None
                # Django copies and deletes a test database's file without its log.
                wanted.wal &= not (watch.saw_choice or is_test_database(db))
                # This fails if the database is read-only.
                cursor.execute("BEGIN IMMEDIATE")
                cursor.execute("ROLLBACK")
                if wanted.wal:
                    cursor.execute("PRAGMA journal_mode = WAL")
                    wanted.wal = False
        except Error as error:
            if getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_READONLY"):
                wanted.wal = wanted.immediate = False
