"""Defines the `status` subcommand."""

from django_bgtasks.management.subcommands.base import Subcommand
from django_bgtasks.management.subcommands.health import describe_stuck, stuck_tasks
from django_bgtasks.presentation import formatting, health, serializers
from django_bgtasks.presentation.health import WorkerStatus
from django_bgtasks.store.reports import overview
from django_bgtasks.store.reports.overview import FailureGroup, QueueState, WorkerState

_MAX_FAILURE_GROUPS = 10
_NORMAL = (WorkerStatus.BUSY, WorkerStatus.IDLE)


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
        self._queues(queues)
        self.terminal.line()
        self._workers(workers)
        if groups:
            self.terminal.line()
            self._failures(groups)
        warnings = [
            f"No worker serves {state.name}. Start one with `manage.py run_bgtasks`."
            for state in queues
            if state.is_unserved
        ] + [describe_stuck(task) for task in stuck]
        if warnings:
            self.terminal.line()
        for warning in warnings:
            self.terminal.line(warning)

    def _queues(self, queues: list[QueueState]) -> None:
        if not queues:
            self.terminal.line("No queue has a task.")
            return
        self.terminal.table(
            [
                "queue",
                *(f">{status}" for status in health.COUNTED_STATUSES),
                ">workers",
                ">oldest",
                "",
            ],
            [
                (
                    state.name,
                    *health.task_counts(state).values(),
                    state.workers,
                    None if state.oldest_age is None else formatting.duration(state.oldest_age),
                    "paused" if state.paused else "",
                )
                for state in queues
            ],
        )

    def _workers(self, workers: list[WorkerState]) -> None:
        if not workers:
            self.terminal.line("No worker is running.")
            return
        self.terminal.table(
            ["worker", "queues", ">threads", ">tasks", ">heartbeat", ""],
            [
                (
                    state.process,
                    ",".join(state.process.queues or ["all"]),
                    state.process.threads,
                    state.held,
                    formatting.relative(-state.silent_for),
                    "" if (status := health.worker_status(state)) in _NORMAL else status,
                )
                for state in workers
            ],
        )

    def _failures(self, groups: list[FailureGroup]) -> None:
        self.terminal.table(
            [">failed", "name", "error", ">latest", ">id"],
            [
                (
                    each.tasks,
                    each.name,
                    each.error_type,
                    formatting.relative(-each.last_age),
                    each.newest_id,
                )
                for each in groups[:_MAX_FAILURE_GROUPS]
            ],
        )
        if len(groups) > _MAX_FAILURE_GROUPS:
            self.terminal.line(f"Use --json to see all {len(groups):,} groups of failures.")
