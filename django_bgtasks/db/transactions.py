"""Runs short transactions that behave the same on every database."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from math import inf
from typing import Any, ParamSpec, TypeVar

from django.db import OperationalError
from django.db.models import QuerySet
from django.db.transaction import atomic

from django_bgtasks.db import errors, queue_dialect
from django_bgtasks.db.alias import queue_connection

P = ParamSpec("P")
T = TypeVar("T")
Rows = TypeVar("Rows", bound="QuerySet[Any, Any]")

# Rows in one transaction: few enough that nothing waits long on their locks.
BATCH = 1000
_DEADLOCK_TRIES = 10


def write_transaction() -> AbstractContextManager[None]:
    """Return `atomic()` for the queue's database. On SQLite it takes the write lock up front."""
    return queue_dialect().write_transaction(queue_connection())


@contextmanager
def transaction() -> Iterator[None]:
    """Open a write transaction in which each statement sees what others have committed."""
    db, dialect = queue_connection(), queue_dialect()
    is_outermost = db.get_autocommit()
    with dialect.write_transaction(db):
        if is_outermost:
            dialect.begin(db)
        yield


def transactional(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in a `transaction()`, and again after a deadlock.

    Inside a caller's transaction it runs only once, as a deadlock undoes the caller's work too.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_DEADLOCK_TRIES - 1 if queue_connection().get_autocommit() else 0):
            try:
                with transaction():
                    return function(*args, **kwargs)
            except OperationalError as error:
                if not errors.is_deadlock(error):
                    raise
        with transaction():
            return function(*args, **kwargs)

    return run


def locking(rows: Rows, *, skip_locked: bool = True) -> Rows:
    """Lock `rows` as they are read. On SQLite the transaction already holds the only lock."""
    return rows.select_for_update(skip_locked=skip_locked, no_key=_leaves_key_free())


def for_update(*, skip_locked: bool = False) -> str:
    """Return the clause that does for raw SQL what `locking` does for a queryset."""
    db = queue_connection()
    if not db.features.has_select_for_update:
        return ""
    return db.ops.for_update_sql(skip_locked=skip_locked, no_key=_leaves_key_free())


def _leaves_key_free() -> bool:
    """Return whether to take the weaker lock, which lets foreign keys to the row be checked."""
    return queue_connection().features.has_select_for_no_key_update


def skip_blocked(
    action: Callable[[list[T]], object], items: list[T], *, give_up_after: float = inf
) -> list[T]:
    """Apply `action` to the items for which it need not wait for a lock. Return the others.

    This is for the locks that SKIP LOCKED cannot pass over: an insert waits for an uncommitted
    row with the same unique key, and a delete for the rows that it cascades to. On MariaDB even
    scanning past a locked row counts.

    Call it in a transaction. A part that meets a lock is undone and halved, `give_up_after` times.
    """
    if not items:
        return []
    db = queue_connection()
    blocked: list[T] = []
    parts = [items]
    with queue_dialect().shortest_lock_waits(db):
        while parts:
            part = parts.pop()
            try:
                with atomic(db.alias):
                    action(part)
            except OperationalError as error:
                if not errors.is_lock_timeout(error):
                    raise
                give_up_after -= 1
                if (half := len(part) // 2) and give_up_after > 0:
                    parts += [part[half:], part[:half]]
                else:
                    blocked += part
    return blocked
