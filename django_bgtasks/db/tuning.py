"""This module changes PostgreSQL's settings for the length of one transaction.

Nothing is set for a whole session, which a pooler may lend to the project's site next.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django.db.backends.utils import CursorWrapper

Parameters = Sequence[Any] | Mapping[str, Any]
# Server settings, by name.
Tuning = Mapping[str, str | int]

# A key in the settings of a worker's private connections: what their transactions begin with.
ON_BEGIN = "BGTASKS_ON_BEGIN"

# Under a server's stricter default isolation, workers would abort each other's claims.
READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"


def set_local(tuning: Tuning) -> list[str]:
    """Return the statements that apply `tuning` until the transaction ends."""
    return [f"SET LOCAL {name} = '{value}'" for name, value in tuning.items()]


# A queue's statistics are always stale, and a plan that scans its history would be ruinous.
USE_INDEXES = set_local({"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"})
FOR_A_WORKER = [READ_COMMITTED, *USE_INDEXES]


def execute_together(
    cursor: CursorWrapper, statements: Sequence[str], params: Parameters = ()
) -> None:
    """Run `statements` in few round trips. `params` and the cursor's rows are the last one's."""
    if isinstance(cursor.cursor, cursor.db.Database.ClientCursor):
        cursor.execute("; ".join(statements), params)
        _skip_to_last_result(cursor)
        return
    # The server binds or prepares only one statement at a time.
    for statement in statements[:-1]:
        cursor.execute(statement)
    cursor.execute(statements[-1], params)


def tune_lone_statements(
    execute: Callable[..., object], sql: str, params: Parameters, many: bool, context: Any
) -> object:
    """Tune each statement that a worker sends outside a transaction. It is an execute wrapper."""
    cursor = context["cursor"]
    # `executemany()` and a named cursor take only one statement.
    if many or not cursor.db.autocommit or hasattr(cursor.cursor, "name"):
        return execute(sql, params, many, context)
    # Statements that are sent as one string are one transaction.
    result = execute("; ".join([*FOR_A_WORKER, sql]), params, many, context)
    _skip_to_last_result(cursor)
    return result


def _skip_to_last_result(cursor: CursorWrapper) -> None:
    while cursor.nextset():
        pass
