"""A child is the same project as its `manage.py`, and is as quick to replace as is safe."""

import os
import pty
import re
import select
import subprocess
import sys
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import psutil
import pytest
from django.core.management import CommandError, call_command

from django_bgtasks import enqueue_many
from django_bgtasks.worker.supervisor import template
from tests.commands import DJANGO
from tests.processes import is_alive
from tests.testapp.tasks.reliability import bystander
from tests.testapp.tasks.starting import ask, colour, count_in_pools, debug, draw, stage
from tests.waiting import DEADLINE, wait_until
from tests.worker.watching import all_ended, complaints, ended

once = pytest.mark.once
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has a template.")

HOSTS = Path(__file__).parent
RUN_WORKER = "from django.core.management import call_command as c; c('run_bgtasks', '--burst')"
OTHER_WORK = f"from tests.ledger import record; record('other work'); {RUN_WORKER}"


def manage_py(host):
    return sys.executable, HOSTS / host / "manage.py"


@once
def test_children_have_the_class_that_django_configurations_chose(commands):
    task = stage.enqueue()

    flags = ("--burst", "--configuration", "Production")
    assert commands.start_program(*manage_py("configured"), "run_bgtasks", *flags).wait() == 0

    assert ended(task).result == "production"


@once
def test_children_have_the_set_up_in_manage_py_but_not_what_follows(commands, ledger):
    task = colour.enqueue()

    worker = commands.start_program(*manage_py("own_manage"), "--blue", "run_bgtasks", "--burst")

    assert worker.wait() == 0
    assert ended(task).result == "blue"
    assert [entry.pid for entry in ledger.entries("finished")] == [worker.pid]


@once
def test_django_admin_starts_children_too(commands):
    task = draw.enqueue()

    django_admin = Path(sys.executable).with_name("django-admin")
    assert commands.start_program(django_admin, "run_bgtasks", "--burst").wait() == 0

    assert ended(task).status == "succeeded"


@once
def test_a_command_that_calls_the_worker_is_not_run_again(commands, ledger):
    task = draw.enqueue()

    assert commands.start_program(*manage_py("own_manage"), "shell", "-c", OTHER_WORK).wait() == 0

    assert ledger.count("other work") == 1
    assert ledger.count("set up", pid=ended(task).result[0]) == 1


@once
def test_a_script_that_calls_the_worker_is_not_run_again(commands, ledger, tmp_path):
    (script := tmp_path / "nightly.py").write_text(
        f"import sys; sys.path.append({str(HOSTS / 'configured')!r})\n"
        f"import configurations; configurations.setup(); {OTHER_WORK}"
    )
    task = stage.enqueue()

    env = {"DJANGO_SETTINGS_MODULE": "configured_settings", "DJANGO_CONFIGURATION": "Production"}
    assert commands.start_program(sys.executable, script, env=env).wait() == 0

    assert (ledger.count("other work"), ended(task).result) == (1, "production")


@once
def test_a_script_without_a_settings_module_is_told_what_to_do(monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")

    with pytest.raises(CommandError, match="Set DJANGO_SETTINGS_MODULE"):
        call_command("run_bgtasks")


@pytest.fixture
def start_importing(start_worker, tmp_path):
    def start(code, *flags):
        counted = f"from tests.ledger import record\nrecord('imported')\n{code}"
        (tmp_path / "heavy.py").write_text(counted)
        return start_worker("--pythonpath", tmp_path, *flags, bgtasks={"IMPORTS": ["heavy"]})

    return start


@once
@on_linux
def test_the_project_is_imported_once_for_children_that_differ(start_importing, ledger):
    enqueue_many(draw.prepare() for _ in range(6))

    worker = start_importing("", "--burst", "--max-tasks", 1, "--processes", 2)

    assert worker.wait() == 0
    pids, numbers = zip(*(task.result for task in all_ended()), strict=True)
    assert (len(set(pids)), len(set(numbers)), ledger.count("imported")) == (6, 6, 1)
    assert complaints(worker) == []


@once
@on_linux
@pytest.mark.parametrize(
    "code",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "from django.db import connection; connection.ensure_connection()",
        "import socket; clients = socket.socketpair()",
    ],
    ids=["thread", "database", "socket"],
)
def test_an_import_that_makes_a_fork_unsafe_is_repeated(start_importing, ledger, code):
    task = draw.enqueue()

    worker = start_importing(code, "--burst", "--max-tasks", 1)

    assert worker.wait() == 0
    assert (ended(task).status, ledger.count("imported")) == ("succeeded", 2)
    assert worker.log.count("load the project anew") == 1


def template_of(worker):
    [found] = wait_until(lambda: [p for p in worker.descendants() if p.name() == template.NAME])
    return found


