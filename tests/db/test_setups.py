"""The promises hold behind poolers, on a database of the queue's own, and with odd clocks."""

from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import connection, connections
from django.db.transaction import TransactionManagementError

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task, WorkerProcess
from tests.proxy import Proxy
from tests.servers import Pgpool
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo, lenient, mark
from tests.testapp.tasks.reliability import bystander, session
from tests.testapp.tasks.sessions import SESSION_STATE
from tests.waiting import wait_until
from tests.worker.watching import (
    QUICK,
    SERVERS,
    all_ended,
    complaints,
    ended,
    errors,
    wait_for_steady_heartbeats,
    wait_for_workers,
)

on_postgres = pytest.mark.only_on("postgres")

# Often enough that psycopg prepares every statement, if it is set to.
A_BIT_OF_EVERYTHING = """
from django_bgtasks import enqueue_many
from tests.testapp.tasks.basics import doomed
from tests.testapp.tasks.reliability import awrite, transfer, write

for n in range(8):
    tasks = [
        write.enqueue(f"sync {n}"),
        awrite.enqueue(f"async {n}"),
        transfer.enqueue(f"atomic {n}", gated=False),
        write.using(run_after=0.01).enqueue(f"later {n}"),
    ]
    assert {(task.join(60).status, task.attempts) for task in tasks} == {("succeeded", 1)}
enqueue_many(write.prepare(f"bulk {n}") for n in range(50))
assert doomed.enqueue().join(60).status == "failed"
"""


def do_a_bit_of_everything(commands, *flags, **overrides):
    """Return the worker, stopped, after it has served a program that is set up the same way."""
    worker = commands.start("run_bgtasks", *flags, **overrides)
    program = commands.run("shell", "--command", A_BIT_OF_EVERYTHING, **overrides)
    assert program.returncode == 0, program.stderr
    assert [task.status for task in all_ended()].count("succeeded") == 4 * 8 + 50 + 1
    assert worker.stop() == 0
    assert Note.objects.count() == 4 * 8 + 50 + 1
    assert [line for line in complaints(worker) if "doomed" not in line] == []
    assert not WorkerProcess.objects.exists()
    return worker


@on_postgres
@pytest.mark.parametrize("has_direct", [False, True], ids=["pooler alone", "direct database"])
def test_behind_pgbouncer(commands, pgbouncer, has_direct):
    direct = dict(connection.settings_dict)
    databases = {"default": direct | {"PORT": pgbouncer.port}, "direct": direct}
    bgtasks = {"MAX_IDLE_SLEEP": 0.05, "DIRECT_DATABASE": "direct" if has_direct else None}

    worker = do_a_bit_of_everything(
        commands, "--processes", 2, bgtasks=bgtasks, settings={"DATABASES": databases}
    )

    assert worker.log.count("behind a pooler") == (0 if has_direct else 1)
    assert_sessions_are_clean(pgbouncer)


def assert_sessions_are_clean(pooler):
    """Borrow many sessions at once, so as to meet those that a worker has used."""
    with ExitStack() as stack:
        for _ in range(16):
            client = stack.enter_context(pooler.connect(connection.settings_dict["NAME"]))
            stack.enter_context(client.transaction())
            assert client.execute(SESSION_STATE).fetchall() == []
            assert client.execute("SELECT * FROM pg_prepared_statements").fetchall() == []


@on_postgres
def test_behind_pgpool(commands, database_server):
    # Without its usual DISCARD ALL, it hands each session on just as it was left.
    settings = {"reset_query_list": "ABORT", "num_init_children": 24}
    with Pgpool(database_server, settings=settings) as pgpool:
        # The second worker gets the sessions of the first.
        for _ in range(2):
            do_a_bit_of_everything(commands, "--threads", 2, database={"PORT": pgpool.port})
            Task.objects.all().delete()
            Note.objects.all().delete()

        # It lends a session only to a client that connects just as its last one did.
        for _ in range(50):
            assert ask_as_the_site(pgpool, SESSION_STATE) == []


def ask_as_the_site(pooler, sql):
    with closing(connection.copy()) as site:
        site.settings_dict["PORT"] = pooler.port
        return site.cursor().execute(sql).fetchall()


@on_postgres
@pytest.mark.parametrize("through", ["a proxy", "pgpool"])
def test_a_worker_with_sessions_of_its_own_is_woken(start_worker, database_server, through):
    between = Pgpool(database_server) if through == "pgpool" else Proxy(database_server.port)
    with between:
        never_polls = {"IDLE_SLEEP": 600, "MAX_IDLE_SLEEP": 600, "DEAD_AFTER": 600}
        worker = start_worker(database={"PORT": between.port}, bgtasks=never_polls)

        assert [ended(echo.enqueue(n)).result for n in range(5)] == list(range(5))
        assert worker.stop() == 0

    assert "behind a pooler" not in worker.log


