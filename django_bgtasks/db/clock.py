"""Reads the database's clock, and converts times to and from the UTC in which they are stored."""

from datetime import UTC, datetime

from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.alias import queue_connection

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def aware(value: datetime) -> datetime:
    """Return `value` in UTC. A naive one is in the project's time zone."""
    if timezone.is_naive(value):
        value = value.replace(tzinfo=timezone.get_default_timezone())
    # Unlike `astimezone`, this gives no subclass, such as freezegun's, which msgspec refuses.
    return _EPOCH + (value - _EPOCH)


def as_shown(value: datetime) -> datetime:
    """Return an aware `value` in the form that the project's own datetimes have."""
    return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())


def to_database(value: datetime, db: BaseDatabaseWrapper) -> datetime | str:
    """Return `value` as a query parameter, in UTC whatever `USE_TZ` and `TIME_ZONE` say."""
    if db.features.supports_timezones:
        return aware(value)
    # SQLite compares these as text, so every one has all six decimals.
    return aware(value).replace(tzinfo=None).isoformat(" ", "microseconds")


def from_database(value: datetime | str) -> datetime:
    """Return the aware time for a value that was selected with `Dialect.utc_sql`."""
    naive = datetime.fromisoformat(value) if isinstance(value, str) else value
    # Several times as quick as `replace()`.
    return datetime.combine(naive, naive.time(), UTC)


def now() -> datetime:
    """Ask the database for the time, aware and in UTC."""
    dialect = queue_dialect()
    with queue_connection().cursor() as cursor:
        cursor.execute(f"SELECT {dialect.utc_sql(dialect.now_sql())}", ())
        return from_database(cursor.fetchone()[0])
