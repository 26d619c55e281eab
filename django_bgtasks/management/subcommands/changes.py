"""The `retry`, `cancel` and `prune` subcommands."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from django.db.models import QuerySet

from django_bgtasks.db.sql import among
from django_bgtasks.management.subcommands.base import Exit, Subcommand, add_filters, failure
from django_bgtasks.management.terminal import counted
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters
from django_bgtasks.status import PENDING, Status, status_in
from django_bgtasks.store import actions, prune
from django_bgtasks.store.reports import listing

_MOST_IDS = 10_000


class Change(Subcommand):
    """Changes the status of the tasks that are picked by id or by filters."""

    past_tense: ClassVar[str]
    apply: ClassVar[Callable[[QuerySet[Task], actions.OnBatch], int]]
    # The statuses that the change applies to.
    statuses: ClassVar[tuple[Status, ...]]
    # Those that filters pick without --status. The others must be asked for by status or id.
    default_statuses: ClassVar[tuple[Status, ...]]

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("ids", nargs="*", metavar="ID", default=[], help="These tasks. Or use filters.")
        add(
            "--all",
            action="store_true",
            help=f"Every task that is {_either(cls.default_statuses)}.",
        )
        add("--dry-run", action="store_true", help="Only count them.")
        add_filters(parser)

    def run(self) -> None:
        ids, named = self.ids(self.given.ids), self.filters_given()
        if self.given.ids and (named or self.given.all):
            raise failure("Give ids, or filters or --all, but not both.", Exit.USAGE)
        if not (ids or named or self.given.all):
            raise failure(
                "Say which tasks: by id, by a filter such as --name, or --all.", Exit.USAGE
            )
        if len(ids) > _MOST_IDS:
            raise failure(f"Give at most {_MOST_IDS:,} ids at once, or use filters.", Exit.USAGE)
        tasks = Task.rows.filter(pk__in=among(ids)) if ids else self._matching(named)
        skipped = self._skipped(ids, tasks) if ids else {}
        tasks = tasks.filter(status_in(*self.statuses))
        count = tasks.count() if self.given.dry_run else self._change(tasks)

        self.terminal.json({"changed": count, "skipped": skipped, "dry_run": self.given.dry_run})
        if self.given.dry_run:
            self.terminal.line(f"Would {self.given.subcommand} {counted(count)}.")
        else:
            self.terminal.say(f"{self.past_tense} {counted(count)}.")
            self.report_more(tasks)
        for task_id, status in skipped.items():
            self.terminal.note(f"Task {task_id} {f'is {status}' if status else 'does not exist'}.")
        if skipped:
            raise failure(f"{counted(len(skipped))} could not be {self.past_tense.lower()}.")

    def report_more(self, tasks: QuerySet[Task]) -> None:
        """Print anything more that the user should know about the changed `tasks`."""

    def _matching(self, named: dict[str, str]) -> QuerySet[Task]:
        wanted = filters.read(named, self.given.subcommand)
        if not set(wanted.statuses) <= set(self.statuses):
            only = f"Only a task that is {_either(self.statuses)} can be {self.past_tense.lower()}."
            raise failure(only, Exit.USAGE)
        return listing.matching(replace(wanted, statuses=wanted.statuses or self.default_statuses))

    def _skipped(self, ids: list[int], tasks: QuerySet[Task]) -> dict[int, str | None]:
        statuses = dict(tasks.values_list("id", "status"))
        return {id: statuses.get(id) for id in ids if statuses.get(id) not in self.statuses}

    def _change(self, tasks: QuerySet[Task]) -> int:
        so_far = 0

        def report(changed: int) -> None:
            nonlocal so_far
            so_far += changed
            self.terminal.progress(f"{self.past_tense} {counted(so_far)} so far...")

        return type(self).apply(tasks, report)


class Retry(Change):
    """Retries tasks."""

    help = "Run failed or cancelled tasks again."
    past_tense = "Retried"
    apply = actions.retry
    statuses = actions.RETRYABLE
    default_statuses = (Status.FAILED,)


class Cancel(Change):
    """Cancels tasks. A running one is asked to stop."""

    help = "Cancel tasks, and the tasks that depend on them."
    past_tense = "Cancelled"
    apply = actions.cancel
    statuses = actions.CANCELLABLE
    default_statuses = (*PENDING, Status.RUNNING)

    def report_more(self, tasks: QuerySet[Task]) -> None:
        if running := tasks.filter(status=Status.RUNNING, cancel_requested=True).count():
            self.terminal.say(f"Asked to stop, but still running: {counted(running)}.")


class Prune(Subcommand):
    """Deletes old tasks until none is left to delete."""

    help = "Delete the ended tasks whose time to be kept is over. Workers also do this."

    def run(self) -> None:
        total, is_more = 0, True
        while is_more:
            deleted, is_more = prune.prune()
            total += deleted
            self.terminal.progress(f"Deleted {counted(total)} so far...")
        self.terminal.json({"deleted": total})
        self.terminal.say(f"Deleted {counted(total)}.")


def _either(statuses: tuple[Status, ...]) -> str:
    *most, last = statuses
    return f"{', '.join(most)} or {last}" if most else last
