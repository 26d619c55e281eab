"""Runs an `atomic=True` task: its writes and its success commit together, or not at all."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from django_bgtasks.db import errors, queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.transactions import locking, transaction, write_transaction
from django_bgtasks.exceptions import ClaimLost, Interruption
from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store import complete, progress
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.database import OUTAGES


class NeverBegan(BaseException):
    """The task's transaction could not be opened, so its body did not run."""


class CommitUnconfirmed(Interruption):
    """The task may have committed. The completer finds out before it writes an outcome."""


def call(body: Callable[[Attempt], object], attempt: Attempt) -> object:
    """Call `body`, record its success in the same transaction, and return its result."""
    attempt.is_atomic = True
    db = queue_connection()
    with ExitStack() as open_transaction:
        try:
            open_transaction.enter_context(write_transaction())
            queue_dialect().set_keepalives(db)
        except OUTAGES as error:
            raise NeverBegan from error
        # Registered first, so that an error in one of the body's own callbacks cannot skip it.
        db.on_commit(lambda: setattr(attempt, "is_recorded", True))
        result = body(attempt)
        # Under REPEATABLE READ, writing progress here would conflict with the completer's writes.
        last_progress, attempt.progress = attempt.progress, None
        if complete.record([attempt], wait=True).lost:
            raise ClaimLost("Another worker has taken the task over.")
        _commit(open_transaction, attempt)
    # Inside a middleware's transaction that was only a savepoint, and the commit is yet to come.
    attempt.is_recorded |= not db.in_atomic_block
    if last_progress is not None:
        db.on_commit(lambda: progress.write({attempt: last_progress}))
    return result


def _commit(open_transaction: ExitStack, attempt: Attempt) -> None:
    """Commit. If the connection fails meanwhile, raise only if the commit may not have happened."""
    db = queue_connection()
    # Django drops the callbacks of a commit that raises, and has no other way to get at them.
    callbacks = list(db.run_on_commit)
    try:
        open_transaction.close()
    except OUTAGES as error:
        if attempt.is_recorded or errors.is_conflict(error):
            raise
        has_committed = _has_committed(attempt)
        if has_committed is None:
            raise CommitUnconfirmed(f"The database did not confirm the commit: {error}") from error
        if not has_committed:
            raise
        for _, callback, robust in callbacks:
            db.on_commit(callback, robust=robust)


def _has_committed(attempt: Attempt) -> bool | None:
    """Read the task's row. Return None if the database is down, or the row is still locked."""
    with suppress(*OUTAGES), transaction():
        if row := locking(Task.objects.filter(pk=attempt.id)).values_list("status", "attempts"):
            return row[0] == (Status.SUCCEEDED, attempt.number)
    return None
