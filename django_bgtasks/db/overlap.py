"""This module lets the caller's thread work on while PostgreSQL runs a long statement."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context

from django.db.backends.utils import CursorWrapper

from django_bgtasks.db.tuning import Parameters


def execute_while(
    cursor: CursorWrapper, sql: str, params: Parameters, work: Callable[[], None]
) -> None:
    """Execute `sql`, and call `work` meanwhile if possible. Its own queries wait their turn.

    A second thread waits for the reply, as psycopg allows. Pipeline mode and COPY need none, but
    in either the queries of `work` would fail or count their rows wrongly.
    """
    db = cursor.db
    # An execute wrapper may read what it has stored for the caller's thread.
    if db.execute_wrappers or db.queries_logged:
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
        under_way = db.Database.pq.TransactionStatus.ACTIVE
        while not (reply.done() or db.connection.info.transaction_status == under_way):
            wait([reply], timeout=0.000_05)
        try:
            work()
        finally:
            # If the statement failed, that is also why a query of `work` did.
            reply.result()
