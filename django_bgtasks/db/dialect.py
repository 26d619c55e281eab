"""Lists what differs by database. `postgres`, `mysql` and `sqlite` each fill in their part."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models import Model
from django.db.transaction import atomic

from django_bgtasks.conf import settings

# The values of a query's placeholders, of whatever types the driver takes.
Parameters = Sequence[Any] | Mapping[str, Any]

# An action for `on_duplicate_sql` that locks the row that is there and changes nothing.
ONLY_LOCK = "UPDATE SET attempts = bgtasks_task.attempts"
READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"


def network_timeout() -> float:
    """Return the seconds of silence after which a connection counts as dead."""
    # An hour at most, as the kernel refuses very long keepalive times.
    return min(max(settings.DEAD_AFTER, 5.0), 3600.0)


@dataclass
class BulkInsert:
    """Many rows to insert, given column by column."""

    model: type[Model]
    # The columns that have one value for all rows, and those that have a value for each.
    shared: Mapping[str, object]
    varying: Mapping[str, Sequence[object]]
    # If set, a row whose `unique_key` is taken only locks the row that has it, so that no worker
    # starts that task before the commit. The ids that are returned then mean nothing.
    skips_duplicates: bool = False
    # Work that the calling thread may do while it waits for the server.
    meanwhile: Callable[[], None] | None = None

    @property
    def head(self) -> str:
        columns = ", ".join([*self.shared, *self.varying])
        return f"INSERT INTO {self.model._meta.db_table} ({columns})"

    @property
    def placeholders(self) -> str:
        return f"({', '.join(['%s'] * (len(self.shared) + len(self.varying)))})"

    def rows(self) -> list[tuple[Any, ...]]:
        shared = tuple(self.shared.values())
        return [shared + own for own in zip(*self.varying.values(), strict=True)]


class Dialect:
    """What one kind of database can do, and how to ask for it.

    It keeps no connection. The defaults are harmless on any database that a task may use.
    """

    # The queue can live on this database.
    is_supported = False
    # One process can wake another with NOTIFY.
    has_notify = False
    # The statements in `postgres_batches` can claim, or finish, a whole batch at once.
    has_batch_statements = False
    # A condition such as `(a, b) > (1, 2)` starts an index scan at that place.
    seeks_by_row_comparison = False
    # `GROUP BY` on an index's first columns jumps from one value to the next.
    has_loose_index_scan = False
    # A list can be passed as one parameter, and joined with `unnest()` and `LATERAL`.
    has_arrays = False
    # A unique key, and the gap before it, is locked apart from its row.
    locks_index_entries = False
    # `LOWER()` and `LIKE` know the case of ASCII letters only.
    folds_only_ascii = False
    # After a statement fails, its transaction can only be rolled back.
    error_aborts_transaction = False
    # The database is a file that the process opens itself, so connecting costs next to nothing.
    is_embedded = False
    # The server's socket becomes readable when it ends a session.
    has_socket = False

    # SQL

    # Ends an INSERT that leaves a row with the same id as it is.
    keep_existing_sql = "ON CONFLICT (id) DO NOTHING"

    # What reads the database's clock, and the format of a constant that can take its place.
    _clock: str
    _constant: str
    _now = "{clock}"
    _later: str
    _until: str

    def at(self, now: datetime) -> Self:
        """Return a copy whose SQL has `now`, which is in UTC, in place of the database's time."""
        fixed = copy(self)
        fixed._clock = now.strftime(self._constant)
        return fixed

    def now_sql(self, plus_seconds: str | None = None) -> str:
        """Return SQL for the database's time, plus the seconds that `plus_seconds` evaluates to."""
        template = self._now if plus_seconds is None else self._later
        return template.format(plus_seconds, clock=self._clock)

    def until_sql(self, instant: str) -> str:
        """Return SQL for the seconds from now to `instant`, negative once it has passed."""
        return self._until.format(instant, clock=self._clock)

    def utc_sql(self, instant: str) -> str:
        """Return SQL for `instant` as a naive time in UTC, whatever the session's time zone."""
        return instant

    def byte_length_sql(self, column: str) -> str:
        """Return SQL for the size of a text column in bytes."""
        return f"octet_length({column})"

    def ordered_equals_sql(self, column: str, value: str) -> str:
        """Return SQL for `column = value` that lets `ORDER BY column, id` choose the index."""
        return f"{column} = {value}"

    def table_by_index_sql(self, table: str, index: str) -> str:
        """Return `table` for a FROM clause, held to `index` where a scan locks all it passes."""
        return table

    def on_duplicate_sql(self, action: str) -> str:
        """Return the clause of an INSERT that says what to do if its `unique_key` is taken."""
        return f"ON CONFLICT (unique_key) WHERE unique_key IS NOT NULL DO {action}"

    def upsert_sql(self, key: Sequence[str], changed: Sequence[str]) -> str:
        """Return the clause of an INSERT that sets `changed` in a row that has the same `key`."""
        changes = ", ".join(f"{column} = excluded.{column}" for column in changed)
        return f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}"

    # Writing

    def insert_many(self, cursor: CursorWrapper, insert: BulkInsert) -> Sequence[int]:
        """Insert the rows in the quickest way that the database has. Return their ids in order."""
        raise NotImplementedError

    def delete_sql(self, table: str, key: str, id_list: str) -> str:
        """Return a DELETE by primary key that waits for no lock on any other row."""
        return f"DELETE FROM {table} WHERE {key} IN ({id_list})"

    # Transactions

    def write_transaction(self, db: BaseDatabaseWrapper) -> AbstractContextManager[None]:
        """Return an `atomic()` in which it is safe to read first and then write."""
        return atomic(db.alias)

    def begin(self, db: BaseDatabaseWrapper) -> None:
        """Have the queue's own transaction, which has just opened, see what others commit."""

    def shortest_lock_waits(self, db: BaseDatabaseWrapper) -> AbstractContextManager[None]:
        """Make the statements in the block fail rather than wait for a row's lock."""
        return nullcontext()

    def set_keepalives(self, db: BaseDatabaseWrapper) -> None:
        """Have the server end the open transaction, and free its locks, if this host vanishes."""

    # Connections

    def timeout_options(self, timeout: float) -> dict[str, int]:
        """Return the driver's options that give up on a server that has vanished."""
        return {"connect_timeout": math.ceil(timeout)} if self.has_socket else {}

    def set_up_for_worker(self, db: BaseDatabaseWrapper, timeout: float) -> None:
        """Adapt a worker's private connection, before it connects."""

    def set_read_timeout(self, db: BaseDatabaseWrapper, timeout: float) -> None:
        """Where `cut` cannot work, have `db` give up by itself soon after `timeout`."""

    def cut(self, db: BaseDatabaseWrapper) -> None:
        """Break the connection on which another thread waits, without asking the server."""

    def prepare_to_cancel(self, db: BaseDatabaseWrapper) -> None:
        """Note what `cancel_query` will need. Call it on the thread that has just connected."""

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        """Stop the query that another thread is running on `db`. This may block, or raise."""

    def is_in_transaction(self, db: BaseDatabaseWrapper) -> bool:
        """Return whether the driver knows of an open transaction, as after a raw BEGIN."""
        return False

    def end_session(self, db: BaseDatabaseWrapper) -> None:
        """End the session ahead of `db.close()`, where a pool would otherwise pass it on."""

    def poll_for_locks(self, db: BaseDatabaseWrapper) -> None:
        """Where locks have no queue, make `db` fail fast with `errors.is_busy` so it can retry.

        Call it before `db` connects.
        """

    # Setup

    def is_in_memory(self, db: BaseDatabaseWrapper) -> bool:
        """Return whether the database exists only in this process's memory."""
        return False

    def needed_driver(self, db: BaseDatabaseWrapper) -> str | None:
        """If the driver is too old, say which is needed and which this is. This opens nothing."""
        return None

    def needed_server(self, db: BaseDatabaseWrapper) -> str | None:
        """If the database is too old, say which is needed."""
        return None

    def storage_sql(self, db: BaseDatabaseWrapper, tables: Iterable[str]) -> Collection[str]:
        """Return the statements with which the first migration sets its storage options."""
        return ()

    def lock_tables(self, db: BaseDatabaseWrapper, tables: Iterable[str]) -> None:
        """Where a migration's wait for its locks would hold up every query, take them with care."""
