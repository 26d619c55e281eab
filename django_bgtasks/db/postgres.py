"""Holds what is particular to PostgreSQL.

Settings are changed for one transaction only, as a pooler may lend the session to the site next.
"""

import math
import socket
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from types import ModuleType
from typing import TYPE_CHECKING, cast

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.utils.version import get_version_tuple

from django_bgtasks.db import table_locks
from django_bgtasks.db.dialect import (
    ONLY_LOCK,
    READ_COMMITTED,
    BulkInsert,
    Dialect,
    Parameters,
    network_timeout,
)

if TYPE_CHECKING:
    from django.db.backends.postgresql.base import DatabaseWrapper

# Before this, psycopg keeps each notification that it gets during a query.
OLDEST_PSYCOPG = (3, 2, 10)

# The server's settings, by name.
Tuning = Mapping[str, str | int]


def set_local(tuning: Tuning) -> list[str]:
    """Return the statements that apply `tuning` until the transaction ends."""
    return [f"SET LOCAL {name} = '{value}'" for name, value in tuning.items()]


# A queue's statistics are always stale, and a plan that scans its history would be ruinous.
USE_INDEXES = set_local({"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"})
# Under a server's stricter default isolation, workers would abort each other's claims.
_FOR_A_WORKER = "; ".join([READ_COMMITTED, *USE_INDEXES])
# A key in the settings of a worker's private connection: what its transactions begin with.
_ON_BEGIN = "BGTASKS_ON_BEGIN"
# libpq's PQTRANS_INTRANS and PQTRANS_INERROR, which psycopg 2 and 3 both pass on.
_IN_TRANSACTION = (2, 3)

_STORAGE = (
    # A claim adds a second entry for each row. With room for it, draining takes a sixth less work.
    "ALTER INDEX bgtasks_task_pkey SET (fillfactor = 45)",
    # By default a long history would put off the vacuum that keeps the small indexes small.
    """ALTER TABLE bgtasks_task SET (
        autovacuum_vacuum_scale_factor = 0.02,
        autovacuum_vacuum_threshold = 1000,
        vacuum_index_cleanup = on,
        vacuum_truncate = off
    )""",
)


