"""Defines the loops that have a private connection and survive its loss, and their watchdog."""

import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from django import db as django_db
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks import tracing
from django_bgtasks.conf import settings
from django_bgtasks.db import dialect_of
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.dialect import network_timeout
from django_bgtasks.worker import connections
from django_bgtasks.worker.connections import Query
from django_bgtasks.worker.loop import Loop, log_throttle

logger = logging.getLogger(__name__)

OUTAGES = (django_db.OperationalError, django_db.InterfaceError, django_db.InternalError)
# A query that was cut off may only have been slow, so later ones get up to this many times as long.
_MOST_STRETCH = 8


class DatabaseLoop(Loop):
    """A loop with a private connection, which the store uses on this loop's thread.

    After an error it disconnects, and the next query connects again.
    """

    # It is set when the thread starts.
    db: BaseDatabaseWrapper

    # Whether to go past a pooler, by way of `DIRECT_DATABASE`.
    is_direct = False
    # Whether any of its queries can rightly take long.
    may_be_slow = True

    def __init__(self) -> None:
        super().__init__()
        # Seconds to wait for the server's answer.
        self.query_timeout = network_timeout()
        # The latest query of the current step, which stands for the commit after it too.
        self.query: Query | None = None
        self._stretch = 1
        self._cut_at = 0.0
        self._is_failing = self._has_warned = False

    def work(self) -> float:
        """Do one bounded pass. Return the seconds to wait before the next."""
        raise NotImplementedError

    def open(self) -> BaseDatabaseWrapper:
        """Return the loop's connection, which is not yet connected."""
        alias = (self.is_direct and settings.DIRECT_DATABASE) or queue_alias()
        return connections.open_private(alias, self.query_timeout)

    def run(self) -> None:
        self.db = django_db.connections[queue_alias()] = self.open()
        self.db.execute_wrappers.append(self._on_query)
        try:
            with tracing.untraced():
                super().run()
        finally:
            self.disconnect()

    def step(self) -> float:
        # Connecting has a timeout of its own, but Django's first queries on a connection have none.
        self._start_timing()
        seconds = self.work()
        self.query = None
        if self.db is not None and self.db.connection is not None:
            self._on_success()
        return seconds

    def on_error(self, error: Exception) -> None:
        self.disconnect()
        self.query = None
        if not isinstance(error, OUTAGES):
            super().on_error(error)
        # One dropped connection is routine, and one warning is enough for the whole process.
        elif self._is_failing and log_throttle.allows("outage"):
            self._has_warned = True
            reason = " ".join(str(error).split())
            logger.warning("Waiting for the database: %s", reason)
        self._is_failing = True

    def disconnect(self) -> None:
        """Close the connection, even if it is broken."""
        if (query := self.query) is not None and query.was_cut:
            message = "The %s had no answer from the database for %g s, and connects again."
            logger.warning(message, self.role, query.timeout)
            self._cut_at = monotonic()
            if self.may_be_slow:
                self._stretch = min(2 * self._stretch, _MOST_STRETCH)
            self._start_timing()
        dialect_of(self.db).set_read_timeout(self.db, self.query_timeout * self._stretch)
        with suppress(django_db.Error):
            self.db.close()
        self.db.connection = None

    def _on_success(self) -> None:
        self.db.queries_log.clear()
        if self._has_warned:
            log_throttle.forget("outage")
            logger.info("The database is back.")
        self._is_failing = self._has_warned = False
        if self._stretch > 1 and monotonic() - self._cut_at > self.query_timeout:
            self._stretch = 1

    def _on_query(self, execute: Callable[..., object], *query: object) -> object:
        self._start_timing()
        return execute(*query)

    def _start_timing(self) -> None:
        self.query = Query(self.db, self.query_timeout * self._stretch)


class Watchdog(Loop):
    """Cuts connections that have gone silent. A proxy can do that and still answer keepalives."""

    def __init__(self, *loops: DatabaseLoop) -> None:
        super().__init__()
        self.loops = loops
        self.tick = network_timeout() / 20
        self._waited: dict[Query, float] = {}

    def step(self) -> float:
        queries = [*(loop.query for loop in self.loops), *connections.pings.copy()]
        # Count ticks, not time, so that a process that was itself frozen keeps its connections.
        self._waited = {
            query: self._waited.get(query, -self.tick) + self.tick
            for query in filter(None, queries)
        }
        for query, waited in self._waited.items():
            if waited >= query.timeout:
                query.cut()
        return self.tick
