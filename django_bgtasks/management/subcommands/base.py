"""Provides the base class, exit codes and argument parsing that the subcommands share."""

from abc import ABC, abstractmethod
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, ClassVar

from django.core.management.base import CommandError

from django_bgtasks import validators
from django_bgtasks.management.terminal import Terminal, escape
from django_bgtasks.presentation import filters
from django_bgtasks.validators import Validator

_SHORT_FLAGS = {
    "queue_name": "--queue",
    "error_type": "--error",
    "schedule_id": "--schedule",
    "worker_id": "--worker",
    "created_after": "--since",
    "created_before": "--until",
}


class ExitCode(IntEnum):
    """Lists the exit codes of a subcommand that fails."""

    FAILURE = 1
    USAGE = 2
    DATABASE = 3
    INTERRUPTED = 130


class StoreOnce(Action):
    """Stores a flag's value and refuses a second one, where argparse would keep the last."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: object, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} may be given only once.")
        setattr(namespace, self.dest, values)


class Subcommand(ABC):
    """Runs one subcommand of `bgtasks`. `args` holds its parsed command line."""

    help: ClassVar[str]

    def __init__(self, given: Namespace, terminal: Terminal) -> None:
        self.args = given
        self.terminal = terminal

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        return  # Not abstract, as some subcommands have no arguments.

    @abstractmethod
    def run(self) -> None: ...

    def clean(self, what: str, value: object, rule: Validator) -> Any:
        """Clean one value with `rule`, or raise `InvalidOption`, which names it as `what`."""
        return validators.clean({what: value}, {what: rule}, self.args.subcommand)[what]

    def ids(self, words: Iterable[str]) -> list[int]:
        """Read task ids that are separated by commas or spaces, without repeats."""
        texts = [text for word in words for text in word.replace(",", " ").split()]
        return list(dict.fromkeys(self.clean("an id", text, filters.row_id) for text in texts))

    def filter_flags(self) -> dict[str, str]:
        """Return the text of each filter on the command line."""
        given = {name: getattr(self.args, name) for name in filters.FILTERS}
        if given["status"] is not None:
            given["status"] = ",".join(given["status"])
        return {name: value for name, value in given.items() if value is not None}


def flags(name: str) -> list[str]:
    """Return the flags for an option's name, with the short form first if it has one."""
    return [*filter(None, [_SHORT_FLAGS.get(name)]), f"--{name.replace('_', '-')}"]


def add_filters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("filters")
    for name, each in filters.FILTERS.items():
        action: str | type[Action] = "append" if name == "status" else StoreOnce
        group.add_argument(*flags(name), dest=name, action=action, metavar="VALUE", help=each.help)


def failure(message: str, code: ExitCode = ExitCode.FAILURE) -> CommandError:
    """Return the error to raise, with any control characters in `message` escaped."""
    return CommandError(escape(message), returncode=code)
