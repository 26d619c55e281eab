"""Listens for the notifications that other processes send through PostgreSQL."""

import logging
from collections.abc import Callable
from secrets import token_hex
from time import monotonic

from django_bgtasks.conf import settings
from django_bgtasks.db import notify
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import fetch
from django_bgtasks.worker.database import DatabaseLoop
from django_bgtasks.worker.loop import SocketSleeper

logger = logging.getLogger(__name__)

_REPEAT_AFTER = notify.QUIET_PERIOD + 0.001


class Listener(DatabaseLoop):
    """Calls `on_topic` with each topic that is notified, by this process or by another.

    It calls again once the sender's quiet period is over, for the commits that sent nothing.
    """

    is_direct = True
    may_be_slow = False

    def __init__(self, on_topic: Callable[[str], None], *channels: str) -> None:
        super().__init__()
        self.on_topic, self.channels = on_topic, channels
        # While this is false, the processes of one worker pass notifications to each other.
        self.is_listening = False
        self._repeat_at: dict[str, float] = {}
        self._ping_at = 0.0
        self._socket_sleeper = SocketSleeper()

    def run(self) -> None:
        notify.local_listeners.append(self.on_topic)
        try:
            if notify.can_notify(queue_connection()):
                super().run()
            while not self.is_stopped:
                self._socket_sleeper.wait(None)
        finally:
            notify.local_listeners.remove(self.on_topic)
            self._socket_sleeper.close()

    def work(self) -> float:
        if self.db.connection is None and not self._listen():
            self._socket_sleeper.wait(None)
            return 0
        with self.db.wrap_database_errors:
            pgconn = self.db.connection.pgconn
            pgconn.consume_input()
            while notification := pgconn.notifies():
                self._hear(notification.extra.decode(errors="replace"))
        now = monotonic()
        for topic in [topic for topic, due in self._repeat_at.items() if due <= now]:
            del self._repeat_at[topic]
            self.on_topic(topic)
        if now >= self._ping_at:
            # Silence is normal here, so only a query shows that the connection is dead.
            fetch("SELECT 1")
            self._ping_at = now + self.query_timeout / 2
        return min([self._ping_at, *self._repeat_at.values()]) - monotonic()

    def sleep(self, seconds: float) -> None:
        self._socket_sleeper.wait(seconds, *filter(None, [self.db.connection]))

    def wake(self) -> None:
        self._socket_sleeper.wake()

    def disconnect(self) -> None:
        self.is_listening = False
        super().disconnect()

    def _listen(self) -> bool:
        """Connect and LISTEN. Return False if a pooler makes that impossible."""
        name = f"bgtasks listener {token_hex(8)}"
        self._connect_as(name)
        if not (settings.DIRECT_DATABASE or _session_was_started_as(name)):
            if notify.HOUSEKEEPING_CHANNEL in self.channels:  # Once for each worker.
                logger.info(
                    "The database is behind a pooler, so this worker polls. "
                    "Set BGTASKS['DIRECT_DATABASE'] to have tasks start at once."
                )
            self.disconnect()
            return False
        self.db.connection.add_notify_handler(lambda heard: self._hear(heard.payload))
        with self.db.cursor() as cursor:
            for channel in self.channels:
                cursor.execute(f"LISTEN {channel}")
        self.is_listening = True
        for missed in (notify.ANY_QUEUE, notify.HOUSEKEEPING):
            self.on_topic(missed)
        return True

    def _connect_as(self, name: str) -> None:
        """Connect without Django's first queries, which could leave `name` in a pooled session."""
        params = self.db.get_connection_params() | {"application_name": name}
        with self.db.wrap_database_errors:
            self.db.connection = self.db.get_new_connection(params)
        self.db.set_autocommit(True)

    def _hear(self, topic: str) -> None:
        self._repeat_at[topic] = monotonic() + _REPEAT_AFTER
        self.on_topic(topic)


def _session_was_started_as(name: str) -> bool:
    """Return whether the server started this session for the one connection that gave it `name`.

    Only then may it LISTEN, which lasts as long as the session. A pooler that shares its sessions
    starts them itself and passes a client's name on with SET, which leaves `reset_val` as it was.
    """
    # PgBouncer would leave the name there for a next client that has none, so this takes it back.
    sql = "SELECT set_config(name, reset_val, false) FROM pg_settings WHERE name = %s"
    return fetch(sql, ["application_name"]) == [(name,)]
