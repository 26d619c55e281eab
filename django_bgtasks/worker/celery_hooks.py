"""Tells whether a project uses Celery, and only then calls on `django_bgtasks.celery`."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING

from django.conf import settings

if TYPE_CHECKING:
    from django_bgtasks.worker.supervisor.messages import ChildSpec

SCHEME = "bgtasks"
_PACKAGE = "django_bgtasks.celery"
TRANSPORT, BACKEND = f"{_PACKAGE}.transport:Transport", f"{_PACKAGE}.results:Backend"


def is_ours(url: object) -> bool:
    return isinstance(url, str) and url.startswith(f"{SCHEME}://")


def is_in_settings() -> bool:
    """Return whether Django's settings or the environment name this broker."""
    names = ("CELERY_BROKER_URL", "BROKER_URL")
    return any(is_ours(os.environ.get(name) or getattr(settings, name, None)) for name in names)


def install_if_used() -> bool:
    """Teach Celery the URL `bgtasks://`, if the project uses Celery. Return whether it does."""
    is_used = "celery" in sys.modules or is_in_settings()
    if is_used:
        import_module(f"{_PACKAGE}.apps")
    return is_used


def find_tasks() -> None:
    """Register the tasks of each Celery app that is on this broker."""
    if _has_apps():
        import_module(f"{_PACKAGE}.discovery").discover()


def worker_defaults() -> Mapping[str, int]:
    """Return the options of `run_bgtasks` that Celery's settings ask for."""
    is_used = _has_apps() or is_in_settings()
    return import_module(f"{_PACKAGE}.processes").defaults() if is_used else {}


def around_child(spec: "ChildSpec") -> AbstractContextManager[None]:
    """Return what makes a child process look like one of Celery's, if it has Celery's tasks."""
    is_used = _has_apps()
    return import_module(f"{_PACKAGE}.processes").like_celery(spec) if is_used else nullcontext()


def _has_apps() -> bool:
    return install_if_used() and bool(import_module(f"{_PACKAGE}.apps").on_this_broker())
