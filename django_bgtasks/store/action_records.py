"""Records who acted on tasks, for their timelines."""

from collections.abc import Collection

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.sql import execute, id_list
from django_bgtasks.models import ActionRecord
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.transitions import LockedTask


def add(tasks: Collection[LockedTask], action: ActionRecord.Action, by: str | None) -> None:
    """Record an action in the transaction that carries it out, if anyone is named."""
    if tasks and by is not None:
        # The ORM would take longer over these rows than over the action itself.
        sql = f"""
            INSERT INTO bgtasks_action (task_id, action, actor, created_at)
            SELECT id, %s, %s, {queue_dialect().now_sql()}
            FROM bgtasks_task WHERE id IN ({id_list(task.id for task in tasks)})"""
        execute(sql, [action.value, storable(by, 190)[:200]])
