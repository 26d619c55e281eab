"""Lists what differs by database. `postgres`, `mysql` and `sqlite` each fill in their part."""

from django.db.backends.base.base import BaseDatabaseWrapper


class Dialect:
    """What one kind of database can do, and how to ask for it.

    It keeps no connection. The defaults are harmless on any database that a task may use.
    """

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

    # Templates of the SQL for the time.
    _now: str
    _later: str
    _until: str

    def now_sql(self, plus_seconds: str | None = None) -> str:
        """Return SQL for the database's time, plus the seconds that `plus_seconds` evaluates to."""
        return self._now if plus_seconds is None else self._later.format(plus_seconds)

    def until_sql(self, instant: str) -> str:
        """Return SQL for the seconds from now to `instant`, negative once it has passed."""
        return self._until.format(instant)

    def utc_sql(self, instant: str) -> str:
        """Return SQL for `instant` as a naive time in UTC, whatever the session's time zone."""
        return instant

    def byte_length_sql(self, column: str) -> str:
        """Return SQL for the size of a text column in bytes."""
        return f"octet_length({column})"

    def ordered_equals_sql(self, column: str, value: str) -> str:
        """Return SQL for `column = value` that lets `ORDER BY column, id` choose the index."""
        return f"{column} = {value}"

    def is_in_memory(self, db: BaseDatabaseWrapper) -> bool:
        """Return whether the database exists only in this process's memory."""
        return False

    def prepare_to_cancel(self, db: BaseDatabaseWrapper) -> None:
        """Note what `cancel_query` will need. Call it on the thread that has just connected."""

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        """Stop the query that another thread is running on `db`. This may block, or raise."""

    def end_session(self, db: BaseDatabaseWrapper) -> None:
        """End the session ahead of `db.close()`, where a pool would otherwise pass it on."""

    def poll_for_locks(self, db: BaseDatabaseWrapper) -> None:
        """Where locks have no queue, make `db` fail fast with `errors.is_busy` so it can retry.

        Call it before `db` connects.
        """
