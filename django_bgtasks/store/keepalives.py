"""How long a silent connection is trusted, so that a vanished host's locks are freed."""

import math
from typing import Any

from django_bgtasks.conf import settings
from django_bgtasks.store import sessions
from django_bgtasks.store.sql import execute


def usual_patience() -> float:
    """Seconds to wait for the other end before a connection counts as dead."""
    return max(settings.DEAD_AFTER, 5.0)


def keep(db: Any) -> None:
    """Save `demand` its statement, where the session allows. Only outside a transaction."""
    if db.vendor == "postgresql" and db.get_autocommit():
        sessions.still_needed(db, _on_the_server())


def demand(db: Any) -> None:
    """Have the server end the open transaction soon after this host vanishes."""
    if db.vendor == "postgresql" and not sessions.has(db, wanted := _on_the_server()):
        execute(sessions.set_local(wanted))


def _on_the_server() -> sessions.Tuning:
    third = math.ceil(usual_patience() / 3)
    return {
        "tcp_keepalives_idle": third,
        "tcp_keepalives_interval": third,
        "tcp_keepalives_count": 2,
        "tcp_user_timeout": third * 3000,
    }
