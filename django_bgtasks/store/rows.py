"""This goes once `unique` uses `inserts`."""

from collections.abc import Mapping, Sequence

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import BulkInsert
from django_bgtasks.models import Task


def insert_many(shared: Mapping[str, object], varying: Mapping[str, list[str]]) -> Sequence[int]:
    with queue_connection().cursor() as cursor:
        return queue_dialect().insert_many(cursor, BulkInsert(Task, shared, varying))
