"""Defines the `retry`, `cancel` and `prune` subcommands."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from django.db.models import Q, QuerySet

from django_bgtasks.db.sql import among
from django_bgtasks.management.subcommands.base import ExitCode, Subcommand, add_filters, failure
from django_bgtasks.management.terminal import pluralized
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters
from django_bgtasks.status import CANCELLABLE, PENDING, RETRYABLE, Status, status_in
from django_bgtasks.store import actions, prune
from django_bgtasks.store.reports import listing

_MAX_IDS = 10_000
_ACTOR = "the command line"


class TaskAction(Subcommand):
    """Changes the status of the tasks that are picked by id or by filters."""

    verb: ClassVar[str]
    past_tense: ClassVar[str]
    apply: ClassVar[Callable[[QuerySet[Task], actions.OnBatch, str], int]]
    # The statuses that the action applies to.
    statuses: ClassVar[tuple[Status, ...]]
    # What else a task must meet.
    condition: ClassVar[Q] = Q()
    # The statuses that filters and --all select. The others need --status or an id.
    default_statuses: ClassVar[tuple[Status, ...]]

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "ids",
            nargs="*",
            metavar="ID",
            default=[],
            help="The tasks' ids. Or use filters, or --all.",
        )
        add(
            "--all",
            action="store_true",
            help=f"Select every task that is {_join_with_or(cls.default_statuses)}.",
        )
        add("--dry-run", action="store_true", help="Count the tasks, but change nothing.")
        add_filters(parser)

    def run(self) -> None:
        ids, flags = self.ids(self.args.ids), self.filter_flags()
        if self.args.ids and (flags or self.args.all):
            raise failure("Ids cannot be combined with filters or --all.", ExitCode.USAGE)
        if not (ids or flags or self.args.all):
            raise failure(
                "Select tasks by id, by a filter such as --name, or --all.", ExitCode.USAGE
            )
        if len(ids) > _MAX_IDS:
            raise failure(f"Give at most {_MAX_IDS:,} ids at once, or use filters.", ExitCode.USAGE)
        tasks = Task.objects.filter(pk__in=among(ids)) if ids else self._matching(flags)
        skipped = self._skipped(ids, tasks) if ids else {}
        tasks = tasks.filter(status_in(*self.statuses), self.condition)
        dependants = self.find_dependants(list(tasks.values_list("pk", flat=True)))
        count = tasks.count() if self.args.dry_run else self.change(tasks)

        figures = {"changed": count, "dependants": len(dependants), "skipped": skipped}
        if self.args.dry_run:
            self.terminal.line(f"Would {self.verb} {pluralized(count)}.")
        else:
            self.terminal.say(f"{self.past_tense} {pluralized(count)}.")
        self.finish(tasks, dependants)
        self.terminal.json(figures | {"dry_run": self.args.dry_run})
        for task_id, status in skipped.items():
            self.terminal.note(f"Task {task_id} {f'is {status}' if status else 'does not exist'}.")
        if skipped:
            raise failure(f"{pluralized(len(skipped))} could not be {self.past_tense.lower()}.")

    def find_dependants(self, ids: list[int]) -> list[int]:
        """Return the other tasks that go with these."""
        return []

    def finish(self, tasks: QuerySet[Task], dependants: list[int]) -> None:
        """Do and print whatever follows from the change, or from its dry run."""

    def _matching(self, flags: dict[str, str]) -> QuerySet[Task]:
        wanted = filters.read(flags, self.args.subcommand)
        if not set(wanted.statuses) <= set(self.statuses):
            allowed, done = _join_with_or(self.statuses), self.past_tense.lower()
            raise failure(f"Only a task that is {allowed} can be {done}.", ExitCode.USAGE)
        return listing.matching(replace(wanted, statuses=wanted.statuses or self.default_statuses))

    def _skipped(self, ids: list[int], tasks: QuerySet[Task]) -> dict[int, str | None]:
        statuses = dict(tasks.values_list("id", "status"))
        fit = set(tasks.filter(status_in(*self.statuses), self.condition).values_list("id"))
        return {id: statuses.get(id) for id in ids if (id,) not in fit}

    def change(self, tasks: QuerySet[Task]) -> int:
        """Apply the action, and return how many tasks it changed."""
        so_far = 0

        def report(changed: int) -> None:
            nonlocal so_far
            so_far += changed
            self.terminal.progress(f"{self.past_tense} {pluralized(so_far)} so far...")

        return type(self).apply(tasks, report, _ACTOR)


class Retry(TaskAction):
    """Retries tasks."""

    help = "Run failed or cancelled tasks again."
    verb, past_tense = "retry", "Retried"
    apply = actions.retry
    statuses = RETRYABLE
    default_statuses = (Status.FAILED,)

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--with-dependants",
            action="store_true",
            help="Also retry the tasks that were cancelled because they need these.",
        )

    def find_dependants(self, ids: list[int]) -> list[int]:
        return actions.dependants_to_retry(ids)

    def finish(self, tasks: QuerySet[Task], dependants: list[int]) -> None:
        if not dependants:
            return
        counted = pluralized(len(dependants))
        if not self.args.with_dependants:
            self.terminal.say(f"Dependants left cancelled: {counted}. See --with-dependants.")
            return
        if not self.args.dry_run:
            actions.retry(Task.objects.filter(pk__in=among(dependants)), by=_ACTOR)
        self.terminal.say(f"Dependants that go with them: {counted}.")


class Cancel(TaskAction):
    """Cancels tasks. A running one is asked to stop."""

    help = "Cancel tasks, and the tasks that depend on them."
    verb, past_tense = "cancel", "Cancelled"
    apply = actions.cancel
    statuses = CANCELLABLE
    default_statuses = (*PENDING, Status.RUNNING)

    def find_dependants(self, ids: list[int]) -> list[int]:
        return actions.dependants_to_cancel(ids)

    def finish(self, tasks: QuerySet[Task], dependants: list[int]) -> None:
        if dependants:
            self.terminal.say(f"Dependants that go with them: {pluralized(len(dependants))}.")
        if running := tasks.filter(status=Status.RUNNING, cancel_requested=True).count():
            self.terminal.say(f"Asked to stop, but still running: {pluralized(running)}.")


class Prune(Subcommand):
    """Deletes old tasks until none is left to delete."""

    help = "Delete the ended tasks that are past their `keep` time. Workers also do this."

    def run(self) -> None:
        total, has_more = 0, True
        while has_more:
            deleted, has_more = prune.prune()
            total += deleted
            self.terminal.progress(f"Deleted {pluralized(total)} so far...")
        self.terminal.json({"deleted": total})
        self.terminal.say(f"Deleted {pluralized(total)}.")


def _join_with_or(statuses: tuple[Status, ...]) -> str:
    *most, last = statuses
    return f"{', '.join(most)} or {last}" if most else last
