"""Pages through tasks in a chosen order. One that no index serves is sorted in memory."""

from datetime import UTC, datetime, timedelta

from django_bgtasks.db import clock
from django_bgtasks.db.sql import among, batches
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.store.reports import listing

SORTED_IN_MEMORY = ("priority", "run_after", "started_at", "finished_at")
ORDERINGS = [
    sign + field for field in ("id", "created_at", *SORTED_IN_MEMORY) for sign in ("", "-")
]
MOST = 5000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST = 10**20

# A task's position: its id, after its value as a number if it is sorted in memory. Empty for none.
Position = tuple[int, ...]


def page(
    filters: listing.Filters, ordering: str, after: Position, size: int
) -> "tuple[list[Task], Position]":
    """Return the tasks past `after`, and the position to go on from. Null values come last."""
    field, sign = ordering.removeprefix("-"), -1 if ordering.startswith("-") else 1
    if field not in SORTED_IN_MEMORY:
        cursor = after[0] if after else None
        found = listing.page(filters, cursor=cursor, size=size, oldest_first=sign > 0)
        return found.tasks, () if found.next_cursor is None else (found.next_cursor,)
    if (ids := listing.all_ids(filters, MOST)) is None:
        raise InvalidOption(
            f"Only up to {MOST:,} tasks can be sorted by {ordering}. Narrow the list by "
            "status, ref or schedule_id, or order it by id or created_at.",
            "ordering",
        )
    positions = sorted(
        (_LAST if value is None else sign * _number(value), task_id)
        for batch in batches(ids)
        for value, task_id in Task.rows.filter(pk__in=among(batch)).values_list(field, "id")
    )
    rest = [position for position in positions if position > after]
    wanted = [task_id for _, task_id in rest[:size]]
    rows = Task.rows.filter(pk__in=among(wanted)).defer(*listing.HEAVY_FIELDS)
    by_id = {task.pk: task for task in rows}
    tasks = [by_id[task_id] for task_id in wanted if task_id in by_id]
    return tasks, rest[size - 1] if len(rest) > size else ()


def _number(value: int | datetime) -> int:
    if isinstance(value, int):
        return value
    return (clock.aware(value) - _EPOCH) // timedelta(microseconds=1)
