"""`retry`, `cancel` and `prune`."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from django.db.models import QuerySet

from django_bgtasks import selection
from django_bgtasks.management.subcommands.base import Exit, Subcommand, add_filters, failure
from django_bgtasks.management.terminal import counted
from django_bgtasks.models import Task
from django_bgtasks.status import PENDING, Status, status_in
from django_bgtasks.store import browse, control, retention, tables
from django_bgtasks.store.sql import among

_MOST_IDS = 10_000


class Change(Subcommand):
    past: ClassVar[str]
    apply: ClassVar[Callable[[QuerySet[Task], control.OnBatch], int]]
    possible: ClassVar[tuple[Status, ...]]
    # What filters pick without --status. The rest must be asked for by status or id.
    usual: ClassVar[tuple[Status, ...]]

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("ids", nargs="*", metavar="ID", default=[], help="These tasks. Or use filters.")
        add("--all", action="store_true", help=f"Every task that is {_either(cls.usual)}.")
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
        tasks = tables.tasks().filter(pk__in=among(ids)) if ids else self._matching(named)
        skipped = self._skipped(ids, tasks) if ids else {}
        tasks = tasks.filter(status_in(*self.possible))
        count = tasks.count() if self.given.dry_run else self._change(tasks)

        self.terminal.json({"changed": count, "skipped": skipped, "dry_run": self.given.dry_run})
        if self.given.dry_run:
            self.terminal.line(f"Would {self.given.subcommand} {counted(count)}.")
        else:
            self.terminal.say(f"{self.past} {counted(count)}.")
            self.remark(tasks)
        for task_id, status in skipped.items():
            self.terminal.note(f"Task {task_id} {f'is {status}' if status else 'does not exist'}.")
        if skipped:
            raise failure(f"{counted(len(skipped))} could not be {self.past.lower()}.")

    def remark(self, tasks: QuerySet[Task]) -> None:
        """Say what else there is to know of the changed `tasks`."""

    def _matching(self, named: dict[str, str]) -> QuerySet[Task]:
        filters = selection.filters(named, self.given.subcommand)
        if not set(filters.statuses) <= set(self.possible):
            only = f"Only a task that is {_either(self.possible)} can be {self.past.lower()}."
            raise failure(only, Exit.USAGE)
        return browse.matching(replace(filters, statuses=filters.statuses or self.usual))

    def _skipped(self, ids: list[int], tasks: QuerySet[Task]) -> dict[int, str | None]:
        statuses = dict(tasks.values_list("id", "status"))
        return {id: statuses.get(id) for id in ids if statuses.get(id) not in self.possible}

    def _change(self, tasks: QuerySet[Task]) -> int:
        so_far = 0

        def report(changed: int) -> None:
            nonlocal so_far
            so_far += changed
            self.terminal.progress(f"{self.past} {counted(so_far)} so far...")

        return type(self).apply(tasks, report)


class Retry(Change):
    help = "Start failed or cancelled tasks afresh."
    past = "Retried"
    apply = control.retry
    possible = control.RETRYABLE
    usual = (Status.FAILED,)


class Cancel(Change):
    help = "Cancel tasks, and all that depends on them."
    past = "Cancelled"
    apply = control.cancel
    possible = control.CANCELLABLE
    usual = (*PENDING, Status.RUNNING)

    def remark(self, tasks: QuerySet[Task]) -> None:
        if running := tasks.filter(status=Status.RUNNING, cancel_requested=True).count():
            self.terminal.say(f"Asked to stop, but still running: {counted(running)}.")


class Prune(Subcommand):
    help = "Delete the tasks that have been kept for long enough, as workers do by themselves."

    def run(self) -> None:
        total, is_more = 0, True
        while is_more:
            deleted, is_more = retention.prune()
            total += deleted
            self.terminal.progress(f"Deleted {counted(total)} so far...")
        self.terminal.json({"deleted": total})
        self.terminal.say(f"Deleted {counted(total)}.")


def _either(statuses: tuple[Status, ...]) -> str:
    *most, last = statuses
    return f"{', '.join(most)} or {last}" if most else last
