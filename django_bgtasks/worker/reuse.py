"""Makes a connection that serves one task after another seem new to each, as a request's is."""

import re
import selectors
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from django import db as django_db
from django.db.backends.dummy.base import DatabaseWrapper as BareWrapper
from django.utils.functional import cached_property

from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.keepalives import usual_patience
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store.attempt import current_attempt
from django_bgtasks.worker.connections import answers, timeouts
from django_bgtasks.worker.session_state import may_change_session

Attributes = dict[str, Any]

# An open connection is sent a query this often. In between, only its socket is looked at.
TRUSTED_FOR = 0.25
# The attributes in which Django follows the state of a connection, and which are left to it.
_DJANGOS_OWN = {*vars(BareWrapper({})), "_named_cursor_idx", "isolation_level", "transaction_mode"}
_DJANGOS_OWN -= {"settings_dict", "execute_wrappers", "force_debug_cursor"}
# From PostgreSQL, MySQL and Django's pool. psycopg has no code for an error while connecting.
_NO_FREE_SLOT = re.compile(
    "too many (clients|connections)|connection slots|max_user_connections|couldn't get a conn", re.I
)
# `select()` refuses high file numbers, and Windows has nothing else.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# For each alias, until when this process's threads give up connections for one that has none.
_scarce_until: dict[str, float] = {}


class NoConnection(django_db.OperationalError):
    """A task has waited in vain for a connection, which is no fault of its own."""


