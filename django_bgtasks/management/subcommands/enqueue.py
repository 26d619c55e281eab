"""Defines the `enqueue` subcommand."""

import time
from argparse import ArgumentParser
from contextlib import suppress
from math import inf
from typing import Any

from django_bgtasks import options, registry
from django_bgtasks.management.subcommands.base import (
    ExitCode,
    StoreOnce,
    Subcommand,
    failure,
    flags,
)
from django_bgtasks.management.subcommands.tasks import show
from django_bgtasks.models import Task
from django_bgtasks.options import Format
from django_bgtasks.presentation import arguments, filters, serializers
from django_bgtasks.scheduling import times
from django_bgtasks.status import Status
from django_bgtasks.task.definition import Definition

_BOOLEANS = {"true": True, "false": False}


class Enqueue(Subcommand):
    """Enqueues one task, and with `--wait` shows it once it has ended."""

    help = "Enqueue a task. Its annotations check and convert the arguments."

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("task", help="The task's name.")
        add("words", nargs="*", metavar="[NAME=]VALUE", default=[], help="Its arguments.")
        add(
            "--args",
            dest="json_args",
            action=StoreOnce,
            metavar="JSON",
            help="Arguments as a JSON array.",
        )
        add(
            "--kwargs",
            dest="json_kwargs",
            action=StoreOnce,
            metavar="JSON",
            help="Keywords as a JSON object.",
        )
        for name, option in options.USING.items():
            if option.format is Format.BOOLEAN:
                add(*flags(name), action="store_true", default=None, help=option.help)
            elif option.format is Format.TASK_IDS:
                add(*flags(name), action="append", metavar="IDS", help=option.help)
            else:
                add(*flags(name), dest=name, action=StoreOnce, metavar="X", help=option.help)
        add("--wait", action="store_true", help="Wait until it ends. Exit 1 unless it succeeded.")
        add(
            "--wait-for",
            action=StoreOnce,
            metavar="DURATION",
            help="The same, for at most this long.",
        )

    def run(self) -> None:
        timeout = inf
        if self.args.wait_for is not None:
            timeout = self.clean("--wait-for", self.args.wait_for, times.duration).total_seconds()
        definition = registry.find(self.args.task.strip())
        configured = definition.task.using(**self._options())
        args, kwargs = self._arguments(definition)
        task = configured.enqueue(*args, **kwargs)
        message = f"Enqueued {task.name} #{task.pk} on {task.queue_name}. It is {task.status}."
        if self.args.wait or self.args.wait_for is not None:
            self.terminal.note(message)
            self._wait(task, time.monotonic() + timeout)
        else:
            self.terminal.json(serializers.detail(task))
            self.terminal.say(message)

    def _options(self) -> dict[str, Any]:
        using: dict[str, object] = {}
        for name, option in options.USING.items():
            if (value := getattr(self.args, name)) is None:
                continue
            if option.format is Format.BOOLEAN_OR_STRING:
                value = _BOOLEANS.get(value.strip().lower(), value)
            elif option.format is Format.TASK_IDS and not (value := self.ids(value)):
                raise failure(
                    f"{flags(name)[0]} is empty. Give it the ids of tasks.", ExitCode.USAGE
                )
            using[name] = value
        return filters.using_options(using)

    def _arguments(self, definition: Definition) -> arguments.Arguments:
        texts = {"args": self.args.json_args, "kwargs": self.args.json_kwargs}
        as_json = {name: text.lstrip("\ufeff") for name, text in texts.items() if text is not None}
        if as_json and self.args.words:
            raise failure(
                "Give arguments as words or with --args and --kwargs, not both.", ExitCode.USAGE
            )
        if as_json:
            return arguments.from_json(definition, **as_json)
        return arguments.from_words(definition, self.args.words)

    def _wait(self, task: Task, deadline: float) -> None:
        while not task.has_ended and (left := deadline - time.monotonic()) > 0:
            try:
                with suppress(TimeoutError):
                    task.join(min(left, 0.5))
                task.refresh_from_db()
            except Task.DoesNotExist:
                raise failure(f"Task {task.pk} has been deleted.") from None
            self.terminal.progress(f"It is {task.status}... {task.progress or ''}")
        show(serializers.detail(task), self.terminal)
        if task.status != Status.SUCCEEDED:
            ending = "" if task.has_ended else "still "
            raise failure(f"Task {task.pk} is {ending}{task.status}.")