@once
@on_linux
def test_a_fork_outlives_the_template_which_is_replaced(start_importing, ledger):
    def crash(count):
        pid = ledger.wait_for("start", count)[-1].pid
        os.kill(pid, SIGKILL)
        worker.wait_for_log(f"Process {pid} was killed by SIGKILL")

    bystander.enqueue()
    worker = start_importing("")
    crash(1)
    ledger.wait_for("start", 2)
    assert ledger.count("imported") == 1

    (first := template_of(worker)).kill()
    wait_until(lambda: not is_alive(first))
    crash(2)
    ledger.wait_for("start", 3)

    assert template_of(worker) != first
    assert not psutil.pid_exists(first.pid)


@once
@on_linux
def test_forks_and_the_template_die_with_the_supervisor(start_importing, ledger):
    enqueue_many(bystander.prepare() for _ in range(2))
    worker = start_importing("", "--processes", 2, "--threads", 1, "--prefetch", 1)
    # Frozen, a child can do nothing about it by itself.
    for entry in ledger.wait_for("start", 2):
        os.kill(entry.pid, SIGSTOP)

    worker.signal(SIGKILL)

    wait_until(lambda: not worker.survivors())


@once
def test_reload_outlives_a_typo_that_stops_django_from_starting(start_worker, tmp_path):
    def deploy_until(code, condition):
        # The watcher may not have had its first look yet.
        wait_until(lambda: condition() or not app.write_text(code), interval=0.3)

    (app := tmp_path / "release.py").write_text("")
    worker = start_worker(
        *("--reload", "--pythonpath", tmp_path),
        settings={"INSTALLED_APPS": ["django_bgtasks", "release"], "ROOT_URLCONF": None},
    )
    worker.wait_for_log("Worker started")

    deploy_until("(", lambda: "SyntaxError" in worker.log)
    deploy_until("print('mended')", lambda: "mended" in worker.log)

    assert worker.log.count("SyntaxError") == 1


@once
def test_gevent_stops_the_worker_with_a_fix_that_works(commands):
    task = draw.enqueue()
    command = (*manage_py("green"), "run_bgtasks", "--burst")

    for env in ({}, {"REAL_THREADS": "1"}):
        patched = commands.start_program(*command, env=env)
        assert patched.wait() == 1
        assert 'if "run_bgtasks" not in sys.argv' in patched.log

    assert commands.start_program(*command, env={"FIXED": "1"}).wait() == 0
    assert ended(task).attempts == 1


@once
def test_an_embedded_worker_stops_a_gevent_server_from_booting(commands, tmp_path):
    config, address = HOSTS / "green" / "gunicorn.conf.py", f"unix:{tmp_path}/s"

    server = commands.start_program(
        *(sys.executable, "-m", "gunicorn", "-c", config, "-b", address, "--no-control-socket")
    )

    assert server.wait() != 0
    assert "A worker needs real threads" in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a pool does not fork.")
def test_the_pools_of_a_task_have_django_and_connections_of_their_own(start_worker):
    task = count_in_pools.enqueue()

    worker = start_worker("--burst")

    assert worker.wait() == 0
    assert (ended(task).result, complaints(worker)) == ([1] * 9, [])


def read_until(descriptor, pattern):
    seen = ""
    while not re.search(pattern, seen):
        assert select.select([descriptor], [], [], DEADLINE)[0], seen
        more = os.read(descriptor, 4096)
        assert more, seen
        seen += more.decode()


@once
def test_the_debugger_works_in_a_terminal_and_ctrl_c_still_stops_gracefully(commands, ledger):
    def in_terminal(command, **options):
        options |= {"stdin": line, "stdout": line, "stderr": line, "start_new_session": False}
        return subprocess.Popen(command, preexec_fn=lambda: os.login_tty(line), **options)

    keyboard, line = pty.openpty()
    worker = commands.start_program(*DJANGO, "run_bgtasks", "--max-tasks", 1, popen=in_terminal)
    # The second runs in a fork.
    for number in (111, 222):
        task = debug.enqueue(number)
        read_until(keyboard, r"\(Pdb\)")
        os.write(keyboard, b"p number * 2\ncontinue\n")
        read_until(keyboard, rf"(?s){number * 2}.*\(Pdb\)")
        assert ended(task).result == number
    running = bystander.enqueue()
    ledger.wait_for("start")

    os.write(keyboard, b"\x03")

    read_until(keyboard, "Stopping")
    ledger.record("go bystander")
    assert (worker.wait(), ended(running).status, running.attempts) == (0, "succeeded", 1)
    os.close(keyboard)
    os.close(line)


@once
def test_without_a_terminal_a_task_prints_at_once_and_reads_nothing(commands):
    def piped(command, **options):
        options["env"].pop("PYTHONUNBUFFERED")
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, **options)

    task = ask.enqueue()
    worker = commands.start_program(*DJANGO, "run_bgtasks", popen=piped)

    with worker.popen.stdin, worker.popen.stdout as output:
        read_until(output.fileno(), "Your name")
        assert ended(task).result == ""
