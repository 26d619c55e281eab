"""Finds out, with one query, when each housekeeping step is next due."""

from functools import lru_cache
from typing import NamedTuple

from django_bgtasks.conf import settings
from django_bgtasks.db import queue_dialect
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.routines import Routine


class NextDue(NamedTuple):
    """The seconds until each step is due: 0 or less means now, and infinity means never."""

    expiry: float
    scheduled: float
    waits: float
    messages: float
    dependencies: float
    limits: float
    schedules: float
    silent_worker: float

    @property
    def is_clear(self) -> bool:
        """Whether no step is due now."""
        return min(self) > 0


_FIRST = "(SELECT {0} FROM {1} WHERE {0} IS NOT NULL {2} ORDER BY {0} LIMIT 1)"


def read() -> NextDue:
    [row] = routine(queue_dialect()).fetch({"dead_after": settings.DEAD_AFTER})
    return NextDue._make(float("inf" if seconds is None else seconds) for seconds in row)


@lru_cache(maxsize=4)
def routine(dialect: Dialect) -> Routine:
    def until(column: str, table: str, condition: str = "") -> str:
        return dialect.until_sql(_FIRST.format(column, table, condition))

    columns = [
        until("expires_at", "bgtasks_task", "AND finished_at IS NULL AND claim IS NULL"),
        until("run_after", "bgtasks_task", "AND status = 'scheduled'"),
        until("due_at", "bgtasks_wait"),
        until("due_at", "bgtasks_message"),
        # An unchecked dependency is always due now.
        "0 * " + _FIRST.format("id", "bgtasks_dependency", "AND state = 'unchecked'"),
        until("due_at", "bgtasks_limit_nudge"),
        until("next_run_at", "bgtasks_schedule"),
        f"{until('heartbeat_at', 'bgtasks_worker')} + %(dead_after)s",
    ]
    kinds = ["bigint" if name == "dependencies" else "float8" for name in NextDue._fields]
    return Routine("next_due", f"SELECT {', '.join(columns)}", {"dead_after": "float8"}, kinds)
