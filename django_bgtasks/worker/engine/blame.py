"""Tells the database errors for which a task spends no retry."""

from collections.abc import Iterator

from django.db import OperationalError

from django_bgtasks.exceptions import Fail, Interruption, Retry, Snooze
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.reuse import NoConnection

# A serialization failure and a deadlock, after which the server asks for the transaction again.
_POSTGRES_CONFLICTS = ("40001", "40P01")
# A deadlock, and MariaDB's "record has changed since last read".
_MYSQL_CONFLICTS = ((1213,), (1020,))
# A task that conflicts time after time must come to an end.
_FREE_ATTEMPTS = 100


def is_blameless(attempt: Attempt, error: BaseException) -> bool:
    """Whether the attempt got no connection, or is atomic and was undone by a conflict.

    The queue's own write is part of an atomic task's transaction. The server may report a
    conflict with it at any later statement, of any task, so the task's own cannot be told apart.
    """
    if attempt.was_forced or isinstance(error, Fail | Retry | Snooze | Interruption):
        return False
    may_conflict = attempt.is_atomic and attempt.number - attempt.failures <= _FREE_ATTEMPTS
    return any(
        isinstance(each, NoConnection) or (may_conflict and _is_conflict(each))
        for each in _chain(error)
    )


def _is_conflict(error: BaseException) -> bool:
    if isinstance(error, OperationalError) and error.args[:1] in _MYSQL_CONFLICTS:
        return True
    return getattr(error, "sqlstate", None) in _POSTGRES_CONFLICTS


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
