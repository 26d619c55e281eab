"""Takes one `run_bgtasks` through each check in turn. It needs only the package's dependencies."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import django
import psutil
from django.core.management import call_command
from django.db import connection

from tests.ledger import PATH_VARIABLE, Ledger
from tests.waiting import DEADLINE, wait_until


def ended(task):
    return wait_until(lambda: task.refresh_from_db() or (task.finished_at and task))


def press_ctrl_c(worker):
    """Send Ctrl-C to every process on the worker's console, as a terminal does."""
    kernel = ctypes.windll.kernel32
    signal.signal(signal.SIGINT, lambda *args: None)
    kernel.FreeConsole()
    assert kernel.AttachConsole(worker.pid), ctypes.WinError()
    os.kill(0, signal.CTRL_C_EVENT)


def check(worker, ledger, log):
    from tests.windows import tasks

    assert ended(tasks.double.enqueue(2)).result == 4
    yield "a sync task"

    assert ended(tasks.adouble.enqueue(3)).result == 6
    yield "an async task"

    task = ended(tasks.oversleep.enqueue())
    assert (task.error.type, ledger.count("cleaned up")) == ("TaskTimeout", 1)
    yield "a timeout that breaks a sleep"

    task = ended(tasks.read_for_ever.enqueue())
    assert task.error.type == "TaskTimeout"
    assert "silent.recv(1)" in task.error.traceback
    ledger.wait_for("failed", id=task.pk)
    yield "a timeout that kills its process"

    task = ended(tasks.crash_once.enqueue())
    assert (task.status, task.attempts, task.crashes) == ("succeeded", 2, 1)
    yield "a crash"

    task = tasks.held_open.enqueue()
    [started] = ledger.wait_for("started")
    press_ctrl_c(worker)
    wait_until(lambda: "Stopping." in log.read_text())
    ledger.record("go")
    assert worker.wait(DEADLINE) == 0
    assert (ended(task).status, task.attempts) == ("succeeded", 1)
    assert ledger.count("stopping", pid=started.pid) == 1
    assert not psutil.pid_exists(started.pid)
    yield "a stop"


def main(folder):
    ledger, log = Ledger(folder / "ledger"), folder / "log"
    ledger.path.touch()
    os.environ[PATH_VARIABLE] = str(ledger.path)
    os.environ["BGTASKS_TEST_SQLITE"] = str(folder / "db.sqlite3")
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.windows.settings"
    django.setup()
    call_command("migrate", verbosity=0)
    with log.open("w") as output:
        worker = subprocess.Popen(
            [sys.executable, "-m", "django", "run_bgtasks", "--threads", "1"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # A console of its own, so that its Ctrl-C does not reach the user's shell.
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
    try:
        for passed in check(worker, ledger, log):
            print(f"ok: {passed}", flush=True)
        # Only the two timeouts log one.
        assert log.read_text().count("Traceback") == 2
    except BaseException:
        print(log.read_text())
        raise
    finally:
        worker.kill()
        connection.close()


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
    main(Path(name))
