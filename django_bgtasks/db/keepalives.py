"""How long a silent connection is trusted, so that a vanished host's locks are freed."""

import math

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.conf import settings
from django_bgtasks.db.tuning import Tuning, execute_together, set_local


def usual_patience() -> float:
    """Seconds to wait for the other end before a connection counts as dead."""
    return max(settings.DEAD_AFTER, 5.0)


def demand(db: BaseDatabaseWrapper) -> None:
    """Have the server end the open transaction soon after this host vanishes."""
    if db.vendor == "postgresql":
        with db.cursor() as cursor:
            execute_together(cursor, set_local(_on_the_server()))


def _on_the_server() -> Tuning:
    third = math.ceil(usual_patience() / 3)
    return {
        "tcp_keepalives_idle": third,
        "tcp_keepalives_interval": third,
        "tcp_keepalives_count": 2,
        "tcp_user_timeout": third * 3000,
    }
