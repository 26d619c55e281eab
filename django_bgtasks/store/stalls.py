"""Marks the workers that are alive but cannot record outcomes or claim tasks."""

from collections.abc import Collection

from django_bgtasks.models import WorkerProcess


def mark(stalled: Collection[int], *, among: Collection[int]) -> None:
    """Mark the `stalled` workers, and clear the mark of the others `among` these."""
    rows = WorkerProcess.objects.filter(pk__in=among)
    rows.filter(pk__in=stalled).update(is_stalled=True)
    rows.exclude(pk__in=stalled).update(is_stalled=False)