class ReusedConnection:
    """Holds one thread's connection to one alias, and notes what tasks do to it.

    A session that may have changed is closed. Attributes of Django's wrapper are put back.
    """

    def __init__(self, alias: str, on_use: Callable[["ReusedConnection"], None]) -> None:
        db: Any = django_db.connections.create_connection(alias)
        options = timeouts(db, usual_patience()) | db.settings_dict["OPTIONS"]
        db.settings_dict = db.settings_dict | {"OPTIONS": options}
        # Django has no signal for what precedes a query or a transaction, but both call this.
        db.ensure_connection = self._ensure_connection
        db.execute_wrappers.append(self._on_query)
        self.db = db
        self.saved: Attributes = _copy(vars(db))
        self.has_session_state = False
        # Whether the connection broke, or none could be had.
        self.is_lost = False
        self._on_use = on_use
        self._is_used = self._is_connecting = False
        self._test_at = 0.0
        # django-tenants sets the search path by itself, before the first query of each task.
        self._has_tenants = hasattr(db, "set_schema_to_public")

    @property
    def is_wanted_elsewhere(self) -> bool:
        is_scarce = monotonic() < _scarce_until.get(self.db.alias, 0)
        return is_scarce and not self.has_session_state

    def check(self) -> None:
        """Close the connection if it is dead. As a rule that takes no round trip."""
        if self.db.connection is not None and (monotonic() >= self._test_at or self._has_news()):
            if answers(self.db):
                self._test_at = monotonic() + TRUSTED_FOR
            else:
                self.is_lost, self._test_at = True, 0.0
                self.close()

    def connect(self) -> None:
        """Try once to get a connection that works."""
        db = self.db
        names, wrappers = set(vars(db)), list(db.execute_wrappers)
        self._is_connecting = True
        try:
            db.ensure_connection()
            if db.settings_dict["OPTIONS"].get("pool"):
                # Unless CONN_HEALTH_CHECKS is set, Django's pool hands out dead connections.
                self.check()
        except django_db.Error:
            _scarce_until[db.alias] = monotonic() + 1
            self.close()
            raise
        finally:
            self._is_connecting = False
            # What the receivers of `connection_created` add is meant for every task.
            self.saved |= {name: _copy(vars(db)[name]) for name in vars(db).keys() - names}
            self.saved["execute_wrappers"] += [w for w in db.execute_wrappers if w not in wrappers]
        self.is_lost = db.connection is None
        self.has_session_state = self._has_other_settings()

    def end_use(self) -> bool:
        """Close the connection if it should not be kept. Return whether a transaction was open."""
        db, config = self.db, self.db.settings_dict
        self._is_used = False
        db.queries_log.clear()
        had_errors, db.errors_occurred = db.errors_occurred, False
        if db.connection is None:
            return False
        left_open: bool = db.in_atomic_block or db.autocommit != config["AUTOCOMMIT"]
        # Django takes any SQLite connection for usable, and a new one costs next to nothing.
        self.is_lost = had_errors and (db.vendor == "sqlite" or not answers(db))
        is_old = config["CONN_MAX_AGE"] and monotonic() >= db.close_at
        is_due = (is_old or config["OPTIONS"].get("pool")) and not self.has_session_state
        if left_open or self.is_lost or is_due or self.is_wanted_elsewhere:
            self.close()
        return left_open

    def take_attributes(self) -> Attributes:
        """Put the wrapper's attributes back as they were, and return those that had changed."""
        live, saved, taken = vars(self.db), self.saved, {}
        for name in [name for name in live if name not in saved or live[name] != saved[name]]:
            if name in _DJANGOS_OWN or isinstance(getattr(type(self.db), name, 0), cached_property):
                saved[name] = _copy(live[name])
            else:
                taken[name] = live[name]
        if self._has_tenants:
            if "tenant" in taken:
                taken = _copy(taken)
                # This also forgets the tenant's content types.
                self.db.set_schema_to_public()
            # The next task to use the connection may change the path, so it must be set again.
            live["search_path_set_schemas"] = None
            taken.pop("search_path_set_schemas", None)
        for name in taken:
            del live[name]
        live |= {name: _copy(saved[name]) for name in saved.keys() - live.keys()}
        return taken

    def close(self) -> None:
        db = self.db
        db.in_atomic_block = False
        with suppress(django_db.Error, db.Database.Error):
            if self.has_session_state and db.connection is not None and db.vendor == "postgresql":
                # Or Django's pool would pass the session on.
                db.connection.close()
            db.close()
        self.has_session_state = False

    def _ensure_connection(self) -> None:
        db = self.db
        if not self._is_connecting:
            if not self._is_used:
                self._is_used = True
                self._on_use(self)
                if self._has_other_settings() and not self.has_session_state:
                    self.close()
                self.check()
            if db.connection is None and not db.in_atomic_block:
                self._wait_for_connection()
        type(db).ensure_connection(db)

    def _wait_for_connection(self) -> None:
        """Outlast a full server, and any short outage of the queue's own database."""
        pause, deadline = IdleSleep(0.01, 0.25), monotonic() + usual_patience()
        attempt, alias = current_attempt.get(), self.db.alias
        while self.db.connection is None:
            try:
                self.connect()
            except django_db.OperationalError as error:
                if attempt is None or not (
                    alias == queue_alias() or _NO_FREE_SLOT.search(str(error))
                ):
                    raise
                if attempt.interruption is not None or monotonic() > deadline:
                    self.is_lost = True
                    raise NoConnection(*error.args) from error
                sleep(pause.next())

    def _on_query(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        if not (self._is_connecting or self.has_session_state):
            text = sql if isinstance(sql, str) else ""
            if not (self._has_tenants and text.startswith("SET search_path")):
                self.has_session_state = not text or may_change_session(text)
        return execute(sql, *rest)

    def _has_other_settings(self) -> bool:
        ignored = {"SCHEMA": None} if self._has_tenants else {}
        return bool(self.db.settings_dict | ignored != self.saved["settings_dict"] | ignored)

    def _has_news(self) -> bool:
        """Whether the server has sent something unasked, as it does when it ends a session."""
        if self.db.vendor not in ("postgresql", "mysql"):
            return False
        # A driver that is closed, or that lends no socket, is asked the slow way.
        with suppress(self.db.Database.Error, AttributeError, ValueError), _Selector() as selector:
            selector.register(self.db.connection.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))
        return True


def _copy(value: Any) -> Any:
    """Copy the plain containers, so that a change within one shows."""
    if type(value) is dict:
        return {key: _copy(each) for key, each in value.items()}
    return value.copy() if type(value) in (list, set) else value
