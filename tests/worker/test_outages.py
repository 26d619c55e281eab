"""A database outage loses nothing, and never makes a stop hang."""

import time
from signal import SIGTERM

import pytest
from django.db import connection, transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Tally, Task, WorkerProcess
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo, lenient, mark
from tests.testapp.tasks.reliability import awrite, bystander, session, slow_transfer, write
from tests.waiting import wait_until
from tests.worker.watching import (
    QUICK,
    SERVERS,
    all_ended,
    complaints,
    ended,
    wait_for_steady_heartbeats,
    wait_for_workers,
)

on_servers = pytest.mark.only_on(*SERVERS)
on_postgres = pytest.mark.only_on("postgres")


def outlast_a_heartbeat():
    """The length of an outage is its whole point, so this one wait is for a fixed time."""
    time.sleep(1.25 * QUICK["DEAD_AFTER"])


def worker_ids():
    return set(WorkerProcess.objects.values_list("pk", flat=True))


@pytest.mark.parametrize(
    "outage",
    [
        pytest.param("crash", marks=on_servers),
        pytest.param("shutdown", marks=on_postgres),
        pytest.param("black hole", marks=on_servers),
    ],
)
def test_workers_record_what_finished_meanwhile_and_do_not_reap_each_other(
    start_worker, ledger, restartable_server, proxy, outage
):
    options = {"bgtasks": QUICK, "database": {"PORT": proxy.port}}
    workers = [start_worker("--threads", 1, **options) for _ in range(2)]
    tasks = [bystander.enqueue(label) for label in ("meanwhile", "afterwards")]
    ledger.wait_for("start", 2)
    before = worker_ids()
    connection.close()

    server = restartable_server
    {"crash": server.kill, "shutdown": server.stop, "black hole": proxy.black_hole}[outage]()
    ledger.record("go meanwhile")
    outlast_a_heartbeat()
    server.start()
    proxy.restore()

    wait_for_steady_heartbeats()
    ledger.record("go afterwards")
    assert [(ended(task).status, task.attempts) for task in tasks] == [("succeeded", 1)] * 2
    assert ended(echo.enqueue()).status == "succeeded"
    assert worker_ids() == before
    for worker in workers:
        assert "Traceback" not in worker.log
        if outage != "black hole":
            # Once from the supervisor, and once from its child.
            assert worker.log.count("Waiting for the database") in (1, 2)
            worker.wait_for_log("The database is back")


@on_postgres
@pytest.mark.parametrize("task", [write, awrite], ids=["sync", "async"])
def test_an_outage_costs_the_tasks_that_wait_in_a_worker_no_retry(
    start_worker, ledger, proxy, task
):
    def cut_once(link, data):
        if b"testapp_note" in data and ledger.count("start") > 5:
            proxy.on_request = None
            proxy.cut(refuse=True)

    proxy.on_request = cut_once
    enqueue_many(task.prepare(str(n)) for n in range(40))
    flags = ("--threads", 2, "--async-tasks", 2, "--prefetch", 40)
    worker = start_worker(*flags, database={"PORT": proxy.port})
    worker.wait_for_log("Waiting for the database")

    proxy.restore()

    tasks = all_ended()
    assert {each.status for each in tasks} == {"succeeded"}
    assert 1 <= sum(each.failures for each in tasks) <= 2
    assert Note.objects.values("text").distinct().count() == 40


@pytest.mark.parametrize(
    "outage",
    [pytest.param("refused", marks=on_postgres), pytest.param("black hole", marks=on_servers)],
)
def test_a_stop_during_an_outage_does_not_wait_for_its_end(start_worker, proxy, outage):
    # No timeout will come to the rescue.
    patient = {"DEAD_AFTER": 600, "GRACE": 600}
    worker = start_worker(bgtasks=patient, database={"PORT": proxy.port})
    session.enqueue()
    wait_until(Tally.objects.exists)

    proxy.black_hole() if outage == "black hole" else proxy.cut(refuse=True)

    assert worker.stop() == 0
    assert "Stopping without the database" in worker.log
    assert "Traceback" not in worker.log
    wait_until(lambda: not worker.survivors())


@on_postgres
def test_a_stopping_worker_waits_out_a_short_outage_to_record_its_work(start_worker, ledger, proxy):
    task = bystander.enqueue()
    worker = start_worker(database={"PORT": proxy.port})
    ledger.wait_for("start")
    proxy.cut(refuse=True)
    worker.signal(SIGTERM)
    ledger.record("go bystander")
    ledger.wait_for("end")
    worker.wait_for_log("Waiting for the database")

    proxy.restore()

    assert worker.wait() == 0
    assert (ended(task).status, task.attempts) == ("succeeded", 1)


@on_postgres
def test_a_worker_that_starts_during_an_outage_waits_for_its_end(start_worker, proxy, manage):
    proxy.cut(refuse=True)
    worker = start_worker(database={"PORT": proxy.port})
    burst = manage("run_bgtasks", "--burst", database={"PORT": proxy.port})
    assert (burst.returncode, "does not answer" in burst.stderr) == (1, True)
    worker.wait_for_log("Waiting for the database")

    proxy.restore()

    assert ended(echo.enqueue()).status == "succeeded"


