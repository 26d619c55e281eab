"""Reads and writes the states, groups and revocations of Celery's tasks."""

from collections.abc import Collection
from datetime import datetime
from hashlib import blake2b
from typing import NamedTuple

from django_bgtasks.db import clock, queue_dialect
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import delete_by_id, execute, fetch, marks
from django_bgtasks.db.transactions import BATCH, locking, transactional
from django_bgtasks.models.celery import CeleryRecord

STATE, GROUP = "state", "group"
_REVOKED = "revoked"
# As long as Celery's own workers remember a revocation.
_KEEP_REVOKED = 3 * 3600.0


class Record(NamedTuple):
    """Holds a stored value, and when it was stored."""

    value: bytes
    stored_at: datetime


def digest(celery_id: object) -> str:
    return blake2b(str(celery_id).encode(errors="surrogatepass"), digest_size=16).hexdigest()


def write(
    subject: str, name: str, value: bytes = b"", *, number: int = 0, keep: float | None
) -> None:
    """Insert a record, or replace the one of that subject and name."""
    dialect = queue_dialect()
    key, changed = ["subject", "name"], ["value", "number", "stored_at", "expires_at"]
    expires_at = dialect.now_sql(f"{keep:f}") if keep else "NULL"
    sql = f"""
        INSERT INTO bgtasks_celery ({", ".join(key + changed)})
        VALUES (%s, %s, %s, %s, {dialect.now_sql()}, {expires_at})
        {dialect.upsert_sql(key, changed)}"""
    execute(sql, [subject, name, value, number])


def read(name: str, celery_ids: Collection[str]) -> dict[str, Record]:
    """Return the record called `name` of each of these ids that has one."""
    by_digest = {digest(each): each for each in celery_ids}
    sql = f"""
        SELECT subject, value, {queue_dialect().utc_sql("stored_at")} FROM bgtasks_celery
        WHERE subject IN ({marks(by_digest)}) AND name = %s"""
    return {
        by_digest[subject]: Record(bytes(value), clock.from_database(stored_at))
        for subject, value, stored_at in fetch(sql, [*by_digest, name])
    }


def delete(subject: str, name: str) -> None:
    CeleryRecord.objects.filter(subject=subject, name=name).delete()


def revoke(celery_id: str) -> None:
    """Remember that a task must not start, though it may have no row yet."""
    write(_REVOKED, digest(celery_id), keep=_KEEP_REVOKED)


def unrevoke(celery_id: str) -> None:
    delete(_REVOKED, digest(celery_id))


def revoked_digests() -> set[str]:
    sql = "SELECT name FROM bgtasks_celery WHERE subject = %s"
    return {name for (name,) in fetch(sql, [_REVOKED])}


def prune() -> bool:
    """Delete a batch of the records that have expired. Return whether there may be more."""
    # Most projects have none, and then this takes no lock.
    return CeleryRecord.objects.filter(expires_at__lte=Now()).exists() and _prune() == BATCH


@transactional
def _prune() -> int:
    expired = locking(CeleryRecord.objects.filter(expires_at__lte=Now()))
    return delete_by_id("bgtasks_celery", list(expired.values_list("id", flat=True)[:BATCH]))
