"""Defines the `list` and `show` subcommands."""

import json
from argparse import ArgumentParser

from django_bgtasks import validators
from django_bgtasks.management.subcommands.base import Subcommand, add_filters, failure
from django_bgtasks.management.terminal import Terminal, pluralized
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters, serializers
from django_bgtasks.presentation.serializers import TaskDetail, TaskError, TaskSummary
from django_bgtasks.status import WaitingFor
from django_bgtasks.store.reports import listing

_PAGE_SIZE = 1000
_MAX_LIMIT = 100_000


class List(Subcommand):
    """Lists the tasks that match the filters, reading them a page at a time."""

    help = "List tasks, newest first."

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--limit", type=int, default=50, metavar="N", help="List at most N. Default: 50."
        )
        parser.add_argument("--oldest-first", action="store_true", help="Reverse the order.")
        add_filters(parser)

    def run(self) -> None:
        limit = self.clean("--limit", self.args.limit, validators.whole_number(1, _MAX_LIMIT))
        tasks = self._find(filters.read(self.filter_flags(), "list"), limit + 1)
        self.terminal.json(tasks[:limit])
        if tasks:
            self.terminal.table([_task_row(task) for task in tasks[:limit]])
        else:
            self.terminal.note("No task matches.")
        if len(tasks) > limit:
            self.terminal.note(f"More than {pluralized(limit)} match. Raise --limit to see them.")

    def _find(self, filters: listing.Filters, count: int) -> list[TaskSummary]:
        tasks: list[TaskSummary] = []
        cursor = None
        while True:
            size = min(_PAGE_SIZE, count - len(tasks))
            page = listing.page(
                filters, cursor=cursor, size=size, oldest_first=self.args.oldest_first
            )
            tasks += map(serializers.summary, page.tasks)
            if (cursor := page.next_cursor) is None or len(tasks) == count:
                return tasks
            self.terminal.progress(f"Found {pluralized(len(tasks))}, now at id {cursor}...")


class Show(Subcommand):
    """Prints one task in full."""

    help = "Show a task with its arguments, result, progress and errors."

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("id", help="The task's id.")

    def run(self) -> None:
        task_id = self.clean("the id", self.args.id, filters.row_id)
        if (task := Task.objects.filter(pk=task_id).first()) is None:
            raise failure(f"There is no task {task_id}. It may have been pruned.")
        show(serializers.detail(task), self.terminal)


def show(task: TaskDetail, terminal: Terminal) -> None:
    """Print a task in full."""
    terminal.json(task)
    terminal.pairs(
        [
            ("Task", f"{task.name} #{task.id}"),
            ("Title", task.title),
            ("Status", _status(task)),
            ("Until", task.wait and task.wait.due_at),
            ("Progress", _progress(task)),
            ("Queue", task.queue_name),
            ("Priority", task.priority),
            ("Attempts", task.attempts),
            ("Reference", task.ref),
            ("Schedule", task.schedule_id),
            ("Depends on", ", ".join(map(str, task.depends_on))),
            ("Worker", task.worker_id),
            ("Created", task.created_at),
            ("Due", task.run_after),
            ("Expires", task.expires_at),
            ("Started", task.started_at),
            ("Finished", task.finished_at),
            ("Args", "(cannot be read)" if task.args is None else _json(task.args or None)),
            ("Kwargs", _json(task.kwargs or None)),
            ("Result", _json(task.result)),
        ]
    )
    if task.description:
        terminal.block("Description", task.description)
    if task.error:
        terminal.line()
        terminal.table([_error_row(error) for error in task.errors])
        terminal.block("Last error", task.error.traceback or task.error.message)


def _task_row(task: TaskSummary) -> dict[str, object]:
    return {
        ">id": task.id,
        "status": task.status,
        "name": task.name,
        "queue": task.queue_name,
        ">priority": task.priority,
        ">attempts": task.attempts,
        "created": task.created_at,
        "note": task.error_type if task.status == "failed" else task.title,
    }


def _error_row(error: TaskError) -> dict[str, object]:
    return {
        ">attempt": error.attempt,
        "when": error.created_at,
        "error": error.type,
        "message": error.message,
    }


def _status(task: TaskDetail) -> str:
    if task.wait:
        verb = "sleeping in" if task.waiting_for == "sleep" else "waiting for the value"
        return f"{verb} {task.wait.name!r}"
    if task.waiting_for:
        return f"waiting for {WaitingFor(task.waiting_for).label.lower()}"
    return f"{task.status}, asked to stop" if task.cancel_requested else task.status


def _progress(task: TaskDetail) -> str | None:
    if (progress := task.progress) is None:
        return None
    of_total = "" if progress.total is None else f" of {progress.total:,.12g}"
    return f"{progress.done:,.12g}{of_total} {progress.message}".rstrip()


def _json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)