@on_postgres
def test_a_query_that_is_only_slow_gets_more_time(start_worker):
    dawdle = "BEGIN PERFORM pg_sleep(5.7); RETURN NEW; END"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE FUNCTION dawdle() RETURNS trigger AS '{dawdle}' LANGUAGE plpgsql")
        cursor.execute(
            "CREATE TRIGGER slow BEFORE INSERT ON bgtasks_error "
            "FOR EACH ROW EXECUTE FUNCTION dawdle()"
        )
        try:
            worker = start_worker(bgtasks=QUICK)
            task = ended(lenient.enqueue("fail"))
        finally:
            cursor.execute("DROP FUNCTION dawdle CASCADE")

    assert (task.error.message, task.attempts) == ("no such order", 1)
    assert "The completer had no answer" in worker.log


@on_postgres
def test_a_silent_listener_and_a_silent_task_connection_are_replaced(start_worker, proxy):
    worker = start_worker("--threads", 1, bgtasks=QUICK, database={"PORT": proxy.port})
    ended(write.enqueue("connects"))
    listeners = wait_until(lambda: len(found := proxy.links(b"LISTEN")) == 2 and found)

    for link in (*listeners, *proxy.links(b"testapp_note")):
        link.black_hole()

    worker.wait_for_log("The listener had no answer")
    task = ended(write.enqueue("connects again"))
    assert (task.status, task.attempts) == ("succeeded", 1)
    wait_until(lambda: len(set(proxy.links(b"LISTEN")) - set(listeners)) == 2)


@on_postgres
def test_a_worker_whose_heartbeat_alone_fails_claims_nothing_until_it_is_back(
    start_worker, ledger, proxy
):
    direct = connection.settings_dict | {"PORT": proxy.port}
    databases = {"default": dict(connection.settings_dict), "direct": direct}
    start_worker(bgtasks=QUICK | {"DIRECT_DATABASE": "direct"}, settings={"DATABASES": databases})
    wait_for_workers()
    proxy.cut(refuse=True)
    outlast_a_heartbeat()

    task = mark.enqueue()
    with pytest.raises(TimeoutError):
        task.join(0.5)
    proxy.restore()

    assert (ended(task).status, task.attempts) == ("succeeded", 1)


@pytest.mark.only_on("mariadb", "mysql")
def test_connections_that_mysql_drops_as_idle_cost_nothing(start_worker, database_server):
    impatient = {"OPTIONS": {"init_command": "SET SESSION wait_timeout = 1"}}
    worker = start_worker("--threads", 1, database=impatient)
    first = ended(session.enqueue())

    # The second leaves the connection idle, and the third follows it with no pause.
    _, slow, last = session.enqueue(), mark.enqueue(seconds=2), session.enqueue()

    assert [(ended(task).status, task.attempts) for task in (slow, last)] == [("succeeded", 1)] * 2
    assert last.result[1] != first.result[1]
    sleeping = "SELECT id FROM information_schema.processlist WHERE db = %s AND id != %s"
    own = connection.connection.thread_id()
    for (each,) in database_server.execute(sleeping, [connection.settings_dict["NAME"], own]):
        database_server.execute(f"KILL {each}")
    assert (task := ended(echo.enqueue())).attempts == 1, task
    assert complaints(worker) == []


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_busy_sqlite_is_an_outage_and_never_a_death(start_worker, ledger, mode):
    connection.cursor().execute(f"PRAGMA journal_mode = {mode}")
    # With a long timeout the workers wait for the lock, and with a short one they get errors.
    timeouts = (0.1, 60)
    workers = [
        start_worker("--threads", 1, bgtasks=QUICK, database={"OPTIONS": {"timeout": timeout}})
        for timeout in timeouts
    ]
    tasks = [bystander.enqueue(label) for label in ("meanwhile", "afterwards")]
    ledger.wait_for("start", 2)
    before = worker_ids()

    with transaction.atomic():
        Note.objects.create(text="Takes the lock.")
        ledger.record("go meanwhile")
        outlast_a_heartbeat()

    wait_for_steady_heartbeats()
    ledger.record("go afterwards")
    assert [(ended(task).status, task.attempts) for task in tasks] == [("succeeded", 1)] * 2
    assert worker_ids() == before
    for worker in workers:
        assert worker.stop() == 0
        assert "Traceback" not in worker.log
    connection.cursor().execute("PRAGMA journal_mode = delete")


@pytest.mark.only_on("sqlite")
def test_atomic_tasks_back_to_back_on_sqlite_do_not_starve_a_heartbeat(start_worker, ledger):
    enqueue_many(slow_transfer.prepare(0.15) for _ in range(25))

    workers = [start_worker("--burst", bgtasks=QUICK) for _ in range(2)]

    assert [worker.wait() for worker in workers] == [0, 0]
    assert set(Task.objects.values_list("status", "crashes")) == {("succeeded", 0)}
    assert ledger.count("start") == Note.objects.count() == 25
