"""Holds what is particular to PostgreSQL."""

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db.dialect import Dialect


class Postgres(Dialect):
    """The dialect of PostgreSQL."""

    has_batch_statements = True
    seeks_by_row_comparison = True
    has_arrays = True
    error_aborts_transaction = True
    has_socket = True

    _now = "statement_timestamp()"
    _later = "(statement_timestamp() + ({}) * interval '1 second')"
    _until = "date_part('epoch', {} - statement_timestamp())"

    def utc_sql(self, instant: str) -> str:
        return f"({instant} AT TIME ZONE 'UTC')"

    def ordered_equals_sql(self, column: str, value: str) -> str:
        # Given a plain `=`, the planner orders by id alone and may walk the whole primary key.
        return f"{column} = ANY(ARRAY[{value}])"

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        # A database other than the queue's may use psycopg2, which has only `cancel()`.
        if (connection := db.connection) is not None:
            getattr(connection, "cancel_safe", connection.cancel)()

    def end_session(self, db: BaseDatabaseWrapper) -> None:
        if db.connection is not None:
            db.connection.close()
