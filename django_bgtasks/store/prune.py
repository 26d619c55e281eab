"""Deletes the tasks that have been kept for long enough."""

from collections.abc import Collection, Iterator
from datetime import datetime

from django.db import IntegrityError
from django.db.models import CASCADE, DO_NOTHING, PROTECT, ForeignObjectRel, Model, Q
from django.db.models.signals import post_delete, pre_delete
from django.db.transaction import atomic

from django_bgtasks.conf import settings
from django_bgtasks.db import queue_dialect
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import (
    among,
    delete_by_id,
    delete_where_in,
    distinct_sql,
    execute,
    fetch,
    fetch_by_index,
    has_id,
)
from django_bgtasks.db.transactions import BATCH, locking, skip_blocked, transactional
from django_bgtasks.models import Dependency, Task
from django_bgtasks.status import Status
from django_bgtasks.store import transitions
from django_bgtasks.store.celery import records
from django_bgtasks.store.inserts import SHORTEST_KEEP

# How often a batch may run into a lock. Beyond this, it is quicker to come back later.
_MOST_LOCK_TIMEOUTS = 30
# The name whose latest batch was full, and the `prune_at` that it reached. Going on from there
# avoids the index entries of the deleted tasks, which stay until a vacuum.
_reached: dict[str, datetime | None] = {}


def prune() -> tuple[int, bool]:
    """Delete a batch of old tasks. Return how many, and whether more may be due."""
    marked = 0 if settings.KEEP_FAILED is None else _mark_failed(settings.KEEP_FAILED)
    deleted = seen = 0
    for name in _due_names():
        batch_deleted, batch_seen = _prune(name)
        deleted, seen = deleted + batch_deleted, seen + batch_seen
        if seen >= batch_size():
            break
    return deleted, records.prune() or seen >= batch_size() or marked >= BATCH


def batch_size() -> int:
    """Return how many tasks to delete at once. Pruning must keep up with batch statements."""
    return 4 * BATCH if queue_dialect().has_batch_statements else BATCH


def _due_names() -> Iterator[str]:
    yield from list(_reached)
    for (name,) in fetch_by_index(_due_names_sql()):
        yield name


def _due_names_sql() -> str:
    """Return SQL for the names that have a task to prune, at one index probe for each name."""
    now = queue_dialect().now_sql()
    if queue_dialect().has_loose_index_scan:
        # A WHERE or a subquery would turn this into a scan of the whole index.
        return f"SELECT name FROM bgtasks_task GROUP BY name HAVING MIN(prune_at) <= {now}"
    return f"""
        SELECT value FROM ({distinct_sql("name", "prune_at IS NOT NULL")}) AS names WHERE (
            SELECT prune_at FROM bgtasks_task WHERE name = value AND prune_at IS NOT NULL
            ORDER BY prune_at LIMIT 1
        ) <= {now}"""


def delete_rows(ids: Collection[int]) -> int:
    """Delete tasks and their own rows, obeying the `on_delete` of the project's keys to them."""
    if pre_delete.has_listeners(Task) or post_delete.has_listeners(Task) or _project_keys():
        _, counts = Task.rows.filter(pk__in=among(ids)).only("pk").delete()
        return counts.get(Task._meta.label, 0)
    # Django's `delete()` builds an instance of each task, which takes five times as long.
    if not ids:
        return 0
    models = _own_models()
    probes = [f"({_probe_sql(model, 'task_id', ids)})" for model in models]
    for model, found in zip(models, fetch(f"SELECT {', '.join(probes)}")[0], strict=True):
        if found is not None:
            delete_where_in(model._base_manager.all(), "task_id", ids)
    if queue_dialect().has_arrays:
        return execute(f"DELETE FROM bgtasks_task WHERE {has_id(ids)}")
    return delete_by_id("bgtasks_task", ids)


