"""Finds the project's Celery apps. Importing this teaches Celery and kombu the URL `bgtasks://`."""

from importlib import import_module
from typing import Any

from celery import Celery, _state, signals
from celery.app.backends import BACKEND_ALIASES
from kombu.transport import TRANSPORT_ALIASES

from django_bgtasks.worker.celery_hooks import BACKEND, SCHEME, TRANSPORT, is_ours

TRANSPORT_ALIASES[SCHEME] = TRANSPORT
BACKEND_ALIASES[SCHEME] = BACKEND


def on_this_broker() -> list[Celery]:
    """Return the apps that send their tasks here. The current one, if it does, is the first."""
    # Celery has no public list of its apps, and its current one may be another library's.
    apps = [app for app in list(_state._get_active_apps()) if is_ours(app.conf.broker_write_url)]
    if len(apps) > 1:
        current = _state.get_current_app()
        apps.sort(key=lambda app: (app is not current, app.main or ""))
    return apps


def main() -> Celery:
    """Return the app whose settings apply where no task names its own."""
    return next(iter(on_this_broker()), None) or _state.get_current_app()


def _limit_celery_beat(sender: Any, **kwargs: object) -> None:
    if is_ours(sender.app.conf.broker_write_url):
        declarations = import_module("django_bgtasks.celery.beat.declarations")
        declarations.skip_scheduled_entries(sender.scheduler)


def _refuse_celery_worker(sender: object, **kwargs: object) -> None:
    from celery.worker import WorkController

    if isinstance(sender, WorkController) and is_ours(sender.app.conf.broker_read_url):
        # Celery would only log any other exception.
        raise SystemExit(
            "The broker bgtasks:// has a worker of its own. In place of `celery worker`, "
            "run `manage.py run_bgtasks`."
        )


signals.worker_init.connect(_refuse_celery_worker)
signals.beat_init.connect(_limit_celery_beat)
