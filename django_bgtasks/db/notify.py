"""Notifies workers that there is work. If a notification is lost, they find the work by polling."""

import logging
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from math import inf
from typing import TYPE_CHECKING, cast

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.conf import settings
from django_bgtasks.db import dialect_of
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.travel import real_monotonic

if TYPE_CHECKING:
    from django.db.backends.postgresql.operations import DatabaseOperations

logger = logging.getLogger(__name__)

CHANNEL = "bgtasks"
# A second channel, so that a notification wakes only the processes that act on it.
HOUSEKEEPING_CHANNEL = "bgtasks_housekeeping"
# A topic is a queue's name or one of these, which no queue can be called.
ANY_QUEUE = ",any"
HOUSEKEEPING = ",housekeeping"
CANCELLED = ",cancelled"
# A process repeats a topic no sooner than this. Listeners look again once it has passed,
# and so find the commits that sent nothing, even if their process has exited since.
QUIET_PERIOD = 0.005
_MOST_TOPICS = 20

# These are called with the topics that this very process sends, on every database.
local_listeners: list[Callable[[str], None]] = []
_sent_at: dict[str, float] = {}


def wake(topics: Collection[str], db: BaseDatabaseWrapper | None = None) -> None:
    """Send `topics` after the commit. Transactions that hold a NOTIFY commit one at a time."""
    db = db or queue_connection()
    if not topics or not (local_listeners or can_notify(db)):
        return
    if len(topics) > _MOST_TOPICS:
        topics = (ANY_QUEUE, HOUSEKEEPING)
    if db.in_atomic_block:
        db.on_commit(partial(_send, db, topics))
    # The caller has just written, so spare it the check of the connection in `get_autocommit()`.
    elif db.autocommit:
        _send(db, topics)


def can_notify(db: BaseDatabaseWrapper) -> bool:
    """Return whether notifications reach other processes."""
    return dialect_of(db).has_notify and settings.NOTIFY


def _send(db: BaseDatabaseWrapper, topics: Collection[str]) -> None:
    for topic in topics:
        for listener in local_listeners:
            listener(topic)
        now = real_monotonic()
        # A test that counts queries must get the same number however fast it runs.
        is_too_soon = now - _sent_at.get(topic, -inf) < QUIET_PERIOD and not db.queries_logged
        if is_too_soon or not (can_notify(db) and db.connection):
            continue
        if len(_sent_at) > 10_000:
            _sent_at.clear()
        _sent_at[topic] = now
        try:
            with db.cursor() as cursor:
                cursor.execute(_notify_sql(topic), ())
        except Error as error:
            logger.debug("Could not wake the workers, which will poll instead: %s", error)
            return


@lru_cache(maxsize=256)
def _notify_sql(topic: str) -> str:
    # NOTIFY takes no parameters, but is quicker than `pg_notify()` and never goes to a standby.
    channel = HOUSEKEEPING_CHANNEL if topic == HOUSEKEEPING else CHANNEL
    operations = cast("DatabaseOperations", queue_connection().ops)
    return str(operations.compose_sql(f"NOTIFY {channel}, %s", [topic])).replace("%", "%%")