@on_postgres
@pytest.mark.parametrize(
    "options",
    [
        {"pool": {"min_size": 1, "max_size": 2}},
        {"server_side_binding": True},
        {"server_side_binding": True, "prepare_threshold": 0},
    ],
    ids=["pool", "server-side binding", "prepared statements"],
)
def test_with_options_of_the_driver(commands, options):
    do_a_bit_of_everything(commands, database={"OPTIONS": options})


@on_postgres
def test_no_connection_of_a_pool_is_shared_between_processes(start_worker, ledger):
    flags = ("--processes", 2, "--threads", 1, "--prefetch", 1)
    start_worker(*flags, database={"OPTIONS": {"pool": True}})
    enqueue_many(bystander.prepare() for _ in range(2))
    ledger.wait_for("start", 2)
    ids = enqueue_many(session.prepare() for _ in range(100))

    ledger.record("go bystander")

    pairs = {task.result for task in all_ended() if task.pk in ids}
    assert len({pid for pid, _ in pairs}) == 2
    assert len({backend for _, backend in pairs}) == len(pairs)


@pytest.mark.only_on("sqlite", "postgres")
@pytest.mark.django_db(transaction=True, databases=["default", "other"])
@pytest.mark.parametrize("how", ["setting", "router"])
def test_on_a_database_of_its_own(commands, settings, how):
    if how == "setting":
        settings.BGTASKS = {"DATABASE": "other"}
    else:
        settings.DATABASE_ROUTERS = ["tests.db.routers.QueueApart"]
    overrides = {"DATABASE_ROUTERS": settings.DATABASE_ROUTERS}

    with connection.cursor() as cursor:
        tables = [t for t in connection.introspection.table_names() if t.startswith("bgtasks_")]
        for table in tables:
            cursor.execute(f"ALTER TABLE {table} RENAME TO gone_{table}")
        try:
            do_a_bit_of_everything(commands, settings=overrides, bgtasks={"MAX_IDLE_SLEEP": 0.05})
        finally:
            for table in tables:
                cursor.execute(f"ALTER TABLE gone_{table} RENAME TO {table}")


def test_without_time_zone_support(start_worker, ledger, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Pacific/Auckland"
    start_worker(settings={"USE_TZ": False, "TIME_ZONE": settings.TIME_ZONE})
    wait_for_workers()
    zone = ZoneInfo(settings.TIME_ZONE)
    due = datetime.now(zone) + timedelta(seconds=0.5)

    soon = mark.using(run_after=due.replace(tzinfo=None)).enqueue()
    later = mark.using(run_after=3600).enqueue()

    assert ended(soon).status == "succeeded"
    [start] = ledger.entries("start")
    assert start.time >= due.timestamp() - 0.001
    assert abs(soon.finished_at.replace(tzinfo=zone).timestamp() - start.time) < 60
    later.refresh_from_db()
    assert later.status == "scheduled"


@pytest.mark.only_on(*SERVERS)
def test_with_worker_clocks_that_are_minutes_wrong(start_worker, ledger):
    flags = ("--threads", 1, "--settings", "tests.db.wrong_clock")
    for seconds in ("600", "-600"):
        start_worker(*flags, bgtasks=QUICK, env={"CLOCK_IS_AHEAD_BY": seconds})
    held = [bystander.using(expires=120).enqueue() for _ in range(2)]
    first, second = ledger.wait_for("start", 2)
    assert abs(first.time - second.time) > 1000
    later, retried = mark.using(run_after=300).enqueue(), lenient.enqueue("error")

    wait_for_steady_heartbeats()
    ledger.record("go bystander")

    assert [(ended(task).status, errors(task)) for task in held] == [("succeeded", [])] * 2
    wait_until(Task.objects.filter(pk=retried.pk, status="scheduled").exists)
    for task in (later, retried):
        task.refresh_from_db()
        assert task.status == "scheduled"
    assert 30 <= (retried.run_after - retried.error.created_at).total_seconds() <= 34
    assert abs((held[0].finished_at - later.created_at).total_seconds()) < 120


@pytest.mark.urls("tests.db.urls")
def test_under_atomic_requests_a_failed_view_queues_nothing(client, transactional_db, monkeypatch):
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)

    task_id = int(client.get("/order/").content)
    with pytest.raises(RuntimeError):
        client.get("/order/?then=fail")
    with pytest.raises(TransactionManagementError, match="non_atomic_requests"):
        client.get("/order/?then=join")

    assert list(Task.objects.values_list("pk", "status")) == [(task_id, "ready")]