class Postgres(Dialect):
    """The dialect of PostgreSQL."""

    is_supported = True
    has_notify = True
    has_batch_statements = True
    seeks_by_row_comparison = True
    has_arrays = True
    error_aborts_transaction = True
    has_socket = True

    _clock = "statement_timestamp()"
    _constant = "TIMESTAMPTZ '%Y-%m-%d %H:%M:%S.%f+00'"
    _later = "({clock} + ({}) * interval '1 second')"
    _until = "date_part('epoch', {} - {clock})"

    def utc_sql(self, instant: str) -> str:
        return f"({instant} AT TIME ZONE 'UTC')"

    def ordered_equals_sql(self, column: str, value: str) -> str:
        # Given a plain `=`, the planner orders by id alone and may walk the whole primary key.
        return f"{column} = ANY(ARRAY[{value}])"

    def insert_many(self, cursor: CursorWrapper, insert: BulkInsert) -> Sequence[int]:
        # One parameter for each column, split by the server, costs Python next to nothing a row.
        params, sources = list(insert.shared.values()), []
        for column, values in insert.varying.items():
            if column == "payload":
                # An encoded payload has no line break, and this saves escaping it.
                params.append("\n".join(cast(Sequence[str], values)))
                sources.append("string_to_table(%s, chr(10))")
            else:
                params.append(msgspec.json.encode(values).decode())
                sources.append("json_array_elements_text(%s)")
        types = {
            # Without its length, as a cast would silently cut a value that is too long.
            field.column: str(field.db_type(cursor.db)).partition("(")[0]
            for field in insert.model._meta.concrete_fields
            if field.column in insert.shared or field.column in insert.varying
        }
        selected = [f"%s::{types[column]}" for column in insert.shared]
        selected += [f"{column}::{types[column]}" for column in insert.varying]
        sql = f"""
            WITH inserted AS (
                {insert.head} SELECT {", ".join(selected)}
                FROM ROWS FROM ({", ".join(sources)}) AS given({", ".join(insert.varying)})
                {self.on_duplicate_sql(ONLY_LOCK) if insert.skips_duplicates else ""} RETURNING id
            )
            SELECT array_to_json(array_agg(id))::text FROM inserted"""
        _execute_while(cursor, sql, params, insert.meanwhile)
        return sorted(msgspec.json.decode(cursor.fetchone()[0]))

    def begin(self, db: BaseDatabaseWrapper) -> None:
        # Django leaves the default level to the server and the role.
        sql = db.settings_dict.get(_ON_BEGIN, READ_COMMITTED)
        if not (is_tuned(db) and _begin_with(db, [sql])):
            with db.cursor() as cursor:
                cursor.execute(sql)

    @contextmanager
    def shortest_lock_waits(self, db: BaseDatabaseWrapper) -> Iterator[None]:
        set_timeout = "SELECT set_config('lock_timeout', %s, true)"
        with db.cursor() as cursor:
            cursor.execute("SHOW lock_timeout")
            usual = cursor.fetchone()
            # 0 would mean no limit.
            cursor.execute(set_timeout, ["1ms"])
            try:
                yield
            finally:
                if not db.needs_rollback:
                    cursor.execute(set_timeout, usual)

    def set_keepalives(self, db: BaseDatabaseWrapper) -> None:
        third = math.ceil(network_timeout() / 3)
        tuning = {
            "tcp_keepalives_idle": third,
            "tcp_keepalives_interval": third,
            "tcp_keepalives_count": 2,
            "tcp_user_timeout": third * 3000,
        }
        if not _begin_with(db, statements := set_local(tuning)):
            with db.cursor() as cursor:
                execute_together(cursor, statements)

    def timeout_options(self, timeout: float) -> dict[str, int]:
        return super().timeout_options(timeout) | {
            "keepalives_idle": math.ceil(network_timeout() / 3),
            "keepalives_interval": math.ceil(network_timeout() / 3),
            # Keepalives are not sent while a query is still unacknowledged.
            "tcp_user_timeout": math.ceil(network_timeout() * 1000),
        }

    def set_up_for_worker(self, db: BaseDatabaseWrapper, timeout: float) -> None:
        # Each of these could keep several statements from being sent as one.
        for option in ("prepare_threshold", "server_side_binding", "cursor_factory"):
            db.settings_dict["OPTIONS"].pop(option, None)
        # A frozen process answers keepalives, but must not keep its locks either.
        when_frozen = set_local({"idle_in_transaction_session_timeout": math.ceil(timeout) * 1000})
        db.settings_dict[_ON_BEGIN] = "; ".join([_FOR_A_WORKER, *when_frozen])
        db.execute_wrappers.append(_tune_lone_statement)

    def cut(self, db: BaseDatabaseWrapper) -> None:
        if (connection := db.connection) is not None:
            with (
                suppress(OSError, _driver(db).Error),
                socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)

    def cancel_query(self, db: BaseDatabaseWrapper) -> None:
        # A database other than the queue's may use psycopg2, which has only `cancel()`.
        if (connection := db.connection) is not None:
            getattr(connection, "cancel_safe", connection.cancel)()

    def is_in_transaction(self, db: BaseDatabaseWrapper) -> bool:
        # psycopg2 has only `info`, which psycopg 3 would build anew after each task.
        state = getattr(db.connection, "pgconn", None) or db.connection.info
        return state.transaction_status in _IN_TRANSACTION

    def end_session(self, db: BaseDatabaseWrapper) -> None:
        if db.connection is not None:
            db.connection.close()

    def needed_driver(self, db: BaseDatabaseWrapper) -> str | None:
        name, version = _driver(db).__name__, _driver(db).__version__.split()[0]
        if get_version_tuple(version) >= OLDEST_PSYCOPG:
            return None
        return f"psycopg {'.'.join(map(str, OLDEST_PSYCOPG))} or later, not {name} {version}"

    def storage_sql(self, db: BaseDatabaseWrapper, tables: Iterable[str]) -> Collection[str]:
        return _STORAGE if "bgtasks_task" in tables else ()

    def lock_tables(self, db: BaseDatabaseWrapper, tables: Iterable[str]) -> None:
        table_locks.acquire(db, tables)


