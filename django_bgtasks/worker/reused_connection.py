"""Keeps one database connection working while it serves one task after another."""

import re
from collections.abc import Callable
from contextlib import suppress
from select import select
from time import monotonic, sleep

from django import db as django_db

from django_bgtasks.db import dialect_of, errors, routines
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.dialect import network_timeout
from django_bgtasks.db.primary import try_last_primary_first
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.store.attempt import current_attempt
from django_bgtasks.worker.connections import answers
from django_bgtasks.worker.leftovers import AttributeSnapshot, may_change_session

# An open connection is pinged once it has been silent this long. Until then its socket is checked.
PING_EVERY = 0.25
# A connection that answered this recently is not checked, which saves a busy thread a system call.
_JUST_ANSWERED = 0.002
# Matches PostgreSQL, MySQL and Django's pool. psycopg gives no error code while connecting.
_SERVER_FULL = re.compile(
    "too many (clients|connections)|connection slots|max_user_connections|couldn't get a conn", re.I
)
# When a thread cannot connect to an alias, the others close theirs between tasks until this time.
_scarce_until: dict[str, float] = {}


class NoConnection(django_db.OperationalError):
    """A task waited for a database connection and got none. This spends no retry."""


class ReusedConnection:
    """One thread's connection to one alias. It calls `on_use` when a task first uses it.

    It has two hooks in Django's wrapper. An execute wrapper looks for statements that change the
    session. `ensure_connection` is replaced, so that a dead connection is noticed before a task's
    first query or transaction: both call that method, and Django has no signal for the moment.
    """

    def __init__(self, alias: str, on_use: Callable[["ReusedConnection"], None]) -> None:
        self.db = db = django_db.connections.create_connection(alias)
        try_last_primary_first(db, db.settings_dict["OPTIONS"])
        options = dialect_of(db).timeout_options(network_timeout()) | db.settings_dict["OPTIONS"]
        db.settings_dict = db.settings_dict | {"OPTIONS": options}
        db.execute_wrappers.append(self._on_query)
        self._django_ensure_connection = db.ensure_connection
        vars(db)["ensure_connection"] = self._ensure_connection
        self.attributes = AttributeSnapshot(db)
        # The current task may have changed the session, or cannot write in it. No other may use it.
        self.has_session_state = False
        # The connection broke, or could not be made.
        self.is_lost = False
        self._dialect = dialect_of(db)
        self._on_use = on_use
        self._is_in_use = self._is_connecting = False
        self._ping_at = self._answered_at = 0.0

    def check(self) -> None:
        """Close the connection if it is dead. This usually takes no round trip."""
        if self.db.connection is not None and (monotonic() >= self._ping_at or self._is_readable()):
            if self._answers():
                self._ping_at = monotonic() + PING_EVERY
            else:
                self.is_lost, self._ping_at = True, 0.0
                self.close()

    def connect(self) -> None:
        """Try once to get a connection that works."""
        db = self.db
        self._is_connecting = True
        try:
            # What the receivers of `connection_created` add is meant for every task.
            with self.attributes.keeping_additions():
                self._django_ensure_connection()
            if db.settings_dict["OPTIONS"].get("pool"):
                # Unless CONN_HEALTH_CHECKS is set, Django's pool hands out dead connections.
                self.check()
        except django_db.Error:
            _scarce_until[db.alias] = monotonic() + 1
            self.close()
            raise
        finally:
            self._is_connecting = False
        self.is_lost = db.connection is None
        self.has_session_state = self.attributes.has_other_settings()

    def end_use(self) -> bool:
        """Close the connection if it should not be kept. Return whether a transaction was open."""
        db, config = self.db, self.db.settings_dict
        self._is_in_use = False
        db.queries_log.clear()
        had_errors, db.errors_occurred = db.errors_occurred, False
        if db.connection is None:
            return False
        left_open: bool = db.in_atomic_block or db.autocommit != config["AUTOCOMMIT"]
        left_open |= db.autocommit and self._dialect.is_in_transaction(db)
        # Django calls every SQLite connection usable, and a new one costs next to nothing.
        self.is_lost = had_errors and (self._dialect.is_embedded or not self._answers())
        is_old = config["CONN_MAX_AGE"] and monotonic() >= (db.close_at or 0)
        if left_open or self.is_lost:
            self.close()
        elif is_old or config["OPTIONS"].get("pool") or self.is_scarce():
            self.release()
        return left_open

    def is_scarce(self) -> bool:
        """Return whether another thread has just failed to connect to this alias."""
        return self.db.alias in _scarce_until and monotonic() < _scarce_until[self.db.alias]

    def release(self) -> None:
        """Close the connection, unless a task that is still running relies on its session."""
        if not self.has_session_state:
            self.close()

    def close(self) -> None:
        # Inside a transaction, Django would only mark the connection as closed.
        self.db.in_atomic_block = False
        with suppress(django_db.Error), self.db.wrap_database_errors:
            if self.has_session_state:
                self._dialect.end_session(self.db)
            self.db.close()
        self.has_session_state = False

    def _ensure_connection(self) -> None:
        if not self._is_connecting:
            if not self._is_in_use:
                self._is_in_use = True
                self._on_use(self)
                if self.attributes.has_other_settings():
                    self.release()
                if monotonic() > self._answered_at + _JUST_ANSWERED:
                    self.check()
            if self.db.connection is None and not self.db.in_atomic_block:
                self._wait_for_connection()
        self._django_ensure_connection()

    def _wait_for_connection(self) -> None:
        """Connect. A task waits out a full server, and a short outage of the queue's database."""
        pause, deadline = IdleSleep(0.01, 0.25), monotonic() + network_timeout()
        attempt = current_attempt.get()
        while self.db.connection is None:
            try:
                self.connect()
            except django_db.OperationalError as error:
                is_worth_waiting = self.db.alias == queue_alias() or _SERVER_FULL.search(str(error))
                if attempt is None or not is_worth_waiting:
                    raise
                if attempt.interruption is not None or monotonic() > deadline:
                    self.is_lost = True
                    raise NoConnection(*error.args) from error
                sleep(pause.next())

    def _on_query(self, execute: Callable[..., object], sql: object, *rest: object) -> object:
        if not (self._is_connecting or self.has_session_state):
            self.has_session_state = not isinstance(sql, str) or (
                may_change_session(sql) and not self.attributes.sets_tenant(sql)
            )
        try:
            result = execute(sql, *rest)
        except django_db.DatabaseError as error:
            # A demoted server still answers pings, so only a new connection finds the primary.
            self.has_session_state |= errors.is_read_only(error)
            # Only a new session looks again which routines there are.
            is_refused = isinstance(error, django_db.ProgrammingError)
            self.has_session_state |= is_refused and routines.PREFIX in str(sql)
            raise
        self._answered_at = monotonic()
        # From a pool, the next task gets another connection.
        if not self.db.settings_dict["OPTIONS"].get("pool"):
            self._ping_at = self._answered_at + PING_EVERY
        return result

    def _answers(self) -> bool:
        try:
            return answers(self.db)
        except NotImplementedError:
            # This back end cannot tell, so the connection is replaced.
            return False

    def _is_readable(self) -> bool:
        """Return whether the server has sent something unasked, as when it ends a session."""
        if not self._dialect.has_socket:
            return False
        try:
            return bool(select([self.db.connection], [], [], 0)[0])
        except Exception:
            # The driver is closed or has no `fileno()`, or the number is too high. A ping decides.
            return True
