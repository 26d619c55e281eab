"""The `status`, `pause` and `resume` subcommands."""

from argparse import ArgumentParser
from typing import ClassVar

from django_bgtasks import options
from django_bgtasks.management.subcommands.base import Subcommand, failure
from django_bgtasks.management.subcommands.health import describe_stuck, stuck_tasks
from django_bgtasks.management.terminal import span
from django_bgtasks.presentation import serializers
from django_bgtasks.store import queues
from django_bgtasks.store.reports import overview
from django_bgtasks.store.reports.overview import FailureGroup, QueueState, WorkerState

_MOST_GROUPS = 10


class Status(Subcommand):
    """Prints an overview of the queues, the workers, failures and stuck tasks."""

    help = "Show the queues, the workers, and any failed or stuck tasks."

    def run(self) -> None:
        states, workers = overview.queues(), overview.workers()
        groups, stuck = overview.failure_groups(), stuck_tasks(overview.stuck())
        self.terminal.json(
            {
                "queues": [serializers.queue(state) for state in states],
                "workers": [serializers.worker(state) for state in workers],
                "failures": [
                    {"name": each.name, "error_type": each.error_type, "count": each.tasks.value}
                    for each in groups
                ],
                "stuck": stuck,
            }
        )
        self._queues(states)
        self.terminal.line()
        self._workers(workers)
        if groups:
            self.terminal.line()
            self._failures(groups)
        warnings = [
            f"No worker serves {state.name}. Start one with `manage.py run_bgtasks`."
            for state in states
            if state.is_unserved
        ] + [describe_stuck(task) for task in stuck]
        if warnings:
            self.terminal.line()
        for warning in warnings:
            self.terminal.line(warning)

    def _queues(self, states: list[QueueState]) -> None:
        if not states:
            self.terminal.line("No queue has a task.")
            return
        counts = ["ready", "running", "scheduled", "waiting", "failed", "workers"]
        self.terminal.table(
            ["queue", *(f">{name}" for name in counts), ">oldest", ""],
            [
                (
                    state.name,
                    *(getattr(state, name) for name in counts),
                    None if state.oldest_age is None else span(state.oldest_age),
                    "paused" if state.paused else "",
                )
                for state in states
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
                    f"{span(state.silent_for)} ago",
                    _condition(state),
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
                    f"{span(each.last_age)} ago",
                    each.newest_id,
                )
                for each in groups[:_MOST_GROUPS]
            ],
        )
        if len(groups) > _MOST_GROUPS:
            self.terminal.line(f"And {len(groups) - _MOST_GROUPS:,} more kinds, listed by --json.")


def _condition(worker: WorkerState) -> str:
    if not worker.is_alive:
        return "silent"
    return "stopping" if worker.process.is_stopping else ""


class SetPaused(Subcommand):
    """Pauses or resumes the named queues."""

    paused: ClassVar[bool]

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="+", metavar="QUEUE", help="The queue's name.")

    def run(self) -> None:
        words = [word for given in self.given.queues for word in given.split(",")]
        names = [self.clean("a queue's name", word, options.queue_name) for word in words]
        known = [state.name for state in overview.queues(cap=1000)]
        changed = {name: queues.set_paused(name, self.paused) for name in dict.fromkeys(names)}
        self.terminal.json(
            [{"name": name, "paused": self.paused, "changed": changed[name]} for name in changed]
        )
        for name in changed:
            if changed[name]:
                self.terminal.say(f"{'Paused' if self.paused else 'Resumed'} {name}.")
            else:
                self.terminal.say(
                    f"{name} was {'paused already' if self.paused else 'not paused'}."
                )
        for name in changed:
            if name not in known:
                hint = options.suggest(name, known) if known else ""
                self.warn(f"No task or worker was seen using {name!r}. {hint}".rstrip())

    def warn(self, message: str) -> None:
        self.terminal.note(message)


class Pause(SetPaused):
    """Pauses queues, and warns of a name that nothing uses yet."""

    help = "Start no more tasks of these queues, on any worker. Running ones finish."
    paused = True


class Resume(SetPaused):
    """Resumes queues, and fails on a name that nothing uses."""

    help = "Let workers start the tasks of paused queues again."
    paused = False

    def warn(self, message: str) -> None:
        # A queue may be paused before its first task. But a paused one is always known, so
        # this is a typo, and the queue that was meant is still paused.
        raise failure(message)
