"""Reads and writes the rows that a retry resumes from. Only the claim's holder can write them."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from django_bgtasks.calls import Terms
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.job import Job
from django_bgtasks.store import flow, keepalives, tables
from django_bgtasks.store.clock import Now
from django_bgtasks.store.sql import batches
from django_bgtasks.store.transactions import locking, transactional

# The row of `task.checkpoint()`. Those of steps and loops end in a digest.
MAIN = "checkpoint"


class Entry(NamedTuple):
    """One row to store: the checkpoint, a step's result, or a loop's place or keys."""

    name: str
    value: str
    # Shared by the loops of one name in one part of the task, so that they are read together.
    scope: str = ""


class Setbacks(NamedTuple):
    """What counts against the task's retries and against the crash limit."""

    failures: int = 0
    crashes: int = 0


def read(task_id: int, name: str) -> str | None:
    rows = tables.checkpoints().filter(task_id=task_id, name=name)
    return next(iter(rows.values_list("value", flat=True)), None)


def read_scope(task_id: int, scope: str) -> dict[str, str]:
    rows = tables.checkpoints().filter(task_id=task_id, scope=scope)
    return dict(rows.values_list("name", "value"))


def setbacks(task_id: int) -> Setbacks:
    rows = tables.tasks().filter(pk=task_id).values_list("failures", "crashes")
    return Setbacks(*next(iter(rows), ()))


@transactional
def write(
    job: Job, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
) -> None:
    """Store `entries`, drop the `obsolete` names, and set the task's counts if they are given."""
    keepalives.demand(tables.connection())
    # The lock keeps the claim good until the commit.
    held = locking(tables.tasks().filter(pk=job.id), skip_locked=False)
    row = next(iter(held.values("claim", "failures", "crashes", "terms")), None)
    if row is None or row["claim"] != job.claim.token:
        raise ClaimLost(f"Task {job.id} now belongs to another attempt, so nothing was saved.")

    wanted: dict[str, object] = {} if counts is None else counts._asdict()
    if any(entry.name == MAIN for entry in entries):
        wanted["terms"] = replace(Terms.decode(row["terms"]), has_checkpoint=True).encode()
    if changes := {name: value for name, value in wanted.items() if value != dict(row)[name]}:
        flow.update([job.id], **changes)

    for names in batches(obsolete):
        tables.checkpoints().filter(task_id=job.id, name__in=names).delete()
    model = tables.model("Checkpoint")
    has_target = tables.connection().features.supports_update_conflicts_with_target
    tables.checkpoints().bulk_create(
        [model(task_id=job.id, updated_at=Now(), **entry._asdict()) for entry in entries],
        update_conflicts=True,
        update_fields=["value", "updated_at"],
        unique_fields=["task", "name"] if has_target else None,
    )
