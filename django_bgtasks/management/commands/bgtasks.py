"""The `bgtasks` management command, which shows and controls the queue from a terminal."""

import os
import sys
from argparse import SUPPRESS, Namespace
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error as DatabaseError

from django_bgtasks import checks
from django_bgtasks.exceptions import InvalidOption, UnknownTask
from django_bgtasks.management.subcommands import SUBCOMMANDS
from django_bgtasks.management.subcommands.base import Exit, Parser, explain
from django_bgtasks.management.terminal import Terminal, escape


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
        subparsers = parser.add_subparsers(dest="subcommand", required=True, parser_class=Parser)
        for name, subcommand in SUBCOMMANDS.items():
            subparser = subparsers.add_parser(
                name,
                help=subcommand.help,
                description=subcommand.help,
                allow_abbrev=False,
                called_from_command_line=parser.called_from_command_line,
            )
            subcommand.add_arguments(subparser)
            # People type --json and --settings after the subcommand.
            for action in common:
                how: Any = {"action": "store_true"} if action.nargs == 0 else {"type": action.type}
                shown = action.help if action.dest == "json" else SUPPRESS
                subparser.add_argument(*action.option_strings, default=SUPPRESS, help=shown, **how)

    def handle(self, *args: str, **options: Any) -> None:
        terminal = Terminal(
            self.stdout, self.stderr, as_json=options["json"], verbosity=options["verbosity"]
        )
        try:
            SUBCOMMANDS[options["subcommand"]](Namespace(**options), terminal).run()
            self.stdout.flush()
        except (InvalidOption, UnknownTask) as error:
            raise CommandError(escape(str(error)), returncode=Exit.USAGE) from None
        except DatabaseError as error:
            raise CommandError(explain(error), returncode=Exit.DATABASE) from None
        except KeyboardInterrupt:
            raise CommandError("Interrupted. Changes so far are kept.", returncode=130) from None
        except BrokenPipeError:
            # `| head` has seen enough. Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        finally:
            terminal.clear_progress()