def _probe_sql(model: type[Model], column: str, ids: Collection[int]) -> str:
    """Return SQL for any row within the range of `ids`. Mostly there is none, which is quick."""
    return f"""
        SELECT {column} FROM {model._meta.db_table}
        WHERE {column} BETWEEN {min(ids):d} AND {max(ids):d} ORDER BY {column} LIMIT 1"""


def _relations() -> list[ForeignObjectRel]:
    fields = Task._meta.get_fields(include_hidden=True)
    return [key for key in fields if isinstance(key, ForeignObjectRel)]


def _own_models() -> list[type[Model]]:
    """Return this app's models whose rows belong to a task, and go with it."""
    return [
        key.related_model
        for key in _relations()
        if key.related_model._meta.app_label == "django_bgtasks" and key.on_delete is CASCADE
    ]


def _project_keys() -> list[ForeignObjectRel]:
    """Return the relations to a task from the project's own models."""
    return [key for key in _relations() if key.related_model._meta.app_label != "django_bgtasks"]


@transactional
def _mark_failed(keep: float) -> int:
    """Make a batch of the tasks that failed over `keep` seconds ago due for pruning."""
    kept_since = Now(-max(keep, SHORTEST_KEEP))
    old = Task.rows.filter(status=Status.FAILED, prune_at=None, finished_at__lte=kept_since)
    if ids := list(locking(old).values_list("id", flat=True)[:BATCH]):
        transitions.update(ids, prune_at=Now())
    return len(ids)


@transactional
def _prune(name: str) -> tuple[int, int]:
    """Prune a batch of one name's tasks. Return how many were deleted, and how many were due."""
    due = Task.rows.filter(name=name, prune_at__lte=Now()).order_by("prune_at")
    if reached := _reached.pop(name, None):
        due = due.filter(prune_at__gte=reached)
    in_order = list(locking(due).values_list("id", flat=True)[: batch_size()])
    if len(in_order) == batch_size():
        _reached[name] = Task.rows.values_list("prune_at", flat=True).get(pk=in_order[-1])
    ids = set(in_order)
    kept = _needed_by_dependants(ids) | _protected(ids)
    counts = []
    kept.update(
        skip_blocked(
            lambda part: counts.append(_delete_unprotected(part, kept)),
            sorted(ids - kept),
            give_up_after=_MOST_LOCK_TIMEOUTS,
        )
    )
    if kept:
        # Postpone them, so that they do not fill the next batch too.
        transitions.update(kept, prune_at=Now(SHORTEST_KEEP))
    return sum(counts), len(ids)


def _needed_by_dependants(ids: set[int]) -> set[int]:
    """Return the tasks with a dependant that has not ended, or that someone may still retry."""
    if not ids or not fetch(_probe_sql(Dependency, "parent_id", ids)):
        return set()
    may_run = Q(task__prune_at=None) | Q(task__status=Status.CANCELLED, task__prune_at__gt=Now())
    edges = Dependency.objects.filter(may_run, parent_id__in=among(ids))
    return set(edges.values_list("parent_id", flat=True).distinct())


def _protected(ids: set[int]) -> set[int]:
    """Return the tasks that a project's key protects, or whose deletion would fail the commit."""
    protected: set[int] = set()
    for key in _project_keys():
        has_constraint = getattr(key.field, "db_constraint", False)
        if key.on_delete is PROTECT or (key.on_delete is DO_NOTHING and has_constraint):
            rows = key.related_model._base_manager.using(queue_alias())
            pointing = rows.filter(**{f"{key.field.attname}__in": among(ids)})
            protected.update(pointing.values_list(key.field.attname, flat=True))
    return protected


def _delete_unprotected(ids: list[int], kept: set[int]) -> int:
    """Delete the tasks, halving the batch to find those that a constraint keeps for `kept`."""
    try:
        with atomic(queue_alias()):
            return delete_rows(ids)
    except IntegrityError:
        if len(ids) == 1:
            kept.update(ids)
            return 0
    half = len(ids) // 2
    return _delete_unprotected(ids[:half], kept) + _delete_unprotected(ids[half:], kept)
