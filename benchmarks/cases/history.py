"""Whether rows that are not due, or that cannot be vacuumed, slow a drain."""

import time
from contextlib import closing
from datetime import timedelta

from django.db import connection
from django.db.models import F

from benchmarks import probe
from benchmarks.case import Entry, case, growing
from benchmarks.copies import copy_row, settle
from django_bgtasks import background_task
from django_bgtasks.models import Task

BESIDE_PRUNING = 100_000  # Tasks drained while old rows are pruned, at most.


@background_task
def old_task(number):
    pass


def finished_task(trial) -> Task:
    task = old_task.enqueue(0)
    with trial.workers():
        return task.join(timeout=60)


def drain(trial, count, first=0):
    trial.queue.enqueue_bulk("noop", range(first, first + count))
    return trial.drain(count, first)


@case(
    "history",
    "Drain N no-op tasks beside a history of 100 N finished and 10 N future tasks",
    [Entry("bgtasks", 100_000), Entry("bgtasks", 100_000, history=True)],
    group="load",
    rounds=3,
    reuses_database=True,
)
def history(trial):
    if trial.options.get("history") and not Task.objects.exists():
        copy_row(finished_task(trial), 100 * trial.size)
        copy_row(old_task.using(run_after=timedelta(days=30)).enqueue(0), 10 * trial.size)
    settle()
    return {"tasks/s": drain(trial, trial.size)}


@case(
    "snapshot",
    "Drain no-op tasks while another connection holds an old snapshot",
    [Entry("bgtasks", 1_000_000), Entry("bgtasks", 1_000_000, old_snapshot=True)],
    group="load",
)
def snapshot(trial):
    with closing(connection.copy()) as other, other.cursor() as cursor:
        if trial.options.get("old_snapshot"):
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            cursor.execute("SELECT 1")  # The first query takes the snapshot.
        figures = {"tasks/s": drain(trial, trial.size)}
    settle()
    return figures | {"tasks/s after a vacuum": drain(trial, trial.size // 10, first=trial.size)}


@case(
    "pruning",
    f"Drain up to {BESIDE_PRUNING:,} no-op tasks while the worker prunes N old ones",
    growing(10_000, 100_000, 1_000_000),
)
def pruning(trial):
    task = finished_task(trial)
    old = Task.objects.filter(name=task.name)
    old.update(**{name: F(name) - timedelta(days=30) for name in ("finished_at", "prune_at")})
    copy_row(task, trial.size - 1)
    settle()
    count = min(10 * trial.size, BESIDE_PRUNING)
    trial.queue.enqueue_bulk("noop", range(count))
    due = old.filter(prune_at__isnull=False).order_by("-prune_at")
    with trial.workers():
        started = trial.wait_for_tasks(count)
        trial.wait_until(lambda: not due.values("prune_at")[:1], "pruning", timeout=600)
        elapsed = time.monotonic() - min(started)
    assert not old.exists()
    return {"tasks/s": probe.rate(started), "seconds until drained and pruned": elapsed}
