"""Defines the `bgtasks` command, which shows and controls the queue from a terminal."""

import os
import sys
from argparse import SUPPRESS, Namespace
from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.db import Error as DatabaseError

from django_bgtasks import checks
from django_bgtasks.exceptions import InvalidOption, UnknownTask
from django_bgtasks.management.database import describe_error
from django_bgtasks.management.subcommands import SUBCOMMANDS
from django_bgtasks.management.subcommands.base import ExitCode, failure
from django_bgtasks.management.terminal import Terminal


class _IntermixedParser(CommandParser):
    """Allows flags between positional arguments, as in `enqueue NAME --priority high 7`."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Older Pythons parse intermixed arguments by calling this method twice.
        if self._is_parsing or "--" in args:
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


class Command(BaseCommand):
    """Runs the chosen subcommand, and turns its errors into messages and exit codes."""

    help = "Shows and controls background tasks, queues and workers."
    # The full checks would import the project's views, which a health probe has no time for.
    requires_system_checks = [checks.TAG]

    def add_arguments(self, parser: CommandParser) -> None:
        parser.allow_abbrev = False
        parser.add_argument("--json", action="store_true", help="Print JSON.")
        # argparse has no public way to list the flags that Django has added.
        common = [action for action in parser._actions if action.dest != "help"]
        subparsers = parser.add_subparsers(
            dest="subcommand", required=True, parser_class=_IntermixedParser
        )
        for name, subcommand in SUBCOMMANDS.items():
            subparser = subparsers.add_parser(
                name,
                help=subcommand.help,
                description=subcommand.help,
                allow_abbrev=False,
                called_from_command_line=parser.called_from_command_line,
            )
            subcommand.add_arguments(subparser)
            # Accept --json, --settings and the like after the subcommand too.
            for action in common:
                kwargs: Any = (
                    {"action": "store_true"} if action.nargs == 0 else {"type": action.type}
                )
                help_text = action.help if action.dest == "json" else SUPPRESS
                subparser.add_argument(
                    *action.option_strings, default=SUPPRESS, help=help_text, **kwargs
                )

    def handle(self, *args: str, **options: Any) -> None:
        terminal = Terminal(
            self.stdout, self.stderr, as_json=options["json"], verbosity=options["verbosity"]
        )
        try:
            SUBCOMMANDS[options["subcommand"]](Namespace(**options), terminal).run()
            self.stdout.flush()
        except (InvalidOption, UnknownTask) as error:
            raise failure(str(error), ExitCode.USAGE) from None
        except DatabaseError as error:
            raise failure(describe_error(error), ExitCode.DATABASE) from None
        except KeyboardInterrupt:
            raise failure("Interrupted. Changes so far are kept.", ExitCode.INTERRUPTED) from None
        except BrokenPipeError:
            # A reader such as `head` has closed the pipe. The flush at exit must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        finally:
            terminal.clear_progress()
