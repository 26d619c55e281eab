"""A worker that is short of connections claims only while it can record, and says when it can't."""

import pytest
from django.db import connection, transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task
from tests.testapp.tasks.basics import gated, mark
from tests.testapp.tasks.memory import keep_connected
from tests.waiting import wait_until
from tests.worker.watching import QUICK, all_ended, ended

pytestmark = pytest.mark.only_on("postgres")


@pytest.fixture
def limit_to(database_server, transactional_db):
    """Sets how many connections the user `limited` may have."""

    def limit_to(count):
        database_server.execute(f"ALTER ROLE limited CONNECTION LIMIT {count}")

    database_server.execute("CREATE ROLE limited LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
    yield limit_to
    database_server.execute("DROP ROLE limited")


def test_tasks_are_recorded_though_their_threads_want_every_connection(
    limit_to, start_worker, ledger
):
    limit_to(10)
    enqueue_many(keep_connected.prepare() for _ in range(40))
    start_worker("--threads", 16, database={"USER": "limited"})
    [first, *_] = ledger.wait_for("connected")

    ledger.record("go", id=first.id)

    assert ended(Task.objects.get(pk=first.id)).status == "succeeded"
    for task in Task.objects.all():
        ledger.record("go", id=task.pk)
    assert {(task.status, task.failures) for task in all_ended()} == {("succeeded", 0)}


def test_a_worker_that_cannot_record_claims_nothing_and_is_unhealthy(
    limit_to, start_worker, manage, ledger, database_server
):
    _, finished = gated.enqueue("first"), gated.enqueue("meanwhile")
    start_worker(bgtasks=QUICK | {"DEAD_AFTER": 5}, database={"USER": "limited"})
    ledger.wait_for("start", 2)
    wait_until(lambda: manage("bgtasks", "health").returncode == 0)
    # The lock shows which connection records.
    cut = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE wait_event_type = 'Lock' AND query LIKE '%INSERT INTO "bgtasks_tally"%'"""

    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE bgtasks_tally IN SHARE MODE")
        ledger.record("go first")
        limit_to(0)
        wait_until(lambda: database_server.execute(cut))
    ledger.record("go meanwhile")
    wait_until(lambda: "cannot record" in manage("bgtasks", "health").stderr)
    waiting = mark.enqueue()

    assert manage("bgtasks", "health").returncode == 1
    assert (Task.objects.get(pk=waiting.pk).status, ledger.count("start")) == ("ready", 2)
    limit_to(-1)
    assert (ended(finished).status, finished.attempts) == ("succeeded", 1)
    assert ended(waiting).status == "succeeded"
    wait_until(lambda: manage("bgtasks", "health").returncode == 0)
