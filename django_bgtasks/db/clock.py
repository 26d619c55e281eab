"""Time on the database's clock, stored as UTC whatever `USE_TZ` and `TIME_ZONE` say."""

from datetime import UTC, datetime

from django.conf import settings
from django.utils import timezone

from django_bgtasks.db.alias import queue_connection

_NOW = {
    "postgresql": "statement_timestamp()",
    "mysql": "UTC_TIMESTAMP(6)",
    "sqlite": "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', 'now')",
}
_LATER = {
    "postgresql": "(statement_timestamp() + ({}) * interval '1 second')",
    "mysql": "(UTC_TIMESTAMP(6) + INTERVAL ROUND(({}) * 1000000) MICROSECOND)",
    "sqlite": "strftime('%%Y-%%m-%%d %%H:%%M:%%f000', julianday('now') + ({}) / 86400.0)",
}
_UNTIL = {
    "postgresql": "date_part('epoch', {} - statement_timestamp())",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), {}) * 1e-6)",
    "sqlite": "((julianday({}) - julianday('now')) * 86400)",
}


def now_sql(vendor: str, plus_seconds: str | None = None) -> str:
    return _NOW[vendor] if plus_seconds is None else _LATER[vendor].format(plus_seconds)


def until_sql(vendor: str, instant: str) -> str:
    return _UNTIL[vendor].format(instant)


def utc_sql(vendor: str, instant: str) -> str:
    """Select an instant as a naive time in UTC, whatever zone the session is in."""
    return f"({instant} AT TIME ZONE 'UTC')" if vendor == "postgresql" else instant


def aware(value: datetime) -> datetime:
    """Return `value` in UTC. A naive one is in the project's time zone."""
    if timezone.is_naive(value):
        value = value.replace(tzinfo=timezone.get_default_timezone())
    return value.astimezone(UTC)


def as_shown(value: datetime) -> datetime:
    """Return an aware `value` in the form that the project's own datetimes have."""
    return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())


def to_database(value: datetime, vendor: str) -> datetime | str:
    if vendor == "postgresql":
        return aware(value)
    # SQLite compares these as text, so every one has all six decimals.
    return aware(value).replace(tzinfo=None).isoformat(" ", "microseconds")


def from_database(value: datetime | str) -> datetime:
    """Read what `utc_sql` selects."""
    naive = datetime.fromisoformat(value) if isinstance(value, str) else value
    return naive.replace(tzinfo=UTC)


def now() -> datetime:
    """Ask the database for the time, aware and in UTC."""
    db = queue_connection()
    with db.cursor() as cursor:
        cursor.execute(f"SELECT {utc_sql(db.vendor, now_sql(db.vendor))}", ())
        return from_database(cursor.fetchone()[0])
