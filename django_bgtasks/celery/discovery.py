"""Imports and registers the tasks of the project's Celery apps, as `celery worker` would."""

from types import SimpleNamespace
from weakref import WeakSet

from celery import Celery
from celery.fixups.django import DjangoFixup

from django_bgtasks import registry
from django_bgtasks.celery import aborts, apps, tasks
from django_bgtasks.celery.beat import declarations, sending

_imported: WeakSet[Celery] = WeakSet()


def discover() -> None:
    found = apps.on_this_broker()
    for app in found:
        if app not in _imported:
            _disable_django_fixup(app)
            app.loader.import_default_modules()
            app.finalize()
            _imported.add(app)
            declarations.declare(app)
    # Every app has a copy of each `shared_task`, and the first app's copy runs.
    for task in {name: app.tasks[name] for app in found[::-1] for name in list(app.tasks)}.values():
        tasks.declare(task)
    for own in (aborts.report_aborted, sending.send_entry, sending.send_task):
        if own.name not in registry.by_name:
            registry.register(own.definition)


def _disable_django_fixup(app: Celery) -> None:
    """Keep Celery from setting Django up again, and from closing connections around each task.

    The worker looks after those itself. Only the private `_fixups` leads to the object in charge.
    """
    for fixup in app._fixups:
        if isinstance(fixup, DjangoFixup):
            fixup.worker_fixup = SimpleNamespace(validate_models=lambda: None, install=lambda: None)
