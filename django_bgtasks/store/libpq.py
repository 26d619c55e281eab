"""Talking to PostgreSQL without a cursor, whose work in Python costs more than a small query."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

from django_bgtasks.store import sessions


def may_skip_cursor(db: Any) -> bool:
    """Not while the project watches its queries, nor where a cursor would do more than send."""
    is_watched = db.execute_wrappers or db.queries_logged
    if is_watched and sessions.OWN_TUNING not in db.settings_dict:
        return False
    # psycopg sends BEGIN only along with a cursor's first statement.
    link = db.connection.pgconn
    has_begun = link.transaction_status == db.Database.pq.TransactionStatus.INTRANS
    return (db.autocommit or has_begun) and not (db.needs_rollback or link.pipeline_status)


def exchange(db: Any, send: Callable[..., None], *message: Any) -> Any:
    """Send one statement with a call of libpq, and wait for its result as psycopg would."""
    connection, psycopg = db.connection, db.Database
    with db.wrap_database_errors, connection.lock:
        send(*message)
        # A commit that fails is a second result, after the statement's own.
        for result in connection.wait(psycopg.generators.execute(connection.pgconn)):
            if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, connection.info.encoding)
    return result


def fetch(db: Any, send: Callable[..., None], command: bytes, params: Sequence[Any]) -> list[Any]:
    adapt = db.Database.adapt.Transformer(db.connection)
    values = adapt.dump_sequence(params, [db.Database.adapt.PyFormat.TEXT] * len(params))
    result = exchange(db, send, command, values)
    adapt.set_pgresult(result)
    return adapt.load_rows(0, result.ntuples, tuple)  # type: ignore[no-any-return]


def fetch_while(db: Any, sql: str, params: Sequence[Any], work: Callable[[], None]) -> list[Any]:
    """Do `work`, if possible, while the server runs `sql`. Its own queries wait their turn."""
    numbered = sql % tuple(f"${number + 1}" for number in range(len(params)))
    has_turn = Event()

    def send(*message: Any) -> None:
        db.connection.pgconn.send_query_params(*message)
        has_turn.set()

    with ThreadPoolExecutor(1) as waiter:
        try:
            rows = waiter.submit(fetch, db, send, numbered.encode(), params)
        except RuntimeError:
            # Once the main thread has ended, as for `atexit`, Python starts no other.
            return fetch(db, send, numbered.encode(), params)
        rows.add_done_callback(lambda _: has_turn.set())
        has_turn.wait()
        try:
            work()
        finally:
            # If the statement failed, that is also why a query of `work` did.
            rows.result()
    return rows.result()
