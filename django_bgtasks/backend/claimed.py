"""What a `TaskResult` needs of a running task's row, and an `Attempt` does not carry.

Tasks that are claimed together mostly have ids close together, and so share one query.
"""

import threading
from datetime import datetime
from typing import Any, NamedTuple

from django_bgtasks.db import clock
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import fetch
from django_bgtasks.store.attempt import Attempt

_IDS_A_BLOCK = 256
_MOST_BLOCKS = 32


class ClaimedRow(NamedTuple):
    id: int
    status: str
    queue_name: str
    priority: int
    attempts: int
    worker_id: int | None
    error_type: str | None
    created_at: datetime
    run_after: datetime
    started_at: datetime


_PLAIN, _TIMES = ClaimedRow._fields[:-3], ClaimedRow._fields[-3:]

# The rows as the driver gave them, by their claim's token and their block, and then by id.
_blocks: dict[tuple[int, int], dict[int, tuple[Any, ...]]] = {}
_reading = threading.Lock()


def at_hand(attempt: Attempt) -> ClaimedRow | None:
    """Return the attempt's row if it has been read already."""
    if (block := _blocks.get(_key(attempt))) is None or (row := block.get(attempt.id)) is None:
        return None
    times = [clock.as_shown(clock.from_database(each)) for each in row[len(_PLAIN) :]]
    return ClaimedRow._make([*row[: len(_PLAIN)], *times])


def read(attempt: Attempt) -> ClaimedRow | None:
    """Return the attempt's row, or None if its claim is lost."""
    if (key := _key(attempt)) not in _blocks:
        # Or every thread would send the same query at once.
        with _reading:
            if key not in _blocks:
                _blocks[key] = _fetch_block(*key)
            if len(_blocks) > _MOST_BLOCKS:
                del _blocks[next(iter(_blocks))]
    return at_hand(attempt)


def _key(attempt: Attempt) -> tuple[int, int]:
    return attempt.claim.token, attempt.id // _IDS_A_BLOCK


def _fetch_block(token: int, block: int) -> dict[int, tuple[Any, ...]]:
    # The ORM would take longer to build this query than the database takes to answer it.
    vendor = queue_connection().vendor
    columns = ", ".join([*_PLAIN, *(clock.utc_sql(vendor, name) for name in _TIMES)])
    sql = f"SELECT {columns} FROM bgtasks_task WHERE claim = %s AND id >= %s AND id < %s"
    first = block * _IDS_A_BLOCK
    return {row[0]: row for row in fetch(sql, [token, first, first + _IDS_A_BLOCK])}
