"""Teaches the `celery` command the URL `bgtasks://`, as most of its subcommands skip Django.

That command imports this as a plugin, before it has found the project and its settings.
"""

import click
import django
from celery.app.backends import BACKEND_ALIASES
from kombu.transport import TRANSPORT_ALIASES
from kombu.utils.imports import symbol_by_name

from django_bgtasks.worker.celery_hooks import BACKEND, SCHEME, TRANSPORT

_CLASSES = {"Transport": TRANSPORT, "Backend": BACKEND}

TRANSPORT_ALIASES.setdefault(SCHEME, f"{__name__}:Transport")
BACKEND_ALIASES.setdefault(SCHEME, f"{__name__}:Backend")

# A plugin has to be a subcommand.
plugin = click.Command(SCHEME, hidden=True, no_args_is_help=True, help="See `manage.py bgtasks`.")


def __getattr__(name: str) -> object:
    """Set Django up when the URL is first used, which on another broker is never."""
    if name not in _CLASSES:
        raise AttributeError(name)
    django.setup()
    return symbol_by_name(_CLASSES[name])
