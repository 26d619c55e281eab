"""Holds what is particular to SQLite."""

from typing import cast

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.sqlite3.base import DatabaseWrapper

from django_bgtasks.db.dialect import Dialect


class SQLite(Dialect):
    """The dialect of SQLite."""

    folds_only_ascii = True
    is_embedded = True

    _now = "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', 'now')"
    _later = "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', julianday('now') + ({}) / 86400.0)"
    _until = "((julianday({}) - julianday('now')) * 86400)"

    def byte_length_sql(self, column: str) -> str:
        return f"length(CAST({column} AS BLOB))"

    def is_in_memory(self, db: BaseDatabaseWrapper) -> bool:
        return cast(DatabaseWrapper, db).is_in_memory_db()

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        if (connection := db.connection) is not None:
            connection.interrupt()

    def poll_for_locks(self, db: BaseDatabaseWrapper) -> None:
        # The lock goes to whoever asks next, and those who have waited long ask ten times a
        # second. Asking more often puts this connection ahead of any number of them.
        db.settings_dict["OPTIONS"]["timeout"] = 0.02
