"""Where a task runs: in which process, on which thread, and over what kind of connection."""

import os
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from django_bgtasks import Worker, enqueue_many
from django_bgtasks.models import Task
from tests.servers import LOOPBACK, Postgres, find_program
from tests.testapp.tasks.basics import echo, mark
from tests.testapp.tasks.reliability import bystander, hang
from tests.testapp.tasks.surroundings import (
    blocked_sync_call,
    fetch,
    keepalives_at_a_checkpoint,
    keepalives_when_atomic,
    process,
    threads_of_two_queries,
)
from tests.waiting import wait_until
from tests.worker.watching import ended, errors

once = pytest.mark.once
on_postgres = pytest.mark.only_on("postgres")

VIEWS = """
import os
from django_bgtasks import background_task
from tests.ledger import record

record("imported")
urlpatterns = []

@background_task
def from_a_view():
    return os.getpid()
"""
LIKE_A_PROJECT_THAT_FORKS = """
import multiprocessing
multiprocessing.set_start_method("fork", force=True)
from tests.settings import *
"""


@pytest.fixture
def web_server(tmp_path):
    with HTTPServer((LOOPBACK, 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}/"
        server.shutdown()


@once
def test_one_thread_is_the_main_thread_of_a_process_that_is_no_fork_of_the_supervisor(
    start_worker, tmp_path, web_server
):
    (tmp_path / "forking.py").write_text(LIKE_A_PROJECT_THAT_FORKS)
    task, request = process.enqueue(), fetch.enqueue(web_server)

    flags = ("--pythonpath", tmp_path, "--settings", "forking")
    assert start_worker("--burst", "--threads", 1, *flags).wait() == 0

    is_main_thread, command_line = ended(task).result
    assert is_main_thread
    assert "bootstrap.py" in " ".join(command_line)
    assert ended(request).result == 200


@once
def test_a_task_beside_the_views_is_found_and_the_supervisor_imports_none(
    start_worker, ledger, tmp_path
):
    (tmp_path / "views.py").write_text(VIEWS)
    task = echo.enqueue()
    Task.objects.update(name="views.from_a_view", payload="[[],{}]")

    worker = start_worker("--burst", "--pythonpath", tmp_path, settings={"ROOT_URLCONF": "views"})

    assert worker.wait() == 0
    assert [entry.pid for entry in ledger.entries("imported")] == [task.join(0).result]
    assert task.result != worker.pid


@once
def test_async_tasks_keep_to_one_thread_each_and_share_no_more_than_there_are(
    transactional_db, ledger
):
    with Worker(threads=3):
        blocked_sync_call.enqueue()
        [blocked] = ledger.wait_for("blocked")
        # With one context for all, this would wait behind the call that is blocked.
        assert blocked.thread not in ended(threads_of_two_queries.enqueue()).result
        ledger.record("unblock")
        ids = enqueue_many(threads_of_two_queries.prepare() for _ in range(40))
        pairs = [ended(task).result for task in Task.objects.filter(pk__in=ids)]

    assert all(first == second for first, second in pairs)
    assert 1 < len(set(pairs)) <= 3


@once
def test_a_default_timeout_ends_a_task_that_has_none_unless_it_is_lifted(start_worker):
    endless, lifted = hang.enqueue("safe points"), mark.using(timeout=False).enqueue(seconds=0.6)

    start_worker(bgtasks={"TIMEOUT": 0.2})

    assert (ended(endless).status, errors(endless)) == ("failed", ["TaskTimeout"])
    assert (ended(lifted).status, errors(lifted)) == ("succeeded", [])


@once
def test_an_embedded_worker_says_that_it_cannot_force_a_timeout(transactional_db, ledger, caplog):
    bystander.using(timeout=0.05).enqueue()

    with Worker():
        wait_until(lambda: "only run_bgtasks can force it" in caplog.text)
        ledger.record("go bystander")

    assert ledger.count("start") == 1


@on_postgres
def test_both_ends_of_a_connection_that_locks_a_task_notice_a_vanished_host(start_worker):
    tasks = [keepalives_when_atomic.enqueue(), keepalives_at_a_checkpoint.enqueue()]

    assert start_worker("--burst", bgtasks={"DEAD_AFTER": 21}).wait() == 0

    assert [ended(task).result for task in tasks] == [(7, 7)] * 2


POOLED = """
from django.core.management import call_command
from django_bgtasks import enqueue_many
from django_bgtasks.models import Task
from tests.testapp.tasks.surroundings import encrypted_session

call_command("migrate", "django_bgtasks")
enqueue_many(encrypted_session.prepare() for _ in range(200))
call_command("run_bgtasks", "--burst", "--processes=2", "--threads=2", "--prefetch=2")

assert set(Task.objects.values_list("status", "attempts")) == {("succeeded", 1)}
sessions = {task.result for task in Task.objects.all()} | {encrypted_session()}
assert all(is_encrypted for _, _, is_encrypted in sessions)
assert len({backend for _, backend, _ in sessions}) == len(sessions)
"""


@on_postgres
def test_a_pool_over_tls_that_the_parent_has_used_is_not_inherited(manage):
    openssl = find_program("openssl")
    with Postgres() as server:
        key, certificate = server.data / "server.key", server.data / "server.crt"
        request = "req -x509 -nodes -newkey ed25519 -subj /CN=localhost"
        subprocess.run([openssl, *request.split(), "-keyout", key, "-out", certificate], check=True)
        os.chown(key, server.data.stat().st_uid, -1)
        server.settings["ssl"] = "on"
        server.restart()
        database = server.database() | {"OPTIONS": {"pool": True, "sslmode": "require"}}

        run = manage("shell", "--command", POOLED, database=database)

    assert run.returncode == 0, run.stderr
    assert "WARNING" not in run.stderr
