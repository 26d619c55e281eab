"""How fast workers empty a queue that was filled before they started."""

from django.db import connection

from benchmarks.case import Alternative, Entry, comparison
from benchmarks.project.models import Note


@comparison(
    "drain",
    "Drain no-op tasks",
    [
        Entry("bgtasks", 150_000),
        Entry("bgtasks", 100_000, body="async_noop"),
        Entry("bgtasks", 150_000, processes=2),
        Entry("pgqueuer", 30_000, batch=200, pool=True),
        Entry("pgqueuer", 50_000, batch=1000, processes=2, pool=True),
        Alternative("pgqueuer", 50_000, batch=200, processes=2, pool=True),
        Alternative("pgqueuer", 30_000, batch=1000, pool=True),
        Alternative("pgqueuer", 30_000, batch=200),
        Entry("procrastinate", 1_000, processes=2, concurrency=8),
        Alternative("procrastinate", 1_000, processes=2, concurrency=8, body="async_noop"),
        Alternative("procrastinate", 1_000, processes=2),
        Entry("dbos", 2_000, processes=2, worker_concurrency=200),
        Alternative("dbos", 2_000, processes=2),
        Alternative("dbos", 2_000, processes=2, worker_concurrency=32),
        Alternative("dbos", 2_000, processes=2, worker_concurrency=200, body="async_noop"),
        Entry("tasks_db", 700, processes=2),
        Alternative("tasks_db", 700, processes=4),
        Entry("ox", 1_000, processes=2),
        Alternative("ox", 1_000, processes=2, threads=4),
        Alternative("ox", 1_000, processes=4),
        Entry("celery", 2_500, processes=2, pool="solo"),
        Alternative("celery", 2_500, processes=2, pool="prefork"),
        Entry("dramatiq", 6_000, processes=2, threads=1),
        Alternative("dramatiq", 6_000, processes=2, threads=2),
        Alternative("dramatiq", 6_000, processes=2, threads=8),
        Alternative("huey", 6_000, processes=2),
        Entry("huey", 6_000, processes=2, threads=4),
    ],
    charted=True,
)
def drain(trial, body="noop"):
    options = dict(trial.options)
    trial.queue.enqueue_bulk(options.pop("body", body), range(trial.size))
    if connection.vendor == "postgresql":
        connection.cursor().execute("ANALYZE")  # As autovacuum would within the minute.
    return {"tasks/s": trial.drain(trial.size, **options)}


@comparison(
    "orm",
    "Drain tasks that do one ORM insert",
    [
        Entry("bgtasks", 8_000, processes=2),
        Entry("bare", 8_000, processes=2, threads=8),
        Entry("bare", 8_000, processes=2, threads=2),
        Entry("pgqueuer", 5_000, processes=2, batch=200, pool=True),
        Entry("procrastinate", 800, processes=2, concurrency=8),
        Entry("tasks_db", 600, processes=2),
        Alternative("ox", 800, processes=2),
        Entry("ox", 800, processes=2, threads=4),
        Entry("celery", 1_500, processes=2, pool="solo"),
        Alternative("celery", 1_500, processes=4, pool="solo"),
        Alternative("celery", 1_500, processes=2, pool="prefork"),
        Entry("dramatiq", 3_000, processes=2, threads=2),
        Alternative("dramatiq", 3_000, processes=2, threads=8),
        Entry("huey", 3_000, processes=2),
        Alternative("huey", 3_000, processes=2, threads=4),
        Alternative("huey", 3_000, processes=4),
    ],
    charted=True,
)
def drain_inserts(trial):
    if trial.contender == "bare":
        figures = {
            "tasks/s": trial.drain(trial.size, body="insert", tasks=trial.size, **trial.options)
        }
    else:
        figures = drain(trial, body="insert")
    assert Note.objects.count() == trial.size
    return figures


@comparison(
    "tasks-backends",
    "Drain no-op tasks of `django.tasks`",
    [
        Entry("tasks_bgtasks", 20_000),
        Entry("tasks_db", 700, processes=2),
        Entry("ox", 1_000, processes=2),
        Alternative("ox", 1_000, processes=2, threads=4),
    ],
)
def drain_django_tasks(trial):
    return drain(trial)


@comparison(
    "sqlite",
    "Drain no-op tasks on SQLite",
    [
        Entry("bgtasks", 50_000),
        Entry("tasks_db", 500),
        Entry("ox", 500),
        Alternative("ox", 500, threads=4),
        Entry("huey_sqlite", 2_000),
    ],
    database="sqlite",
)
def drain_on_sqlite(trial):
    return drain(trial)


@comparison(
    "mariadb",
    "Drain no-op tasks on MariaDB",
    [
        Entry("bgtasks", 30_000),
        Entry("tasks_db", 500, processes=2),
        Alternative("tasks_db", 500),
        Entry("ox", 500, processes=2),
        Alternative("ox", 500, processes=2, threads=4),
    ],
    database="mariadb",
)
def drain_on_mariadb(trial):
    return drain(trial)
