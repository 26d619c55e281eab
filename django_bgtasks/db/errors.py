"""Tells what a database error means, whichever database raised it."""

from django.db import DatabaseError


def is_deadlock(error: BaseException) -> bool:
    """Return whether the server undid the transaction to break a deadlock."""
    return _has_code(error, postgres="40P01", mysql=1213)


def is_conflict(error: BaseException) -> bool:
    """Return whether the transaction clashed with another, and may succeed if it is run again."""
    # A serialization failure, and MariaDB's "record has changed since last read".
    return is_deadlock(error) or _has_code(error, postgres="40001", mysql=1020)


def is_lock_timeout(error: BaseException) -> bool:
    """Return whether a statement gave up waiting for a row's lock."""
    return _has_code(error, postgres="55P03", mysql=1205)


def is_read_only(error: BaseException) -> bool:
    """Return whether the server refused a write, as one does that is no longer the primary."""
    return _has_code(error, postgres="25006", mysql=1290)


def is_busy(error: BaseException) -> bool:
    """Return whether SQLite gave up waiting for its one write lock."""
    return getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def is_not_allowed(error: BaseException) -> bool:
    """Return whether the database's user lacks a privilege."""
    return _has_code(error, postgres="42501", mysql=1142)


def _has_code(error: BaseException, *, postgres: str, mysql: int) -> bool:
    if isinstance(error, DatabaseError):
        return error.args[:1] == (mysql,) or getattr(error.__cause__, "sqlstate", None) == postgres
    return getattr(error, "sqlstate", None) == postgres
