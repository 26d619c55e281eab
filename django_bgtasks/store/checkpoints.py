"""Reads and writes the rows that a retry resumes from. Only the claim's holder can write them.

The models are imported where they are used, as `current_task()` must work before the apps load.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import batches
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.calls import StoredOptions

# The name of the row of `task.checkpoint()`. Those of steps and loops end in a digest.
MAIN = "checkpoint"


class Entry(NamedTuple):
    """Holds one row to store: the checkpoint, a step's result, or a loop's place or keys."""

    name: str
    value: str
    # Groups the places of the loops of one name in one part of the task, which are read together.
    scope: str = ""


class Setbacks(NamedTuple):
    """Holds what counts against the task's retries and against the crash limit."""

    failures: int = 0
    crashes: int = 0


def read(task_id: int, name: str) -> str | None:
    from django_bgtasks.models import Checkpoint

    rows = Checkpoint.objects.filter(task_id=task_id, name=name)
    return next(iter(rows.values_list("value", flat=True)), None)


def read_group(task_id: int, group: str) -> dict[str, str]:
    from django_bgtasks.models import Checkpoint

    rows = Checkpoint.objects.filter(task_id=task_id, scope=group)
    return dict(rows.values_list("name", "value"))


def setbacks(task_id: int) -> Setbacks:
    from django_bgtasks.models import Task

    rows = Task.rows.filter(pk=task_id).values_list("failures", "crashes")
    return Setbacks(*next(iter(rows), ()))


@transactional
def write(
    attempt: Attempt, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
) -> None:
    """Store `entries`, drop the `obsolete` names, and set the task's counts if they are given."""
    from django_bgtasks.models import Checkpoint, Task
    from django_bgtasks.store import transitions

    queue_dialect().set_keepalives(queue_connection())
    # The lock keeps the claim good until the commit.
    locked = locking(Task.rows.filter(pk=attempt.id), skip_locked=False)
    row = next(iter(locked.values("claim", "failures", "crashes", "terms")), None)
    if row is None or row["claim"] != attempt.claim.token:
        raise ClaimLost(f"Task {attempt.id} now belongs to another attempt, so nothing was saved.")

    wanted: dict[str, object] = {} if counts is None else counts._asdict()
    if any(entry.name == MAIN for entry in entries):
        wanted["terms"] = replace(StoredOptions.decode(row["terms"]), has_checkpoint=True).encode()
    if changes := {name: value for name, value in wanted.items() if value != dict(row)[name]}:
        transitions.update([attempt.id], **changes)

    for names in batches(obsolete):
        Checkpoint.objects.filter(task_id=attempt.id, name__in=names).delete()
    has_target = queue_connection().features.supports_update_conflicts_with_target
    Checkpoint.objects.bulk_create(
        [Checkpoint(task_id=attempt.id, updated_at=Now(), **entry._asdict()) for entry in entries],
        update_conflicts=True,
        update_fields=["value", "updated_at"],
        unique_fields=["task", "name"] if has_target else None,
    )
