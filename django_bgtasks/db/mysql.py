"""Holds what is particular to MySQL and MariaDB."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from weakref import WeakKeyDictionary

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from django_bgtasks.db.dialect import READ_COMMITTED, BulkInsert, Dialect, network_timeout

# These brought SKIP LOCKED, and a binary collation that minds trailing spaces.
_OLDEST_SERVERS = {"MariaDB": (10, 6), "MySQL": (8, 0, 17)}

_session_ids: WeakKeyDictionary[BaseDatabaseWrapper, int] = WeakKeyDictionary()


class MySQL(Dialect):
    """The dialect of MySQL and MariaDB."""

    is_supported = True
    has_loose_index_scan = True
    locks_index_entries = True
    has_socket = True

    keep_existing_sql = "ON DUPLICATE KEY UPDATE id = id"

    _clock = "UTC_TIMESTAMP(6)"
    _constant = "TIMESTAMP '%Y-%m-%d %H:%M:%S.%f'"
    _later = "({clock} + INTERVAL ROUND(({}) * 1000000) MICROSECOND)"
    _until = "(TIMESTAMPDIFF(MICROSECOND, {clock}, {}) * 1e-6)"

    def table_by_index_sql(self, table: str, index: str) -> str:
        return f"{table} FORCE INDEX ({index})"

    def upsert_sql(self, key: Sequence[str], changed: Sequence[str]) -> str:
        changes = ", ".join(f"{column} = VALUES({column})" for column in changed)
        return f"ON DUPLICATE KEY UPDATE {changes}"

    def insert_many(self, cursor: CursorWrapper, insert: BulkInsert) -> Sequence[int]:
        rows = insert.rows()
        values = ", ".join([insert.placeholders] * len(rows))
        tail = self.keep_existing_sql if insert.skips_duplicates else ""
        cursor.execute(f"{insert.head} VALUES {values} {tail}", list(chain.from_iterable(rows)))
        # One statement with a known number of rows takes its ids in one run.
        cursor.execute("SELECT LAST_INSERT_ID(), @@auto_increment_increment")
        first, step = cursor.fetchone()
        return range(first, first + len(rows) * step, step)

    def delete_sql(self, table: str, key: str, id_list: str) -> str:
        # Given `IN (...)` for much of a table, MySQL scans it, FORCE INDEX or not, and waits for
        # each locked row that it passes. A join in this order looks each one up.
        return f"""
            DELETE {table}
            FROM JSON_TABLE('[{id_list}]', '$[*]' COLUMNS (id BIGINT PATH '$')) AS given
            STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON {table}.{key} = given.id"""

    def begin(self, db: BaseDatabaseWrapper) -> None:
        # It is Django's default level here.
        if "isolation_level" in db.settings_dict["OPTIONS"]:
            with db.cursor() as cursor:
                cursor.execute(READ_COMMITTED)

    @contextmanager
    def shortest_lock_waits(self, db: BaseDatabaseWrapper) -> Iterator[None]:
        with db.cursor() as cursor:
            cursor.execute("SELECT @@innodb_lock_wait_timeout")
            usual = cursor.fetchone()
            # MariaDB takes 0 as it is, and MySQL rounds it up to a second.
            cursor.execute("SET innodb_lock_wait_timeout = 0")
            try:
                yield
            finally:
                if not db.needs_rollback:
                    cursor.execute("SET innodb_lock_wait_timeout = %s", usual)

    def set_up_for_worker(self, db: BaseDatabaseWrapper, timeout: float) -> None:
        self.set_read_timeout(db, timeout)
        options = db.settings_dict["OPTIONS"]
        # A frozen process must not keep its locks.
        when_frozen = f"SET SESSION wait_timeout = {4 * math.ceil(timeout)}"
        given = options.get("init_command", "").rstrip("; \n")
        options["init_command"] = f"{given}; {when_frozen}" if given else when_frozen

    def set_read_timeout(self, db: BaseDatabaseWrapper, timeout: float) -> None:
        # mysqlclient lends its socket to no other thread.
        db.settings_dict["OPTIONS"]["read_timeout"] = math.ceil(timeout + network_timeout() / 8)

    def prepare_to_cancel(self, db: BaseDatabaseWrapper) -> None:
        # During a query, mysqlclient answers no other thread, not even about the session's id.
        # `connection_id` is mysql.connector's name for it, which another database may use.
        driver = db.connection
        _session_ids[db] = getattr(driver, "connection_id", None) or driver.thread_id()

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        if db.connection is not None and db in _session_ids:
            session_id = _session_ids[db]
            with closing(db.get_new_connection(db.get_connection_params())) as other:
                other.cursor().execute(f"KILL QUERY {session_id:d}")

    def needed_server(self, db: BaseDatabaseWrapper) -> str | None:
        oldest = _OLDEST_SERVERS.get(db.display_name, ())
        if db.get_database_version() >= oldest:
            return None
        return f"{db.display_name} {'.'.join(map(str, oldest))} or later"

    def storage_sql(self, db: BaseDatabaseWrapper, tables: Iterable[str]) -> Collection[str]:
        # Store any character, and tell "a" from "A", "á" and "a ", as the other databases do.
        collation = "utf8mb4_nopad_bin" if db.display_name == "MariaDB" else "utf8mb4_0900_bin"
        return [
            f"ALTER TABLE {table} CONVERT TO CHARACTER SET utf8mb4 COLLATE {collation}"
            for table in tables
        ]
