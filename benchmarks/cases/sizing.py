"""What a task and an idle worker cost the database server."""

import time

import psutil
from django.db import connection
from django.utils import timezone

from benchmarks.case import Entry, case
from benchmarks.cases.workers import wait_for_idle_workers
from django_bgtasks.models import Task

SECONDS = 6


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


class Meter:
    """Adds up the server's CPU seconds and WAL bytes over its `with` blocks."""

    def __init__(self):
        self._server = psutil.Process(ask("SELECT pg_backend_pid()")).parent()
        self.cpu = self.wal = 0.0

    def __enter__(self):
        self._add(-1)
        return self

    def __exit__(self, *exc_info):
        self._add(+1)

    def _add(self, sign):
        # The first four times include those of children that have ended.
        processes = [self._server, *self._server.children()]
        self.cpu += sign * sum(sum(each.cpu_times()[:4]) for each in processes)
        self.wal += sign * float(ask("SELECT pg_current_wal_insert_lsn() - '0/0'"))


def count_connections():
    return ask("""
        SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
        AND backend_type = 'client backend' AND pid <> pg_backend_pid()""")


@case(
    "sizing",
    "The server's cost of a task, from enqueue to pruning and vacuum, at N tasks a second",
    [
        Entry("bgtasks", 12, per_call=1),
        Entry("bgtasks", 120, per_call=1),
        Entry("bgtasks", 1_200, per_call=1),
        Entry("bgtasks", 12_000, per_call=100),
    ],
    group="load",
    lower_is_better=True,
)
def sizing(trial):
    per_call, count = trial.options["per_call"], trial.size * SECONDS
    enqueue = trial.queue.enqueue_each if per_call == 1 else trial.queue.enqueue_bulk
    meter = Meter()
    with trial.workers():
        wait_for_idle_workers(trial, 1)
        with meter:
            began = time.monotonic()
            for first in range(0, count, per_call):
                time.sleep(max(0, began + first / trial.size - time.monotonic()))
                enqueue("noop", range(first, min(first + per_call, count)))
            trial.wait_for_tasks(count)
        connections = count_connections()
    stored = ask("SELECT pg_total_relation_size('bgtasks_task')")
    # This stands for the days until the rows are due, and is not counted.
    Task.objects.update(prune_at=timezone.now())
    with trial.workers(), meter:
        trial.wait_until(lambda: not Task.objects.exists(), "pruning", timeout=180)
        ask("VACUUM bgtasks_task")
    return {
        "CPU µs a task": 1e6 * meter.cpu / count,
        "WAL bytes a task": meter.wal / count,
        "stored bytes a task": stored / count,
        "connections": connections,
    }


@case(
    "idle-server",
    "The server's cost of each of N idle workers",
    [Entry("bgtasks", 8)],
    group="load",
    lower_is_better=True,
)
def idle_server(trial):
    with trial.workers(copies=trial.size):
        wait_for_idle_workers(trial, trial.size)
        time.sleep(3)  # Until their sleep between polls has grown to the full.
        with Meter() as meter:
            time.sleep(2 * SECONDS)
        connections = count_connections()
    worker_seconds = trial.size * 2 * SECONDS
    return {
        "% of a core": 100 * meter.cpu / worker_seconds,
        "WAL bytes/s": meter.wal / worker_seconds,
        "connections": connections / trial.size,
    }
