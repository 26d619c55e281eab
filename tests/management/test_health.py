"""`health`, and what every subcommand says when the database is not usable."""

import json
import signal
import socket

import pytest

from django_bgtasks.db.fields import Now
from django_bgtasks.models import Task, WorkerProcess
from django_bgtasks.store import workers
from tests.testapp.tasks.outside import private
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def register(worker_id, hostname=None, silent_for=0):
    details = {"hostname": hostname or socket.gethostname(), "pid": 7, "threads": 1}
    workers.register(worker_id, details | {"async_tasks": 1})
    WorkerProcess.objects.filter(pk=worker_id).update(heartbeat_at=Now(-silent_for))


def test_health_follows_a_real_workers_heartbeat(bgtasks, start_worker, settings):
    settings.BGTASKS = {"DEAD_AFTER": 1}
    assert bgtasks("health").code == 1

    worker = start_worker()
    wait_until(lambda: bgtasks("health").code == 0)
    worker.signal_all(signal.SIGSTOP)
    wait_until(lambda: bgtasks("health", "--timeout", 1).code == 1)
    worker.signal_all(signal.SIGCONT)
    wait_until(lambda: bgtasks("health").code == 0)


def test_another_hosts_worker_does_not_vouch_for_this_one(bgtasks, settings):
    settings.BGTASKS = {"DEAD_AFTER": 300}
    register(1, "elsewhere")
    register(2, silent_for=600)

    run = bgtasks("health", "--json")

    assert (run.code, run.json["healthy"]) == (1, False)
    assert "has had a heartbeat for 10 min" in run.json["problems"][0]
    assert (
        bgtasks("health", "--any-host").code == bgtasks("health", "--host", "Elsewhere").code == 0
    )
    register(3)
    assert bgtasks("health").code == 0


def test_status_and_health_agree_that_a_worker_is_stalled(bgtasks):
    register(1)
    WorkerProcess.objects.update(is_stalled=True)

    assert bgtasks("status").out.rstrip().endswith("stalled")
    assert "cannot record outcomes" in bgtasks("health").err


def test_a_stuck_task_is_flagged_but_restarts_no_container_unless_asked(bgtasks):
    register(1)
    task = private.enqueue()
    Task.objects.update(status="running", worker_id=1, started_at=Now(-700))

    run = bgtasks("health")

    assert run.code == 0
    assert f"Stuck: private #{task.pk}" in run.out
    assert f"Stuck: private #{task.pk}" in bgtasks("status").out
    assert bgtasks("health", "--fail-on-stuck").code == 1


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_an_unreachable_database_is_told_without_a_traceback(manage):
    for subcommand, code in [("health", 1), ("status", 3)]:
        with socket.socket() as refusing:
            refusing.bind(("127.0.0.1", 0))
            run = manage("bgtasks", subcommand, database={"PORT": refusing.getsockname()[1]})

        assert run.returncode == code
        assert run.stderr.startswith("CommandError: The database 'default' failed")


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_health_does_not_hang_on_a_silent_database(manage):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        database = {"PORT": silent.getsockname()[1]}
        run = manage("bgtasks", "health", "--timeout", 0.2, "--json", database=database)

    assert run.returncode == 1
    assert json.loads(run.stdout)["problems"] == ["The database did not answer in 0.2 s."]


@pytest.mark.parametrize(("words", "code"), [("health", 1), ("enqueue private", 3)])
def test_missing_migrations_are_named(manage, database_server, tmp_path, words, code):
    name = str(tmp_path / "empty.sqlite3")
    if database_server:
        database_server.create_database(name := f"unmigrated_{code}")

    run = manage("bgtasks", *words.split(), "--settings=tests.settings", database={"NAME": name})

    assert run.returncode == code
    assert run.stderr.endswith("missing or out of date. Run `manage.py migrate`.\n")
