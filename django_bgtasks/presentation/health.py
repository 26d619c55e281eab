"""Says how workers and queues are doing, so that the admin, the commands and the metrics agree."""

from collections.abc import Iterable

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _

from django_bgtasks.status import Status
from django_bgtasks.store.reports.overview import Count, QueueState, WorkerState

_COUNTED = (Status.READY, Status.RUNNING, Status.SCHEDULED, Status.WAITING, Status.FAILED)


class WorkerStatus(TextChoices):
    """Says what a worker process is doing."""

    # It has sent no heartbeat for DEAD_AFTER.
    SILENT = "silent", _("Silent")
    # It sends heartbeats, but cannot claim tasks or record their outcomes.
    STALLED = "stalled", _("Stalled")
    STOPPING = "stopping", _("Stopping")
    BUSY = "busy", _("Busy")
    IDLE = "idle", _("Idle")


def worker_status(worker: WorkerState) -> WorkerStatus:
    if not worker.is_alive:
        return WorkerStatus.SILENT
    if worker.process.is_stalled:
        return WorkerStatus.STALLED
    if worker.process.is_stopping:
        return WorkerStatus.STOPPING
    return WorkerStatus.BUSY if worker.held else WorkerStatus.IDLE


def with_status(workers: Iterable[WorkerState], status: WorkerStatus) -> list[WorkerState]:
    return [worker for worker in workers if worker_status(worker) == status]


def count_alive(workers: Iterable[WorkerState]) -> int:
    return sum(worker.is_alive for worker in workers)


def task_counts(*queues: QueueState) -> dict[Status, Count]:
    """Return how many unfinished and failed tasks the queues hold together, by status."""
    totals = {}
    for status in _COUNTED:
        counts: list[Count] = [getattr(queue, status.value) for queue in queues]
        is_capped = any(count.is_capped for count in counts)
        totals[status] = Count(sum(count.value for count in counts), is_capped)
    return totals