def is_tuned(db: BaseDatabaseWrapper) -> bool:
    """Return whether `db` is a worker's, whose every transaction has `USE_INDEXES` already."""
    return _ON_BEGIN in db.settings_dict


def execute_together(
    cursor: CursorWrapper, statements: Sequence[str], params: Parameters = ()
) -> None:
    """Run `statements` in few round trips. `params` and the cursor's rows are the last one's."""
    if isinstance(cursor.cursor, _driver(cursor.db).ClientCursor):
        cursor.execute("; ".join(statements), params)
        _skip_to_last_result(cursor)
        return
    # The server binds or prepares only one statement at a time.
    for statement in statements[:-1]:
        cursor.execute(statement)
    cursor.execute(statements[-1], params)


def _begin_with(db: BaseDatabaseWrapper, statements: Sequence[str]) -> bool:
    """If a new `atomic()` block has yet to send a plain BEGIN, send it with `statements`.

    psycopg would give BEGIN a round trip of its own, so this uses its documented libpq wrapper.
    That blocks greenlets, so the transactions of a site's enqueues do without.
    """
    connection, driver = db.connection, _driver(db)
    modes = (connection.isolation_level, connection.read_only, connection.deferrable)
    is_idle = connection.pgconn.transaction_status == driver.pq.TransactionStatus.IDLE
    if connection.autocommit or not is_idle or modes != (None, None, None):
        return False
    with db.wrap_database_errors:
        result = connection.pgconn.exec_("; ".join(["BEGIN", *statements]).encode())
        if result.status != driver.pq.ExecStatus.COMMAND_OK:
            raise driver.OperationalError(result.get_error_message())
    return True


def _driver(db: BaseDatabaseWrapper) -> ModuleType:
    """Return the psycopg module, which only a project on PostgreSQL has."""
    return cast("DatabaseWrapper", db).Database


def _tune_lone_statement(
    execute: Callable[..., object],
    sql: str,
    params: Parameters,
    many: bool,
    context: dict[str, CursorWrapper],
) -> object:
    """Tune a statement that a worker sends outside a transaction. It is an execute wrapper."""
    cursor = context["cursor"]
    # `executemany()` and a named cursor take only one statement.
    if many or not cursor.db.autocommit or hasattr(cursor.cursor, "name"):
        return execute(sql, params, many, context)
    # Statements that are sent as one string are one transaction, and one round trip.
    result = execute(f"{_FOR_A_WORKER}; {sql}", params, many, context)
    _skip_to_last_result(cursor)
    return result


def _skip_to_last_result(cursor: CursorWrapper) -> None:
    while cursor.cursor.nextset():
        pass


def _execute_while(
    cursor: CursorWrapper, sql: str, params: Parameters, work: Callable[[], None] | None
) -> None:
    """Execute `sql`, and call `work` meanwhile if possible. Its own queries wait their turn.

    A second thread waits for the reply, as psycopg allows. Pipeline mode and COPY need none, but
    in either the queries of `work` would fail or count their rows wrongly.
    """
    db = cursor.db
    # An execute wrapper may read what it has stored for the caller's thread.
    if work is None or db.execute_wrappers or db.queries_logged:
        cursor.execute(sql, params)
        return
    with ThreadPoolExecutor(1) as waiter:
        try:
            reply = waiter.submit(copy_context().run, cursor.execute, sql, params)
        except RuntimeError:
            # Once the main thread has ended, as for `atexit`, Python starts no other.
            cursor.execute(sql, params)
            return
        # Until the statement is under way, a savepoint of `work` could get ahead and undo it.
        under_way = _driver(db).pq.TransactionStatus.ACTIVE
        while not (reply.done() or db.connection.info.transaction_status == under_way):
            wait([reply], timeout=0.000_05)
        try:
            work()
        finally:
            # If the statement failed, that is also why a query of `work` did.
            reply.result()
