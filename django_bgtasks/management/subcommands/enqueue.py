"""`enqueue`."""

import time
from argparse import ArgumentParser
from contextlib import suppress
from math import inf
from typing import Any

from django_bgtasks import arguments, records, registry, selection, times
from django_bgtasks.definition import Definition
from django_bgtasks.management.subcommands.base import Exit, Once, Subcommand, failure, flags
from django_bgtasks.management.subcommands.tasks import show
from django_bgtasks.models import Task
from django_bgtasks.status import Status

_VALUES = {
    "queue_name": "The queue.",
    "priority": "From -100 to 100, or LOW, MEDIUM or HIGH.",
    "run_after": 'An ISO 8601 time, or a delay such as "90" or "5m".',
    "expires": "Cancel it if it has not started by this time, or after this delay.",
    "retries": "Further attempts after the first.",
    "timeout": "For each attempt.",
    "unique": '"true", "false" or a template such as "{order_id}".',
    "limit_key": 'A template such as "{account_id}".',
    "title": "A title for people.",
    "description": "A description for people.",
    "ref": "A reference to find it by.",
}
_BOOLEANS = {"true": True, "false": False}


class Enqueue(Subcommand):
    help = "Enqueue a task. Its annotations check and convert the arguments."

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("task", help="The task's name.")
        add("words", nargs="*", metavar="[NAME=]VALUE", default=[], help="Its arguments.")
        add("--args", dest="json_args", action=Once, metavar="JSON", help="Or these, as an array,")
        add("--kwargs", dest="json_kwargs", action=Once, metavar="JSON", help="and as an object.")
        for name, help_text in _VALUES.items():
            add(*flags(name), dest=name, action=Once, metavar="X", help=help_text)
        add("--depends-on", action="append", metavar="IDS", help="Wait for these tasks to succeed,")
        add("--even-if-failed", action="store_true", help="or only to end.")
        add("--wait", action="store_true", help="Wait for its end. Exit 1 unless it succeeded.")
        add("--wait-for", action=Once, metavar="DURATION", help="The same, for at most this long.")

    def run(self) -> None:
        patience = inf
        if self.given.wait_for is not None:
            patience = self.clean("--wait-for", self.given.wait_for, times.duration).total_seconds()
        definition = registry.find(self.given.task.strip())
        configured = definition.task.using(**self._options())
        args, kwargs = self._arguments(definition)
        task = configured.enqueue(*args, **kwargs)
        told = f"Enqueued {task.name} #{task.pk} on {task.queue_name}. It is {task.status}."
        if self.given.wait or self.given.wait_for is not None:
            self.terminal.note(told)
            self._wait(task, time.monotonic() + patience)
        else:
            self.terminal.json(records.detail(task))
            self.terminal.say(told)

    def _options(self) -> dict[str, Any]:
        given = {name: getattr(self.given, name) for name in _VALUES}
        using = {name: value for name, value in given.items() if value is not None}
        if "unique" in using:
            using["unique"] = _BOOLEANS.get(using["unique"].strip().lower(), using["unique"])
        if self.given.depends_on is not None:
            using["depends_on"] = self.ids(self.given.depends_on)
            if not using["depends_on"]:
                raise failure("--depends-on is empty. Give it the ids of tasks.", Exit.USAGE)
        return selection.using_options(using | {"even_if_failed": self.given.even_if_failed})

    def _arguments(self, definition: Definition) -> arguments.Arguments:
        texts = {"args": self.given.json_args, "kwargs": self.given.json_kwargs}
        as_json = {name: text.lstrip("\ufeff") for name, text in texts.items() if text is not None}
        if as_json and self.given.words:
            raise failure(
                "Give arguments as words or with --args and --kwargs, not both.", Exit.USAGE
            )
        if as_json:
            return arguments.from_json(definition, **as_json)
        return arguments.from_words(definition, self.given.words)

    def _wait(self, task: Task, deadline: float) -> None:
        while not task.has_ended and (left := deadline - time.monotonic()) > 0:
            try:
                with suppress(TimeoutError):
                    task.join(min(left, 0.5))
                task.refresh_from_db()
            except Task.DoesNotExist:
                raise failure(f"Task {task.pk} has been deleted.") from None
            self.terminal.progress(f"It is {task.status}... {task.progress or ''}")
        show(records.detail(task), self.terminal)
        if task.status != Status.SUCCEEDED:
            ending = "" if task.has_ended else "still "
            raise failure(f"Task {task.pk} is {ending}{task.status}.")
