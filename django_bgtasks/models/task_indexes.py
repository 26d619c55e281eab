"""The indexes of the task table. Each holds only the rows that its readers look for."""

from django.db.models import Index, Q

from django_bgtasks.models.indexes import PartialIndex
from django_bgtasks.status import Status, status_in

# A plain task is in the primary key and in one other index at a time.
TASK_INDEXES: list[Index] = [
    PartialIndex(
        name="bgtasks_ready",
        fields=["queue_name", "claim_order", "id"],
        where=status_in(Status.READY),
        prefix=("status",),
    ),
    PartialIndex(
        name="bgtasks_running",
        fields=["worker_id"],
        where=status_in(Status.RUNNING),
        prefix=("status",),
    ),
    PartialIndex(
        name="bgtasks_ended", fields=["name", "prune_at"], where=Q(prune_at__isnull=False)
    ),
    PartialIndex(
        name="bgtasks_scheduled",
        fields=["run_after"],
        where=status_in(Status.SCHEDULED),
        prefix=("status",),
    ),
    PartialIndex(
        name="bgtasks_aside",
        fields=["status", "id"],
        where=status_in(Status.WAITING, Status.SCHEDULED, Status.FAILED, Status.CANCELLED),
    ),
    PartialIndex(
        name="bgtasks_expiring",
        fields=["expires_at"],
        where=Q(expires_at__isnull=False, finished_at=None, claim=None),
        prefix=("finished_at", "claim"),
    ),
    PartialIndex(
        name="bgtasks_limited",
        fields=["limit_key", "status", "waiting_for", "claim_order", "id"],
        where=Q(limit_key__isnull=False, finished_at=None),
    ),
    PartialIndex(
        name="bgtasks_unique",
        fields=["unique_key"],
        where=Q(unique_key__isnull=False),
        unique=True,
    ),
    PartialIndex(name="bgtasks_ref", fields=["ref", "id"], where=Q(ref__isnull=False)),
    PartialIndex(
        name="bgtasks_of_schedule",
        fields=["schedule", "id"],
        where=Q(schedule__isnull=False),
    ),
]
