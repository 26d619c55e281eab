"""Defines the `status` subcommand."""

from django_bgtasks.management.subcommands.base import Subcommand
from django_bgtasks.management.subcommands.health import describe_stuck, stuck_tasks
from django_bgtasks.presentation import formatting, health, serializers
from django_bgtasks.presentation.health import WorkerStatus
from django_bgtasks.store.reports import overview
from django_bgtasks.store.reports.overview import FailureGroup, QueueState, WorkerState

_MAX_FAILURE_GROUPS = 10


class Status(Subcommand):
    """Prints an overview of the queues, the workers, failures and stuck tasks."""

    help = "Show the queues, the workers, and any failed or stuck tasks."

    def run(self) -> None:
        queues, workers = overview.queues(), overview.workers()
        groups, stuck = overview.failure_groups(), stuck_tasks(overview.stuck())
        self.terminal.json(
            {
                "queues": [serializers.queue(state) for state in queues],
                "workers": [serializers.worker(state) for state in workers],
                "failures": [
                    {"name": each.name, "error_type": each.error_type, "count": each.tasks.value}
                    for each in groups
                ],
                "stuck": stuck,
            }
        )
        if queues:
            self.terminal.table([_queue_row(queue) for queue in queues])
        else:
            self.terminal.line("No queue has a task.")
        self.terminal.line()
        if workers:
            self.terminal.table([_worker_row(worker) for worker in workers])
        else:
            self.terminal.line("No worker is running.")
        if groups:
            self.terminal.line()
            self.terminal.table([_failure_row(group) for group in groups[:_MAX_FAILURE_GROUPS]])
        if len(groups) > _MAX_FAILURE_GROUPS:
            self.terminal.line(f"Use --json to see all {len(groups):,} groups of failures.")
        warnings = [
            f"No worker serves {state.name}. Start one with `manage.py run_bgtasks`."
            for state in queues
            if state.is_unserved
        ] + [describe_stuck(task) for task in stuck]
        if warnings:
            self.terminal.line()
        for warning in warnings:
            self.terminal.line(warning)


def _queue_row(queue: QueueState) -> dict[str, object]:
    return {
        "queue": queue.name,
        **{f">{status}": count for status, count in health.task_counts(queue).items()},
        ">workers": queue.workers,
        ">oldest": None if queue.oldest_age is None else formatting.duration(queue.oldest_age),
        "": "paused" if queue.paused else "",
    }


def _worker_row(worker: WorkerState) -> dict[str, object]:
    status = health.worker_status(worker)
    return {
        "worker": worker.process,
        "queues": str(worker.queues),
        ">threads": worker.process.threads,
        ">tasks": worker.held,
        ">heartbeat": formatting.relative(-worker.silent_for),
        "": "" if status in (WorkerStatus.BUSY, WorkerStatus.IDLE) else status,
    }


def _failure_row(group: FailureGroup) -> dict[str, object]:
    return {
        ">failed": group.tasks,
        "name": group.name,
        "error": group.error_type,
        ">latest": formatting.relative(-group.last_age),
        ">id": group.newest_id,
    }
