"""Giving up at once on the locks that SKIP LOCKED cannot pass over.

An insert waits for an uncommitted row with the same unique key, and a delete waits for the rows
that it cascades to. A caller's transaction can hold either for as long as it likes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import TypeVar

from django.db import OperationalError
from django.db.transaction import atomic

from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.sql import execute, fetch

T = TypeVar("T")

# How to read the limit on a wait, how to set it, and its least value. To PostgreSQL 0 means none.
# MariaDB takes 0 as it is, and MySQL rounds it up to a second.
_TIMEOUTS = {
    "postgresql": ("SHOW lock_timeout", "SELECT set_config('lock_timeout', %s, true)", "1ms"),
    "mysql": ("SELECT @@innodb_lock_wait_timeout", "SET innodb_lock_wait_timeout = %s", 0),
}


def skip_blocked(
    action: Callable[[list[T]], object], items: list[T], *, give_up_after: float = inf
) -> list[T]:
    """Apply `action` to the items for which it need not wait for a lock. Return the others.

    Call it in a transaction. A part that meets a lock is undone and halved, `give_up_after` times.
    On MariaDB a statement that only scans past a locked row counts as meeting it.
    """
    if not items:
        return []
    blocked: list[T] = []
    parts = [items]
    with _shortest_waits():
        while parts:
            part = parts.pop()
            try:
                with atomic(queue_alias()):
                    action(part)
            except OperationalError as error:
                if not _is_timeout(error):
                    raise
                give_up_after -= 1
                if (half := len(part) // 2) and give_up_after > 0:
                    parts += [part[half:], part[:half]]
                else:
                    blocked += part
    return blocked


@contextmanager
def _shortest_waits() -> Iterator[None]:
    db = queue_connection()
    if db.vendor == "sqlite":
        # The transaction holds the only lock already.
        yield
        return
    read, write, shortest = _TIMEOUTS[db.vendor]
    [usual] = fetch(read)
    execute(write, [shortest])
    try:
        yield
    finally:
        if not db.needs_rollback:
            execute(write, usual)


def _is_timeout(error: OperationalError) -> bool:
    return error.args[:1] == (1205,) or getattr(error.__cause__, "sqlstate", None) == "55P03"
