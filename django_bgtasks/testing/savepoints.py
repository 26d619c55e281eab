"""Gives tasks a worker's autocommit inside a test's transaction, by means of savepoints.

No documented interface of Django does that. Inside a `TestCase`, `on_commit` callbacks never run
when a task's own block ends, and one failed `save()` spoils the whole transaction. So tasks get a
second database wrapper, new and in autocommit mode, on the session of the test's own.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db import dialect_of
from django_bgtasks.worker.thread_connections import left_open_error

# These are undocumented, but `assertNumQueries` sees a task's queries only through them.
_SHARED_WITH_THE_TEST = ("queries_log", "force_debug_cursor")


class _SavepointConnection:
    """Acts as a DB-API connection whose transactions are savepoints in another's open one.

    What Django assigns to switch a driver's autocommit stays on this object, and so does nothing.
    """

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._savepoint = f"bgtasks_{id(self)}"
        self._has_begun = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection, name)

    def autocommit(self, value: bool) -> None:
        """Ignore the switch, which in mysqlclient is a method."""

    def set_in_transaction(self, value: bool) -> None:
        if value != self._has_begun:
            self._send("SAVEPOINT" if value else "RELEASE SAVEPOINT")
            self._has_begun = value

    def commit(self) -> None:
        if self._has_begun:
            self._send("RELEASE SAVEPOINT")
            self._send("SAVEPOINT")

    def rollback(self) -> None:
        if self._has_begun:
            self._send("ROLLBACK TO SAVEPOINT")

    def _send(self, command: str) -> None:
        # This bypasses Django's cursor, so that a test does not count it as a task's query.
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(f"{command} {self._savepoint}")


class _TaskWrapper(BaseDatabaseWrapper):
    """Is mixed into the database wrapper that tasks use in place of the test's."""

    def set_autocommit(self, autocommit: bool, *args: object, **kwargs: object) -> None:
        if not self.in_atomic_block:
            with self.wrap_database_errors:
                self.connection.set_in_transaction(not autocommit)
        # The other arguments would have SQLite send BEGIN.
        super().set_autocommit(autocommit)

    def close(self) -> None:
        """Leave the session open, as it is the test's."""


def _isolate_statement(
    execute: Callable[..., object], sql: object, params: object, many: bool, context: dict[str, Any]
) -> object:
    """Keep a task's statement from spoiling the test's transaction."""
    # Only a transaction's first statement may choose its isolation level.
    if isinstance(sql, str) and sql.upper().startswith("SET TRANSACTION ISOLATION"):
        return None
    db = context["connection"]
    if not dialect_of(db).error_aborts_transaction or not db.get_autocommit():
        return execute(sql, params, many, context)
    # On PostgreSQL, one failed statement would abort the whole of the test's transaction.
    statement = _SavepointConnection(db.connection)
    statement.set_in_transaction(True)
    try:
        return execute(sql, params, many, context)
    except BaseException:
        statement.rollback()
        raise
    finally:
        statement.set_in_transaction(False)


def _wrapper_for_tasks(db: BaseDatabaseWrapper) -> BaseDatabaseWrapper:
    # An eager task may enqueue another inside a transaction of its own.
    bases = (type(db),) if isinstance(db, _TaskWrapper) else (_TaskWrapper, type(db))
    wrapper_class = type("DatabaseWrapper", bases, {})
    wrapper: BaseDatabaseWrapper = wrapper_class(db.settings_dict, db.alias)
    wrapper.get_connection_params()  # Backends read their options here.
    wrapper.connection = _SavepointConnection(db.connection)
    wrapper.set_autocommit(True)
    for name in _SHARED_WITH_THE_TEST:
        setattr(wrapper, name, getattr(db, name))
    wrapper.execute_wrappers = [*db.execute_wrappers, _isolate_statement]
    return wrapper


@contextmanager
def autocommit() -> Iterator[None]:
    """Hide each transaction that is open on this thread, until the block ends."""
    hidden = _in_transaction()
    try:
        for db in hidden:
            connections[db.alias] = _wrapper_for_tasks(db)
        yield
    finally:
        for db in hidden:
            connections[db.alias] = db


def roll_back_leftovers() -> None:
    """Undo a transaction that a task left open, and raise, as a worker does."""
    for db in (left_open := _in_transaction()):
        while db.in_atomic_block:
            transaction.set_rollback(True, db.alias)
            transaction.atomic(db.alias).__exit__(None, None, None)
        transaction.rollback(db.alias)
        transaction.set_autocommit(True, db.alias)
    if left_open:
        raise left_open_error(left_open[0].alias)


def _in_transaction() -> list[BaseDatabaseWrapper]:
    return [
        db
        for db in connections.all(initialized_only=True)
        if db.connection is not None and not db.get_autocommit()
    ]
