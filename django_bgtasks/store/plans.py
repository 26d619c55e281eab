"""This goes once `unique` and `prune` use `inserts`."""

from datetime import datetime
from typing import Any

from django_bgtasks.db import clock
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.store.calls import EnqueueOptions
from django_bgtasks.store.inserts import SHORTEST_KEEP, instant, template_of

__all__ = ["SHORTEST_KEEP", "columns_of", "instant", "with_instants"]


def columns_of(options: EnqueueOptions) -> dict[str, Any]:
    return template_of(options).columns | template_of(options).moments


def with_instants(now: datetime, columns: dict[str, Any]) -> dict[str, Any]:
    names = columns.keys() & {"created_at", "run_after", "expires_at"}
    db = queue_connection()
    return columns | {name: clock.to_database(instant(now, columns[name]), db) for name in names}
