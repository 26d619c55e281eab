"""Defines the `import-beat` subcommand."""

from django.apps import apps

from django_bgtasks import registry
from django_bgtasks.management.subcommands.base import ExitCode, Subcommand, failure
from django_bgtasks.management.terminal import pluralized


class ImportBeat(Subcommand):
    """Imports django-celery-beat's rows, and fails if any has to be left out."""

    help = "Make a schedule for each of django-celery-beat's periodic tasks that has none yet."

    def run(self) -> None:
        if not apps.is_installed("django_celery_beat"):
            raise failure("django_celery_beat is not in INSTALLED_APPS.", ExitCode.USAGE)
        # Only now is it certain that Celery is installed.
        from django_bgtasks.celery.apps import on_this_broker
        from django_bgtasks.celery.beat.importing import import_all

        registry.discover()
        if not (celery_apps := on_this_broker()):
            raise failure('Set CELERY_BROKER_URL = "bgtasks://" first.', ExitCode.USAGE)
        outcomes = list(import_all(celery_apps[0]))
        self.terminal.json([each._asdict() for each in outcomes])
        for name, is_new, problem in outcomes:
            if problem:
                self.terminal.line(f"Left out {name!r}. {problem}")
            else:
                self.terminal.say(f"Imported {name!r}." if is_new else f"{name!r} exists already.")
        if count := sum(bool(each.problem) for each in outcomes):
            raise failure(f"Only `celery beat` will send {pluralized(count, 'periodic task')}.")
