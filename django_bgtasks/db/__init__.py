"""Talks to the queue's database. All that differs from one database to another is in here."""

from functools import cache

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks import conf
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.mysql import MySQL
from django_bgtasks.db.postgres import Postgres
from django_bgtasks.db.sqlite import SQLite
from django_bgtasks.db.travel import moved_time

_DIALECTS = {"postgresql": Postgres(), "mysql": MySQL(), "sqlite": SQLite()}
_OTHER = Dialect()


def dialect_of(db: BaseDatabaseWrapper) -> Dialect:
    """Return the dialect of any connection. An unknown database gets harmless defaults."""
    return _DIALECTS.get(db.vendor, _OTHER)


def queue_dialect() -> Dialect:
    """Return the dialect of the queue's database, on a test's clock if one has moved it.

    SQL can be cached by the dialect, as each reading of a test's clock makes a new one.
    """
    now = moved_time()
    return _configured_dialect() if now is None else _configured_dialect().at(now)


@cache
def _configured_dialect() -> Dialect:
    return dialect_of(queue_connection())


conf.on_change(_configured_dialect.cache_clear)
