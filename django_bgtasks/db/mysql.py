"""Holds what is particular to MySQL and MariaDB."""

from contextlib import closing
from weakref import WeakKeyDictionary

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db.dialect import Dialect

_session_ids: WeakKeyDictionary[BaseDatabaseWrapper, int] = WeakKeyDictionary()


class MySQL(Dialect):
    """The dialect of MySQL and MariaDB."""

    has_loose_index_scan = True
    locks_index_entries = True
    has_socket = True

    _now = "UTC_TIMESTAMP(6)"
    _later = "(UTC_TIMESTAMP(6) + INTERVAL ROUND(({}) * 1000000) MICROSECOND)"
    _until = "(TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), {}) * 1e-6)"

    def prepare_to_cancel(self, db: BaseDatabaseWrapper) -> None:
        # During a query, mysqlclient answers no other thread, not even about the session's id.
        # mysql.connector, which a database other than the queue's may use, has no such method.
        if hasattr(db.connection, "thread_id"):
            _session_ids[db] = db.connection.thread_id()

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        if db.connection is not None and db in _session_ids:
            session_id = _session_ids[db]
            with closing(db.get_new_connection(db.get_connection_params())) as other:
                other.query(f"KILL QUERY {session_id:d}")
