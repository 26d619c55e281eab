"""An attempt's reads and writes of checkpoints, kept in step with the task's own transactions."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from django.db import InterfaceError, OperationalError, connections

from django_bgtasks.backoff import IdleSleep
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.job import Job
from django_bgtasks.store import checkpoints, tables
from django_bgtasks.store.checkpoints import Entry, Setbacks

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long a read or write waits for a database that is away, before the task sees the error.
PATIENCE = 60.0


def _open_transactions() -> list[Any]:
    """Return this thread's connections that are inside `atomic()`, a `TestCase`'s own aside."""
    return [
        db
        for db in connections.all(initialized_only=True)
        if any(not getattr(block, "_from_testcase", False) for block in db.atomic_blocks)
    ]


class Witness:
    """Tells later whether the transactions that are open now were rolled back.

    Django has no signal for that, but it drops a block's `on_commit` callbacks when it is.
    """

    def __init__(self) -> None:
        self._awaited: dict[Any, Callable[[], object]] = {}
        for db in _open_transactions():
            self._awaited[db] = partial(self._awaited.pop, db, None)
            db.on_commit(self._awaited[db])

    @property
    def saw_rollback(self) -> bool:
        return any(
            all(pending[1] is not callback for pending in reversed(db.run_on_commit))
            for db, callback in list(self._awaited.items())
        )


class Journal:
    def __init__(self, job: Job) -> None:
        self.job = job
        # For each loop with finished items that are not stored yet, the function that stores them.
        self.unsaved: dict[str, Callable[[], None]] = {}
        self._has_written = self._has_advanced = False
        self._began_with: tuple[str | None, Setbacks] | None = None
        job.before_end = self._end

    def read(self, name: str) -> str | None:
        return self._patiently(partial(checkpoints.read, self.job.id, name))

    def read_scope(self, scope: str) -> dict[str, str]:
        return self._patiently(partial(checkpoints.read_scope, self.job.id, scope))

    def write(self, entries: Collection[Entry], obsolete: Collection[str], advances: bool) -> None:
        """Store the work of steps and loops. If it `advances`, earlier setbacks are forgiven."""
        self._has_advanced |= advances
        self._write(entries, obsolete, Setbacks() if advances else None)

    def write_main(self, text: str) -> None:
        if self._began_with is None:
            self._began_with = self.read(checkpoints.MAIN), self._setbacks()
        first_text, first_counts = self._began_with
        # A task that goes through the same checkpoints on every attempt must run out of retries.
        counts: Setbacks | None = Setbacks()
        if text == first_text:
            counts = None if self._has_advanced else first_counts
        self._write([Entry(checkpoints.MAIN, text)], (), counts)

    def _write(
        self, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
    ) -> None:
        # On the queue's database the write shares the fate of the task's open transaction.
        # It cannot be part of one on another database, so it follows that one's commit.
        for db in _open_transactions():
            if db.alias != tables.alias():
                db.on_commit(partial(self._write, entries, obsolete, counts))
                return
        self._has_written = True
        self._patiently(partial(checkpoints.write, self.job, entries, obsolete, counts))

    def _setbacks(self) -> Setbacks:
        return self._patiently(partial(checkpoints.setbacks, self.job.id))

    def _patiently(self, query: Callable[[], T]) -> T:
        """Outlast an outage, or a connection that was dropped during a long piece of work."""
        db: Any = tables.connection()
        sleep, deadline = IdleSleep(0.05, 1), time.monotonic() + PATIENCE
        while True:
            try:
                return query()
            except (OperationalError, InterfaceError):
                if db.in_atomic_block or time.monotonic() > deadline:
                    raise
                if db.connection is not None and not db.is_usable():
                    db.close()
            if self.job.interruption is not None:
                deadline = 0  # Someone is waiting for the task to stop: one more try.
            time.sleep(sleep.next())

    def _end(self) -> None:
        try:
            for save in list(self.unsaved.values()):
                save()
            if self._has_written:
                # Read back, as the task may have rolled back the write that reset it.
                self.job.failures = self._setbacks().failures
        except (Exception, ClaimLost) as error:
            logger.warning("%s #%d could not save its place: %r", self.job.name, self.job.id, error)
