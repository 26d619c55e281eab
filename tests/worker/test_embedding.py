"""`Worker` inside other programs. The recipes are read from the docs, and run as they stand."""

import re
import signal
import sys
import threading
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from asgiref.sync import async_to_sync
from django.db import connection
from django.http import HttpResponse
from django.urls import path

from django_bgtasks import Worker, background_task, current_task
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Schedule, Task, WorkerProcess
from tests.processes import PYTHONPATH, ROOT
from tests.servers import free_port
from tests.testapp.tasks.basics import aecho, echo, gated
from tests.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.django_db(transaction=True)

urlpatterns = [path("", lambda request: HttpResponse(str(gated.enqueue("web").pk)))]


def our_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith("bgtasks")]


def test_a_worker_runs_tasks_until_stopped_leaves_nothing_and_starts_again():
    worker, before = Worker(queues="default", threads=2), len(our_threads())
    assert worker.stop()

    for _ in range(2):
        with worker:
            assert [each.enqueue(7).join(DEADLINE).result for each in (echo, aecho)] == [7, 7]
            with pytest.raises(RuntimeError, match="already running"):
                worker.start()

        assert not WorkerProcess.objects.exists()
        wait_until(lambda: len(our_threads()) <= before)


def test_a_worker_declares_and_fires_schedules():
    @background_task(every=0.05)
    def often(): ...

    with Worker():
        wait_until(lambda: Task.objects.filter(name=often.name, status="succeeded").count() >= 2)

    assert Schedule.objects.get().is_declared


def test_run_returns_at_the_end_of_a_burst():
    task = echo.enqueue(1)

    Worker(burst=True, threads=1).run()

    assert task.join(0).status == "succeeded"


@pytest.mark.only_on("postgres")
def test_a_worker_on_the_callers_thread_leaves_its_connection_as_configured():
    Worker(threads=1, burst=True).run()

    assert "keepalives_idle" not in connection.settings_dict["OPTIONS"]


def test_a_worker_is_an_async_context_manager():
    async def main():
        async with Worker():
            return await (await aecho.aenqueue(3)).ajoin(DEADLINE)

    assert async_to_sync(main)().result == 3


def test_a_task_that_outlasts_the_grace_goes_back_spending_nothing():
    began = threading.Event()

    @background_task
    def endless():
        while True:
            current_task().set_progress(0, 1)
            began.set()
            threading.Event().wait(0.01)

    task, worker = endless.enqueue(), Worker(grace=0).start()
    assert began.wait(DEADLINE)

    wait_until(worker.stop)

    task.refresh_from_db()
    assert (task.status, task.failures, task.crashes) == ("ready", 0, 0)


def test_a_task_can_stop_its_own_worker():
    worker = Worker()

    @background_task
    def last():
        worker.stop()

    task = last.enqueue()
    worker.run()

    assert task.join(0).status == "succeeded"


@pytest.mark.once
def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(InvalidOption, match="threads must be a whole number"):
        Worker(threads=0)


@pytest.mark.once
@pytest.mark.parametrize(
    "use", ["Worker().run()", "Worker().start(); signal.signal(15, lambda *a: exit()); sleep(99)"]
)
def test_a_program_that_is_told_to_end_lets_its_task_finish(commands, ledger, use):
    task = gated.enqueue("a")
    imports = "import django, signal; from time import sleep; from django_bgtasks import Worker"
    program = commands.start_program(sys.executable, "-c", f"{imports}; django.setup(); {use}")
    ledger.wait_for("start")

    program.signal(signal.SIGTERM)
    wait_until(WorkerProcess.objects.filter(is_stopping=True).exists)
    ledger.record("go a")

    assert (program.wait(), task.join(0).status) == (0, "succeeded")


def recipe(file_name):
    manual = (ROOT / "docs" / "embedding.md").read_text()
    return re.search(rf"```python\n(# \S*{file_name}\n.*?)```", manual, re.DOTALL)[1]


def get(port):
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
        return page.read()


GUNICORN = "gunicorn -c {0}/gunicorn.conf.py -w 2 -b 127.0.0.1:{1} wsgi"
UVICORN = "uvicorn --app-dir {0} --workers 2 --port {1} asgi:application"


@pytest.mark.once
@pytest.mark.parametrize("command", [GUNICORN, f"{GUNICORN} --preload", UVICORN])
def test_the_recipe_runs_a_requests_task_and_drains_on_sigterm(commands, ledger, tmp_path, command):
    for name in ("gunicorn.conf.py", "asgi.py"):
        (tmp_path / name).write_text(recipe(name))
    wsgi = "from django.core import wsgi\napplication = wsgi.get_wsgi_application()"
    (tmp_path / "wsgi.py").write_text(wsgi)
    server = commands.start_program(
        *(sys.executable, "-m", *command.format(tmp_path, port := free_port()).split()),
        settings={"ROOT_URLCONF": __name__},
        env={"PYTHONPATH": f"{PYTHONPATH}:{tmp_path}", "HOME": str(tmp_path)},
    )
    wait_until(lambda: WorkerProcess.objects.count() == 2)
    task = Task.objects.get(pk=int(wait_until(lambda: get(port))))
    [start] = ledger.wait_for("start")
    assert start.pid in {each.pid for each in server.descendants()}

    server.signal(signal.SIGTERM)
    wait_until(WorkerProcess.objects.filter(pid=start.pid, is_stopping=True).exists)
    ledger.record("go web")
    server.wait()

    assert (task.join(0).status, task.attempts) == ("succeeded", 1)
    assert not WorkerProcess.objects.exists()
