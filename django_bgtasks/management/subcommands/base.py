"""The base class, exit codes and argument parsing that the subcommands share."""

from abc import ABC, abstractmethod
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from typing import Any, ClassVar

from django.core.management.base import CommandError, CommandParser
from django.db import Error as DatabaseError

from django_bgtasks import options
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.management.database import missing_migrations
from django_bgtasks.management.terminal import Terminal, escape
from django_bgtasks.options import Rule
from django_bgtasks.presentation import filters

_SHORT_FLAGS = {
    "queue_name": "--queue",
    "error_type": "--error",
    "schedule_id": "--schedule",
    "worker_id": "--worker",
    "created_after": "--since",
    "created_before": "--until",
}


class Exit(IntEnum):
    """The exit codes: the answer is no, the command line is wrong, or the database failed."""

    NO = 1
    USAGE = 2
    DATABASE = 3


class Parser(CommandParser):
    """Takes flags between positional words too, as in `enqueue NAME --priority high 7`."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Older Pythons parse intermixed words by calling this method twice.
        if self._is_parsing or "--" in args:
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


class Once(Action):
    """Refuses a repeated flag, of which argparse would silently keep the last."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: object, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given twice.")
        setattr(namespace, self.dest, values)


class Subcommand(ABC):
    """One subcommand of `bgtasks`. `given` holds its parsed command line."""

    help: ClassVar[str]

    def __init__(self, given: Namespace, terminal: Terminal) -> None:
        self.given = given
        self.terminal = terminal

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        return  # Not abstract, as some subcommands have no arguments.

    @abstractmethod
    def run(self) -> None: ...

    def clean(self, what: str, value: object, rule: Rule) -> Any:
        """Read one value by `rule`, or raise `InvalidOption` that calls it `what`."""
        return options.clean({what: value}, {what: rule}, self.given.subcommand)[what]

    def ids(self, words: Iterable[str]) -> list[int]:
        texts = [text for word in words for text in word.replace(",", " ").split()]
        return list(dict.fromkeys(self.clean("an id", text, filters.row_id) for text in texts))

    def filters_given(self) -> dict[str, str]:
        given = {name: getattr(self.given, name) for name in filters.FILTERS}
        if given["status"] is not None:
            given["status"] = ",".join(given["status"])
        return {name: value for name, value in given.items() if value is not None}


def flags(name: str) -> list[str]:
    """Return the flags for an option's name, with the short form first if it has one."""
    return [*filter(None, [_SHORT_FLAGS.get(name)]), f"--{name.replace('_', '-')}"]


def add_filters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("filters")
    for name, each in filters.FILTERS.items():
        action: str | type[Action] = "append" if name == "status" else Once
        group.add_argument(*flags(name), dest=name, action=action, metavar="X", help=each.help)


def failure(message: str, code: Exit = Exit.NO) -> CommandError:
    return CommandError(escape(message), returncode=code)


def explain(error: DatabaseError) -> str:
    """Say why the database failed, or that it needs migrating."""
    # Without a connection, asking would only wait for the same failure again.
    if queue_connection().connection is not None:
        with suppress(DatabaseError):
            if message := missing_migrations():
                return message
    return escape(f"The database {queue_alias()!r} failed: {' '.join(str(error).split())}")
