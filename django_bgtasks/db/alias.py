"""Finds which of the project's databases the queue lives on."""

from functools import cache

from django.apps import apps
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks import conf


@cache
def queue_alias() -> str:
    """Return the alias of the queue's database, for reads too, as a replica may lag."""
    return conf.settings.DATABASE or router.db_for_write(apps.get_model("django_bgtasks.Task"))


conf.on_change(queue_alias.cache_clear)


def queue_connection() -> BaseDatabaseWrapper:
    """Return this thread's connection to the queue's database."""
    return connections[queue_alias()]
