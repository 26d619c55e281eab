"""Connections that give up in time, however the server has vanished."""

import copy
import math
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django import db as django_db
from django.db.utils import load_backend

from django_bgtasks.db import tuning
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.keepalives import usual_patience
from django_bgtasks.db.transactions import TURNS

# Of the project's `OPTIONS`. The last three could keep several statements from being sent as one.
_NOT_FOR_A_WORKER = (
    "pool",
    "isolation_level",
    "prepare_threshold",
    "server_side_binding",
    "cursor_factory",
)
# SQLite sleeps between its tries for the write lock, which then lies idle. This wakes at once.
_sqlite_turns = threading.RLock()


def timeouts(db: Any, patience: float) -> dict[str, int]:
    """The driver's options that notice a vanished server."""
    if db.vendor not in ("postgresql", "mysql"):
        return {}
    options = {"connect_timeout": math.ceil(patience)}
    if db.vendor == "postgresql":
        options |= {
            "keepalives_idle": math.ceil(usual_patience() / 3),
            "keepalives_interval": math.ceil(usual_patience() / 3),
            # Keepalives are not sent while a query is still unacknowledged.
            "tcp_user_timeout": math.ceil(usual_patience() * 1000),
        }
    return options


def limit_reads(db: Any, patience: float) -> None:
    """mysqlclient lends its socket to no other thread, so it gives up just after the watchdog."""
    if db.vendor == "mysql":
        db.settings_dict["OPTIONS"]["read_timeout"] = math.ceil(patience + usual_patience() / 8)


def open_private(alias: str, patience: float) -> Any:
    """Return an unconnected twin of `alias` that is outside any pool and gives up in time."""
    config: dict[str, Any] = copy.copy(django_db.connections[alias].settings_dict)
    options = config["OPTIONS"] = dict(config["OPTIONS"])
    config["AUTOCOMMIT"] = True
    config["CONN_HEALTH_CHECKS"] = False
    for unwanted in _NOT_FOR_A_WORKER:
        options.pop(unwanted, None)
    db = load_backend(config["ENGINE"]).DatabaseWrapper(config, queue_alias())
    options.update(timeouts(db, patience))
    limit_reads(db, patience)
    seconds = math.ceil(patience)
    if db.vendor == "postgresql":
        # A frozen process answers keepalives, but must not keep its locks either.
        when_frozen = tuning.set_local({"idle_in_transaction_session_timeout": seconds * 1000})
        config[tuning.ON_BEGIN] = "; ".join([*tuning.FOR_A_WORKER, *when_frozen])
        db.execute_wrappers.append(tuning.tune_lone_statements)
    elif db.vendor == "mysql":
        idle = f"SET SESSION wait_timeout = {4 * seconds}"
        given = options.get("init_command", "").rstrip("; \n")
        options["init_command"] = f"{given}; {idle}" if given else idle
    elif db.vendor == "sqlite":
        config[TURNS] = _sqlite_turns
    return db


@dataclass(eq=False, slots=True)
class Query:
    """A wait for the server."""

    db: Any
    patience: float
    was_cut: bool = False

    def cut(self) -> None:
        """End the wait from another thread."""
        connection = self.db.connection
        self.was_cut |= connection is not None and self.db.vendor != "sqlite"
        if connection is not None and self.db.vendor == "postgresql":
            with (
                suppress(OSError, self.db.Database.Error),
                socket.socket(fileno=socket.dup(connection.fileno())) as link,
            ):
                link.shutdown(socket.SHUT_RDWR)


# Those of `answers()` that are under way, for the watchdog.
pings: set[Query] = set()


def answers(db: Any) -> bool:
    """`is_usable()`, but on PostgreSQL with an end to the wait."""
    pings.add(ping := Query(db, usual_patience() / 3))
    try:
        return bool(db.is_usable())
    finally:
        pings.discard(ping)
