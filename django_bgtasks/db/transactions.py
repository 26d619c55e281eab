"""Short transactions that behave the same on every database."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from django.db import OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet
from django.db.transaction import atomic

from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sqlite_lock import FairWriter
from django_bgtasks.db.tuning import ON_BEGIN, READ_COMMITTED

P = ParamSpec("P")
R = TypeVar("R")
Rows = TypeVar("Rows", bound="QuerySet[Any, Any]")

# Rows in one transaction: few enough that nothing waits long on their locks.
BATCH = 1000
_DEADLOCK_TRIES = 10
# A key in the settings of a worker's private connections: a lock that they take turns by.
TURNS = "BGTASKS_TURNS"
_sqlite_writer = FairWriter()


@contextmanager
def write_transaction() -> Iterator[None]:
    """`atomic()` on the queue's database, which on SQLite takes the write lock up front."""
    db: Any = queue_connection()
    if db.vendor != "sqlite" or db.in_atomic_block:
        with atomic(db.alias):
            yield
        return
    # A transaction that reads first fails at once, with no wait, if another wrote in between.
    db.ensure_connection()
    configured = db.transaction_mode
    db.transaction_mode = "IMMEDIATE"
    try:
        with _sqlite_writer.transaction(db.alias):
            yield
    finally:
        db.transaction_mode = configured


@contextmanager
def transaction() -> Iterator[None]:
    """A write transaction in which each statement sees what others have committed."""
    db = queue_connection()
    on_begin = _on_begin(db) if db.get_autocommit() else ""
    with db.settings_dict.get(TURNS) or nullcontext(), write_transaction():
        if on_begin:
            with db.cursor() as cursor:
                cursor.execute(on_begin)
        yield


def _on_begin(db: BaseDatabaseWrapper) -> str:
    # On PostgreSQL, Django leaves the default level to the server and the role.
    is_stricter_mysql = db.vendor == "mysql" and "isolation_level" in db.settings_dict["OPTIONS"]
    usual = READ_COMMITTED if db.vendor == "postgresql" or is_stricter_mysql else ""
    return str(db.settings_dict.get(ON_BEGIN, usual))


def transactional(function: Callable[P, R]) -> Callable[P, R]:
    """Run in a transaction, again after a deadlock, unless that undid a caller's work too."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        for _ in range(_DEADLOCK_TRIES - 1 if queue_connection().get_autocommit() else 0):
            try:
                with transaction():
                    return function(*args, **kwargs)
            except OperationalError as error:
                if not _is_deadlock(error):
                    raise
        with transaction():
            return function(*args, **kwargs)

    return run


def _is_deadlock(error: OperationalError) -> bool:
    return error.args[:1] == (1213,) or getattr(error.__cause__, "sqlstate", None) == "40P01"


def locking(rows: Rows, *, skip_locked: bool = True) -> Rows:
    """Lock `rows` as they are read. On SQLite the transaction already holds the only lock."""
    # The weaker lock leaves foreign keys to a task free to be checked.
    no_key = queue_connection().features.has_select_for_no_key_update
    return rows.select_for_update(skip_locked=skip_locked, no_key=no_key)
