"""Collects the parts of a Celery chord. Each part takes the same few queries, however many come.

Call `lock` first, in a transaction. Parts then take turns, so exactly one of them is the last.
"""

from typing import NamedTuple

from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import delete_by_id, execute, fetch
from django_bgtasks.models.celery import CeleryRecord
from django_bgtasks.store.celery import records

# The count is of the parts that have returned, less those that were added along the way.
_COUNT, _SIZE = "count", "size"
# A chord that completes is deleted. One that failed waits this long for someone to retry a part.
_KEEP = 30 * 86400.0
_LAST = 2**62


class Standing(NamedTuple):
    """Says how far a chord has come, and what is stored of one of its parts."""

    # None until the last part has been sent.
    missing: int | None
    part: bytes | None


def set_size(chord_id: str, size: int) -> None:
    records.write(records.digest(chord_id), _SIZE, number=size, keep=_KEEP)


def lock(chord_id: str, *, add: int) -> None:
    """Lock the chord, and add to its count."""
    subject = records.digest(chord_id)
    sql = "UPDATE bgtasks_celery SET number = number + %s WHERE subject = %s AND name = %s"
    while not execute(sql, [add, subject, _COUNT]):
        count = CeleryRecord(subject=subject, name=_COUNT, stored_at=Now(), expires_at=Now(_KEEP))
        CeleryRecord.objects.bulk_create([count], ignore_conflicts=True)


def standing(chord_id: str, task_id: str) -> Standing:
    part = records.digest(task_id)
    sql = "SELECT name, number, value FROM bgtasks_celery WHERE subject = %s AND name IN (%s,%s,%s)"
    rows = {row[0]: row[1:] for row in fetch(sql, [records.digest(chord_id), _COUNT, _SIZE, part])}
    return Standing(
        missing=rows[_SIZE][0] - rows[_COUNT][0] if _SIZE in rows else None,
        part=bytes(rows[part][1]) if part in rows else None,
    )


def add_part(chord_id: str, task_id: str, index: int | None, value: bytes) -> None:
    subject, name = records.digest(chord_id), records.digest(task_id)
    records.write(subject, name, value, number=_LAST if index is None else index, keep=_KEEP)


def remove_part(chord_id: str, task_id: str) -> None:
    records.delete(records.digest(chord_id), records.digest(task_id))


def parts(chord_id: str) -> list[bytes]:
    """Return the parts in the order of the chord's header."""
    rows = CeleryRecord.objects.filter(subject=records.digest(chord_id))
    rows = rows.exclude(name__in=[_COUNT, _SIZE, records.STATE, records.GROUP])
    return list(map(bytes, rows.order_by("number", "id").values_list("value", flat=True)))


def delete(chord_id: str) -> None:
    rows = CeleryRecord.objects.filter(subject=records.digest(chord_id))
    rows = rows.exclude(name__in=[records.STATE, records.GROUP])
    delete_by_id("bgtasks_celery", list(rows.values_list("id", flat=True)))
