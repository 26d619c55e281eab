"""Gives tasks the autocommit that they have in a worker, inside a test's transaction."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest import mock

from django.db import connections

from django_bgtasks.worker.slate import left_open_error


class _Disguise:
    """Hides an open transaction from Django, and turns the ones begun inside it into savepoints.

    Django's own code then decides when `on_commit` callbacks run, and what an error undoes.
    """

    def __init__(self, db: Any) -> None:
        self.db = db

    @contextmanager
    def worn(self) -> Iterator[None]:
        self.db.validate_no_broken_transaction()
        replaced = mock.patch.multiple(
            self.db,
            autocommit=True,
            in_atomic_block=False,
            commit_on_exit=True,
            needs_rollback=False,
            atomic_blocks=[],
            savepoint_ids=[],
            run_on_commit=[],
            close=lambda: None,
            _set_autocommit=self._set_autocommit,
            _commit=self._commit,
            _rollback=self._rollback,
            # SQLite's way to begin.
            _start_transaction_under_autocommit=lambda: self._set_autocommit(False),
            create=True,
        )
        with replaced, self.db.execute_wrapper(self._execute):
            yield

    def _set_autocommit(self, autocommit: bool) -> None:
        if autocommit and not self.db.autocommit:
            self._send("RELEASE SAVEPOINT bgtasks_transaction")
        elif self.db.autocommit and not autocommit:
            self._send("SAVEPOINT bgtasks_transaction")

    def _commit(self) -> None:
        if not self.db.autocommit:
            self._send("RELEASE SAVEPOINT bgtasks_transaction")
            self._send("SAVEPOINT bgtasks_transaction")

    def _rollback(self) -> None:
        if not self.db.autocommit:
            self._send("ROLLBACK TO SAVEPOINT bgtasks_transaction")

    def _execute(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        # Only a transaction's first statement may choose its isolation level.
        if isinstance(sql, str) and sql.upper().startswith("SET TRANSACTION ISOLATION"):
            return None
        if self.db.vendor != "postgresql" or not self.db.autocommit:
            return execute(sql, *rest)
        # On PostgreSQL, one failed statement would abort the whole of the test's transaction.
        self._send("SAVEPOINT bgtasks_statement")
        try:
            return execute(sql, *rest)
        except BaseException:
            self._send("ROLLBACK TO SAVEPOINT bgtasks_statement")
            raise
        finally:
            self._send("RELEASE SAVEPOINT bgtasks_statement")

    def _send(self, sql: str) -> None:
        with self.db.wrap_database_errors, closing(self.db.connection.cursor()) as cursor:
            cursor.execute(sql)


@contextmanager
def pretended() -> Iterator[None]:
    """Make each of this thread's connections that is in a transaction seem not to be."""
    with ExitStack() as stack:
        for db in _in_transaction():
            stack.enter_context(_Disguise(db).worn())
        yield


def roll_back_leftovers() -> None:
    """Undo a transaction that a task left open, and raise, as a worker does."""
    for db in (left_open := _in_transaction()):
        db.in_atomic_block, db.atomic_blocks, db.savepoint_ids = False, [], []
        db.rollback()
        db.set_autocommit(True)
    if left_open:
        raise left_open_error(left_open[0].alias)


def _in_transaction() -> list[Any]:
    return [
        db
        for db in connections.all(initialized_only=True)
        if db.connection is not None and not db.get_autocommit()
    ]
