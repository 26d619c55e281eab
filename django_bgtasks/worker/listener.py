"""Hears the hints that other processes send through PostgreSQL."""

import logging
import multiprocessing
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

_ECHO_DELAY = notify.QUIET_PERIOD + 0.001


class Listener(DatabaseLoop):
    """Passes each topic to `on_hint` at once, and again when its sender's quiet period is over."""

    is_direct = True
    may_be_slow = False

    def __init__(self, on_hint: Callable[[str], None], *channels: str) -> None:
        super().__init__()
        self.on_hint, self.channels = on_hint, channels
        # If not, the processes of one worker pass their hints to each other.
        self.is_listening = False
        self._echoes: dict[str, float] = {}
        self._ping_at = 0.0
        self._socket_sleeper = SocketSleeper()

    def run(self) -> None:
        notify.local_listeners.append(self.on_hint)
        try:
            if notify.can_notify(queue_connection()):
                super().run()
            while not self.is_stopped:
                self._socket_sleeper.wait(None)
        finally:
            notify.local_listeners.remove(self.on_hint)
            self._socket_sleeper.close()

    def work(self) -> float:
        if self.db.connection is None and not self._listen():
            self._socket_sleeper.wait(None)
            return 0
        with self.db.wrap_database_errors:
            link = self.db.connection.pgconn
            link.consume_input()
            while notification := link.notifies():
                self._hear(notification.extra.decode(errors="replace"))
        now = monotonic()
        for topic in [topic for topic, due in self._echoes.items() if due <= now]:
            del self._echoes[topic]
            self.on_hint(topic)
        if now >= self._ping_at:
            # Silence is normal here, so only a question shows that the connection is dead.
            fetch("SELECT 1")
            self._ping_at = now + self.patience / 2
        return min([self._ping_at, *self._echoes.values()]) - monotonic()

    def sleep(self, seconds: float) -> None:
        self._socket_sleeper.wait(seconds, *filter(None, [self.db.connection]))

    def wake(self) -> None:
        self._socket_sleeper.wake()

    def disconnect(self) -> None:
        self.is_listening = False
        super().disconnect()

    def _listen(self) -> bool:
        name = f"bgtasks listener {token_hex(8)}"
        self._connect_as(name)
        if not (settings.DIRECT_DATABASE or _session_was_started_as(name)):
            if multiprocessing.parent_process() is None:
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
            self.on_hint(missed)
        return True

    def _connect_as(self, name: str) -> None:
        """Skip Django's first queries, which could leave `name` in a pooler's session."""
        params = self.db.get_connection_params() | {"application_name": name}
        with self.db.wrap_database_errors:
            self.db.connection = self.db.get_new_connection(params)
        self.db.set_autocommit(True)

    def _hear(self, topic: str) -> None:
        self._echoes[topic] = monotonic() + _ECHO_DELAY
        self.on_hint(topic)


def _session_was_started_as(name: str) -> bool:
    """Whether the server started this session for the one connection that gave it `name`.

    Only then may it LISTEN, which lasts as long as the session. A pooler that shares its sessions
    starts them itself and passes a client's name on with SET, which leaves `reset_val` as it was.
    """
    # PgBouncer would leave the name there for a next client that has none, so this takes it back.
    sql = "SELECT set_config(name, reset_val, false) FROM pg_settings WHERE name = %s"
    return fetch(sql, ["application_name"]) == [(name,)]
