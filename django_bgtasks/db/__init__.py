"""Talks to the queue's database. All that differs from one database to another is in here."""

from functools import cache

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks import conf
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.mysql import MySQL
from django_bgtasks.db.postgres import Postgres
from django_bgtasks.db.sqlite import SQLite

_DIALECTS = {"postgresql": Postgres(), "mysql": MySQL(), "sqlite": SQLite()}
_OTHER = Dialect()


def dialect_of(db: BaseDatabaseWrapper) -> Dialect:
    """Return the dialect of any connection. An unknown database gets harmless defaults."""
    return _DIALECTS.get(db.vendor, _OTHER)


@cache
def queue_dialect() -> Dialect:
    """Return the dialect of the queue's database. It is hashable, so SQL can be cached by it."""
    return dialect_of(queue_connection())


conf.on_change(queue_dialect.cache_clear)
