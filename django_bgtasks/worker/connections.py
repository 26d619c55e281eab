"""Opens a worker's private connections, which give up in time if the server vanishes."""

from dataclasses import dataclass

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from django_bgtasks import tracing
from django_bgtasks.db import dialect_of
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.dialect import network_timeout
from django_bgtasks.db.primary import try_last_primary_first


def open_private(alias: str, timeout: float) -> BaseDatabaseWrapper:
    """Return a new connection to `alias` that is outside any pool. It connects on first use."""
    template = connections[alias]
    dialect, given = dialect_of(template), template.settings_dict["OPTIONS"]
    options = {key: value for key, value in given.items() if key not in ("pool", "isolation_level")}
    config = template.settings_dict | {
        "AUTOCOMMIT": True,
        "CONN_HEALTH_CHECKS": False,
        "OPTIONS": options | dialect.timeout_options(timeout),
    }
    backend = load_backend(template.settings_dict["ENGINE"])
    db: BaseDatabaseWrapper = backend.DatabaseWrapper(config, queue_alias())
    dialect.set_up_for_worker(db, timeout)
    try_last_primary_first(db, given)
    return db


@dataclass(eq=False, slots=True)
class Query:
    """A wait for the server's answer, which the watchdog ends after `timeout` seconds."""

    db: BaseDatabaseWrapper
    timeout: float
    was_cut: bool = False

    def cut(self) -> None:
        """End the wait from another thread."""
        dialect = dialect_of(self.db)
        if dialect.has_socket and self.db.connection is not None:
            self.was_cut = True
            dialect.cut(self.db)


# The calls of `answers()` that are under way, for the watchdog.
pings: set[Query] = set()


def answers(db: BaseDatabaseWrapper) -> bool:
    """Return `db.is_usable()`, with the watchdog to end the wait."""
    pings.add(ping := Query(db, network_timeout() / 3))
    try:
        with tracing.untraced():
            return db.is_usable()
    finally:
        pings.discard(ping)
