"""Reads the columns of running tasks that an `Attempt` does not carry, many tasks to a query.

Tasks that are claimed together mostly have ids close together. So the first of them reads all of
its claim's rows in one block of ids, and the others find theirs in a small cache.
"""

import threading
from datetime import datetime
from typing import NamedTuple

from django_bgtasks.models import Task
from django_bgtasks.store.attempt import Attempt

_BLOCK_SIZE = 256
_MAX_BLOCKS = 32


class RunningRow(NamedTuple):
    """Holds some columns of a running task."""

    id: int
    status: str
    queue_name: str
    priority: int
    attempts: int
    worker_id: int | None
    error_type: str | None
    created_at: datetime
    run_after: datetime
    started_at: datetime | None


# By claim token and block number, and then by id.
_blocks: dict[tuple[int, int], dict[int, RunningRow]] = {}
_reading = threading.Lock()


def cached(attempt: Attempt) -> RunningRow | None:
    """Return the attempt's row if it has been read already. This never queries."""
    return _blocks.get((attempt.claim.token, attempt.id // _BLOCK_SIZE), {}).get(attempt.id)


def read(attempt: Attempt) -> RunningRow | None:
    """Return the attempt's row, or None if its claim is lost."""
    token, block = attempt.claim.token, attempt.id // _BLOCK_SIZE
    if (token, block) not in _blocks:
        # Without the lock, every thread would send the same query at once.
        with _reading:
            if (token, block) not in _blocks:
                first = block * _BLOCK_SIZE
                rows = Task.rows.filter(claim=token, pk__range=(first, first + _BLOCK_SIZE - 1))
                found = map(RunningRow._make, rows.values_list(*RunningRow._fields))
                _blocks[token, block] = {row.id: row for row in found}
            if len(_blocks) > _MAX_BLOCKS:
                del _blocks[next(iter(_blocks))]
    return cached(attempt)
