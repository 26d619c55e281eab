"""Defines the `run_bgtasks` command, which starts a worker."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import OperationalError, connections

from django_bgtasks import checks, tracing
from django_bgtasks.db import dialect_of
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.management.database import missing_migrations
from django_bgtasks.worker import celery_hooks, logs
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.connections import open_private
from django_bgtasks.worker.hosting import refuse_gevent
from django_bgtasks.worker.supervisor import bootstrap, child, entry_point, launcher
from django_bgtasks.worker.supervisor.pidfile import pidfile
from django_bgtasks.worker.supervisor.supervisor import StartError, Supervisor


class Command(BaseCommand):
    """Checks the flags and the database, then runs the supervisor."""

    help = "Runs background tasks until SIGTERM or SIGINT. Set defaults for flags in BGTASKS."
    # The full checks would import the project's views, and with them its task code.
    requires_system_checks = [checks.TAG]
    # What it was called on the command line. None after `call_command()`.
    _name: str | None = None

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--queues", metavar="NAME[:WEIGHT],...", help='Queues, or "shop-*". Default: all.')
        add("--exclude-queues", metavar="NAME,...", help="Queues or patterns not to serve.")
        add("--processes", type=int, metavar="N", help="Processes that run tasks. Default: 1.")
        add("--threads", type=int, metavar="N", help="Task threads per process. Default: 8.")
        add("--async-tasks", type=int, metavar="N", help="Async tasks per process. Default: 100.")
        add("--prefetch", metavar="N|auto", help="Tasks that a process may hold. Default: auto.")
        add("--burst", action="store_const", const=True, help="Exit when no task is due.")
        add("--grace", type=float, metavar="SECONDS", help="Shutdown timeout. Default: 25.")
        add("--max-tasks", type=int, metavar="N", help="Replace a process after this many tasks.")
        add("--max-memory", type=int, metavar="MB", help="Replace a process that uses more memory.")
        add("--pidfile", metavar="FILE", help="Write the process id to this file.")
        add("--logfile", metavar="FILE", help="Append the log to this file.")
        add("--reload", action="store_const", const=True, help="Restart when the code changes.")

    def run_from_argv(self, argv: list[str]) -> None:
        self._name = argv[1]
        super().run_from_argv(argv)

    def execute(self, *args: str, **options: Any) -> None:
        if given := os.environ.pop(bootstrap.VARIABLE, None):
            child.main(given, celery_hooks.around_child)
            # What `manage.py` does after a command is for the supervisor to do.
            sys.exit()
        super().execute(*args, **options)

    def handle(self, *args: str, **options: Any) -> None:
        with ExitStack() as stack:
            try:
                refuse_gevent("socket")
                flags = {field.name: options[field.name] for field in fields(Config)}
                for name, value in celery_hooks.worker_defaults().items():
                    if _is_unset(name, options):
                        flags[name] = value
                config = Config.of("run_bgtasks", **flags)
                stack.enter_context(launcher.launching(entry_point.find(self._name)))
                logs.configure(config.logfile, options["verbosity"])
                if config.pidfile is not None:
                    stack.enter_context(pidfile(config.pidfile))
            except (ImproperlyConfigured, InvalidOption, OSError) as error:
                raise CommandError(error) from None
            self._check_database(config)
            try:
                is_patient = _is_unset("grace", options)
                Supervisor(config, options["verbosity"], is_patient=is_patient).run()
            except StartError as error:
                raise CommandError(error) from None

    @tracing.untraced()
    def _check_database(self, config: Config) -> None:
        db = queue_connection()
        if dialect_of(db).is_in_memory(db):
            raise CommandError(
                "Worker processes cannot share an in-memory SQLite database. Give it a file, "
                "or in a test use django_bgtasks.testing.run_tasks()."
            )
        private = connections[db.alias] = open_private(db.alias, timeout=5)
        try:
            migration_error = missing_migrations()
            for warning in checks.check_database([db.alias]):
                logs.logger.warning("%s %s", warning.msg, warning.hint)
        except OperationalError as error:
            # A worker that starts during an outage waits for the database to come back.
            if config.burst:
                raise CommandError(f"The database does not answer: {error}") from None
            return
        finally:
            private.close()
            connections[db.alias] = db
        if migration_error:
            raise CommandError(migration_error)


def _is_unset(name: str, flags: Mapping[str, object]) -> bool:
    """Return whether neither a flag nor `BGTASKS` gives this option."""
    return flags[name] is None and name.upper() not in getattr(settings, "BGTASKS", {})
