"""History is free: a worker reads no finished or future task. The server does the counting."""

import pytest
from django.db import connection

from django_bgtasks import enqueue_many
from django_bgtasks.db.fields import Now
from django_bgtasks.models import Task
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.reliability import bystander
from tests.waiting import wait_until
from tests.worker.watching import SERVERS

HISTORY = 10_000
OTHER_SESSIONS = "SELECT state FROM pg_stat_activity WHERE datname = %s"


def rows_read(server):
    if connection.vendor == "mysql":
        return sum(int(n) for _, n in server.execute("SHOW GLOBAL STATUS LIKE 'Handler_read%'"))
    # A session reports its counts at the latest when it ends.
    name = connection.settings_dict["NAME"]
    connection.close()
    wait_until(lambda: not server.execute(OTHER_SESSIONS, [name]))
    sql = """
        SELECT seq_tup_read
            + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid)
        FROM pg_stat_user_tables AS t WHERE relname = 'bgtasks_task'"""
    return server.execute(sql, database=name)[0][0]


@pytest.mark.only_on(*SERVERS)
def test_a_worker_reads_no_finished_or_future_task(start_worker, database_server):
    if connection.vendor == "postgresql" and connection.get_database_version() < (15,):
        pytest.skip("Before PostgreSQL 15, the counts arrive at no certain time.")
    enqueue_many(echo.using(run_after=3600).prepare() for _ in range(2 * HISTORY))
    middle = Task.objects.earliest("pk").pk + HISTORY
    Task.objects.filter(pk__lt=middle).update(
        status="succeeded", finished_at=Now(), prune_at=Now(3600)
    )
    tidy_up = "VACUUM ANALYZE" if connection.vendor == "postgresql" else "OPTIMIZE TABLE"
    connection.cursor().execute(f"{tidy_up} bgtasks_task")
    enqueue_many(echo.prepare() for _ in range(100))
    before = rows_read(database_server)

    assert start_worker("--burst").wait() == 0

    assert 100 <= rows_read(database_server) - before < HISTORY / 2
    assert Task.objects.filter(status="succeeded").count() == HISTORY + 100


@pytest.mark.only_on("postgres")
def test_a_running_task_keeps_no_transaction_open(start_worker, ledger, database_server):
    bystander.enqueue()
    start_worker()
    ledger.wait_for("start")

    name = connection.settings_dict["NAME"]
    wait_until(lambda: set(database_server.execute(OTHER_SESSIONS, [name])) == {("idle",)})
