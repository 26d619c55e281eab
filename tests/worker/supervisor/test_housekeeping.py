"""What a worker does besides its tasks, and how little that costs them."""

from time import monotonic

import pytest
from django.db import connection, connections
from django.db.models import Max

from django_bgtasks import Worker, enqueue_many
from django_bgtasks.db.fields import Now
from django_bgtasks.models import Task, WorkerProcess
from django_bgtasks.store import claim
from tests.callers import uncommitted
from tests.db.routers import QueueApart
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.reliability import bystander
from tests.testapp.tasks.surroundings import watched
from tests.waiting import wait_until
from tests.worker.watching import QUICK, SERVERS, ended

pytestmark = pytest.mark.django_db(transaction=True)
on_postgres = pytest.mark.only_on("postgres")


def wait_for_a_heartbeat():
    def latest():
        return WorkerProcess.objects.aggregate(at=Max("heartbeat_at"))["at"]

    before = latest()
    wait_until(lambda: latest() != before)


@on_postgres
def test_a_dead_hosts_tasks_free_their_slots_call_their_hooks_or_wait_their_delay(
    start_worker, ledger
):
    failed, following = watched.enqueue("never"), watched.enqueue()
    delayed = bystander.enqueue()
    doomed = start_worker()
    ledger.wait_for("start", 2)
    doomed.kill_all()
    WorkerProcess.objects.update(heartbeat_at=Now(-60.0))

    start_worker(bgtasks=QUICK | {"RECOVERY_DELAY": 600})

    assert [ended(failed).status, ended(following).status] == ["failed", "succeeded"]
    assert [note.text for note in wait_until(Note.objects.all)] == [
        f"{failed.pk} failed WorkerCrashed"
    ]
    delayed.refresh_from_db()
    assert delayed.status == "scheduled"
    assert 590 < (delayed.run_after - delayed.error.created_at).total_seconds() < 610


@on_postgres
def test_heartbeats_write_to_no_task_and_go_on_while_housekeeping_is_blocked(ledger, settings):
    def query(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.description and cursor.fetchall()

    settings.BGTASKS = QUICK
    bystander.enqueue()
    with Worker():
        ledger.wait_for("start")
        version = query("SELECT xmin::text FROM bgtasks_task")
        with uncommitted(lambda: query("LOCK TABLE bgtasks_limit_nudge")):
            wait_until(lambda: query("SELECT 1 FROM pg_locks WHERE NOT granted"))
            wait_for_a_heartbeat()
            wait_for_a_heartbeat()
        assert query("SELECT xmin::text FROM bgtasks_task") == version
        ledger.record("go bystander")


@pytest.mark.only_on("sqlite")
def test_an_idle_worker_polls_without_writing(settings, monkeypatch):
    def version():
        return connection.cursor().execute("PRAGMA data_version").fetchone()

    def wait_for_polls():
        polls.clear()
        wait_until(lambda: len(polls) >= 20)

    settings.BGTASKS = {"IDLE_SLEEP": 0.005, "MAX_IDLE_SLEEP": 0.005, "DEAD_AFTER": 3600}
    polls, ready_queues = [], claim.ready_queues
    monkeypatch.setattr(claim, "ready_queues", lambda: polls.append(1) or ready_queues())

    def is_quiet():
        before = version()
        wait_for_polls()
        return version() == before

    with Worker():
        # The first rounds may meet what a worker writes as it starts.
        assert any(is_quiet() for _ in range(10))


@pytest.mark.only_on(*SERVERS)
def test_a_worker_prunes_by_itself_and_around_a_row_that_is_locked():
    locked, *_ = enqueue_many(echo.prepare() for _ in range(1_500))
    Task.objects.update(status="succeeded", finished_at=Now(), prune_at=Now(-1.0))

    with uncommitted(lambda: Task.objects.select_for_update().get(pk=locked)), Worker():
        task = ended(echo.enqueue())
        wait_until(lambda: Task.objects.count() == 2)

    assert set(Task.objects.values_list("pk", flat=True)) == {locked, task.pk}


@pytest.mark.once
def test_an_idle_worker_polls_ever_more_rarely_until_it_finds_work(settings, monkeypatch):
    settings.BGTASKS = {"IDLE_SLEEP": 0.002, "MAX_IDLE_SLEEP": 3600, "DEAD_AFTER": 3600}
    polls, ready_queues = [], claim.ready_queues
    monkeypatch.setattr(claim, "ready_queues", lambda: polls.append(monotonic()) or ready_queues())

    with Worker():
        # Had work not reset the sleep, the second round would take minutes.
        for _ in range(2):
            ended(echo.enqueue())
            polls.clear()
            wait_until(lambda: len(polls) >= 8)
            assert polls[7] - polls[6] > 0.002 * 2**3


MIGRATE_BOTH = """
from django.core.management import call_command
from django.db import connections

for db in connections.all():
    call_command("migrate", "django_bgtasks", database=db.alias, verbosity=0)
    print(db.alias, "bgtasks_task" in db.introspection.table_names())
call_command("bgtasks", "prune")
"""


class MigratedApart(QueueApart):
    def allow_migrate(self, db, app_label, **hints):
        return (db == "other") == (app_label == "django_bgtasks")


@pytest.mark.only_on(*SERVERS)
def test_a_router_decides_where_the_tables_are_made_and_tuned(manage, database_server):
    databases = {}
    for alias in connections:
        database_server.create_database(name := f"routed_{alias}")
        databases[alias] = database_server.database(name)
    routed = {"DATABASES": databases, "DATABASE_ROUTERS": [f"{__name__}.MigratedApart"]}

    run = manage("shell", "--command", MIGRATE_BOTH, settings=routed)

    assert run.returncode == 0, run.stderr
    assert "default False\nother True\n" in run.stdout
    if connection.vendor == "postgresql":
        sql = "SELECT reloptions FROM pg_class WHERE relname = 'bgtasks_task'"
        [(options,)] = database_server.execute(sql, database="routed_other")
        assert "autovacuum_vacuum_scale_factor=0.02" in options
