"""Reads and writes an attempt's checkpoint rows, in step with the task's own transactions."""

import logging
import time
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import TypeVar

from django.db import InterfaceError, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store import checkpoints
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.checkpoints import MAIN, Entry, Setbacks

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Seconds that a read or write waits for a database that is away, before the task sees the error.
OUTAGE_TIMEOUT = 60.0
# An attempt remembers about this many rows. A task that has more queries for each.
_MOST_KNOWN = 2000


def open_transactions() -> list[BaseDatabaseWrapper]:
    return [db for db in connections.all(initialized_only=True) if db.in_atomic_block]


class RollbackDetector:
    """Tells whether an `atomic()` block that was open when it was made has been rolled back."""

    def __init__(self) -> None:
        self._uncommitted: dict[BaseDatabaseWrapper, Callable[[], object]] = {}
        for db in open_transactions():
            self._uncommitted[db] = partial(self._uncommitted.pop, db, None)
            transaction.on_commit(self._uncommitted[db], db.alias)

    @property
    def saw_rollback(self) -> bool:
        # Django has no hook for a rollback, and a block that is still open looks just like a new
        # one. The only trace is that the block's callbacks leave this undocumented list.
        return any(
            all(pending[1] is not callback for pending in reversed(db.run_on_commit))
            for db, callback in list(self._uncommitted.items())
        )


class Storage:
    """Stores one attempt's checkpoints, steps and loop places, and outlasts a short outage."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        # By row name, the functions that save what must still be stored when the attempt ends.
        self.unsaved: dict[str, Callable[[], None]] = {}
        self._has_written = self._has_advanced = False
        self._began_with: tuple[str | None, Setbacks] | None = None
        # The task's rows by name, read on first use. A value of None has to be queried.
        self._known: dict[str, str | None] = {}
        # A first attempt finds no rows, and so need not look.
        self._has_read = self._knows_all_names = attempt.number == 1
        attempt.before_end = self._end

    def read(self, name: str) -> str | None:
        if not self._has_read:
            rows = self._with_retries(partial(checkpoints.read_short, self.attempt.id, _MOST_KNOWN))
            self._known = rows | self._known
            self._has_read, self._knows_all_names = True, len(rows) < _MOST_KNOWN
        if name not in self._known and self._knows_all_names:
            return None
        if (text := self._known.get(name)) is not None:
            return text
        return self._with_retries(partial(checkpoints.read, self.attempt.id, name))

    @cached_property
    def old_places(self) -> dict[str, str]:
        """The loop places that 0.1 stored and that no loop of this attempt has taken, by name."""
        if self.attempt.number == 1:
            return {}
        return self._with_retries(partial(checkpoints.read_old_places, self.attempt.id))

    def read_group(self, group: str) -> dict[str, str]:
        return self._with_retries(partial(checkpoints.read_group, self.attempt.id, group))

    def write(self, entries: Collection[Entry], obsolete: Collection[str], advances: bool) -> None:
        """Store steps and loop places. Work that `advances` resets the retry and crash counts."""
        self._has_advanced |= advances
        self._write(entries, obsolete, Setbacks() if advances else None)

    def write_with(self, query: Callable[[], T], name: str) -> T:
        """Run a query that may store the row `name`, and reset the counts."""
        self._note_changed([name])
        self._has_written = True
        return self._with_retries(query)

    def write_checkpoint(self, text: str) -> None:
        if self._began_with is None:
            self._began_with = self.read(MAIN), self._setbacks()
        first_text, first_counts = self._began_with
        # A task that goes through the same checkpoints on every attempt must run out of retries.
        counts: Setbacks | None = Setbacks()
        if text == first_text:
            counts = None if self._has_advanced else first_counts
        self._write([Entry(MAIN, text)], (), counts)

    def _write(
        self, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
    ) -> None:
        # On the queue's database the write is part of the task's open transaction.
        # It cannot be part of one on another database, so it follows that one's commit.
        for db in open_transactions():
            if db.alias != queue_alias():
                transaction.on_commit(partial(self._write, entries, obsolete, counts), db.alias)
                return
        self._note_changed([*obsolete, *(entry.name for entry in entries)])
        self._has_written = True
        self._with_retries(partial(checkpoints.write, self.attempt, entries, obsolete, counts))
        if not queue_connection().in_atomic_block:
            for name in obsolete:
                self._known.pop(name, None)

    def _note_changed(self, names: Collection[str]) -> None:
        # Their values are not noted, as the task may yet roll the write back.
        self._known.update(dict.fromkeys(names))
        if len(self._known) > 2 * _MOST_KNOWN:
            self._known, self._has_read, self._knows_all_names = {}, True, False

    def _setbacks(self) -> Setbacks:
        return self._with_retries(partial(checkpoints.setbacks, self.attempt.id))

    def _with_retries(self, query: Callable[[], T]) -> T:
        """Run `query`, and try again during an outage or after the connection was dropped."""
        db = queue_connection()
        sleep, deadline = IdleSleep(0.05, 1), time.monotonic() + OUTAGE_TIMEOUT
        while True:
            try:
                return query()
            except (OperationalError, InterfaceError):
                if db.in_atomic_block or time.monotonic() > deadline:
                    raise
                if db.connection is not None and not db.is_usable():
                    db.close()
            if self.attempt.interruption is not None:
                deadline = 0  # Someone is waiting for the task to stop: one more try.
            time.sleep(sleep.next())

    def _end(self) -> None:
        try:
            for save in list(self.unsaved.values()):
                save()
            if self._has_written and self.attempt.failures:
                # Read back, as the task may have rolled back the write that reset it.
                self.attempt.failures = self._setbacks().failures
        except (Exception, ClaimLost) as error:
            logger.warning(
                "%s #%d could not save its place: %r", self.attempt.name, self.attempt.id, error
            )
