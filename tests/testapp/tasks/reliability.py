"""Tasks that misbehave: they hang, crash, hold the GIL, leak, and leave a mess."""

import asyncio
import contextvars
import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.utils import timezone, translation

from django_bgtasks import background_task, current_task
from tests.ledger import record, wait_for
from tests.testapp.models import Note

FOREVER = 600
SLEEPER = [sys.executable, "-S", "-c", f"import time; time.sleep({FOREVER})"]
SLOW_QUERY = {
    "postgresql": f"SELECT pg_sleep({FOREVER})",
    # A SLEEP of a constant ends without an error when MySQL 9 kills it.
    "mysql": f"SELECT 1 FROM (SELECT {FOREVER} AS n UNION SELECT 601) AS two WHERE SLEEP(n) = 0",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n",
}


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def block(how):
    """Never return."""
    if how == "socket":
        silent, _other_end = socket.socketpair()
        silent.recv(1)
    elif how == "query":
        connection.cursor().execute(SLOW_QUERY[connection.vendor])
    elif how == "program":
        program = subprocess.Popen(SLEEPER)
        record("program", program=program.pid)
        program.wait()
    elif how == "gil":
        hold_the_gil(FOREVER)
    while True:
        if how == "safe points":
            current_task().set_progress(1)
        try:
            time.sleep(0.005)
        except BaseException as error:
            if how == "disguising":
                raise ValueError("something else") from error
            if how != "swallowing":
                raise


@background_task(retries=0, backoff=0)
def hang(how):
    record("start", label=how)
    try:
        block(how)
    finally:
        record("cleaned up", label=how)


@background_task(retries=0, backoff=0)
async def ahang(how):
    record("start", label=how)
    try:
        if how == "program":
            program = await asyncio.create_subprocess_exec(*SLEEPER)
            record("program", program=program.pid)
        elif how == "loop":
            wait_for("block the loop")
            block("socket")
        elif how != "sleep":
            await sync_to_async(block)(how)
        await asyncio.sleep(FOREVER)
    finally:
        record("cleaned up", label=how)


@background_task(retries=0)
def bystander(label="bystander"):
    """Runs until its gate opens. A single failure would be its end."""
    record("start", label=label)
    wait_for(f"go {label}")
    record("end", label=label)
    return os.getpid()


@background_task(retries=0)
async def abystander(seconds):
    record("start", label="bystander")
    await asyncio.sleep(seconds if current_task().attempt == 1 else 0)


@background_task(on_crash="fail")
def fragile():
    record("start", label="fragile")
    wait_for("go fragile")


@background_task
def gil_hog(seconds):
    record("start")
    hold_the_gil(seconds)


@background_task
def poison():
    record("start", label="poison")
    os.kill(os.getpid(), signal.SIGKILL)


@background_task(atomic=True, backoff=0)
def transfer(label, gated=True):
    Note.objects.count()  # Takes the snapshot, where the isolation level keeps one.
    Note.objects.create(text=label)
    current_task().set_progress(1, 2)
    record("start", label=label)
    if gated:
        wait_for(f"go {label} {current_task().attempt}")
    current_task().set_progress(2, 2)


@background_task(atomic=True, retries=0)
def broken_transfer(when):
    Note.objects.create(text=when)
    if when == "after the commit":
        transaction.on_commit(lambda: 1 / 0)
    elif when == "hanging":
        block("loop")
    else:
        raise ValueError(when)


@background_task(atomic=True, retries=0)
def slow_transfer(seconds):
    record("start")
    Note.objects.create(text="slow")
    time.sleep(seconds)


@background_task(backoff=0)
def write(label):
    record("start", label=label)
    Note.objects.create(text=label)


@background_task(backoff=0)
async def awrite(label):
    record("start", label=label)
    await Note.objects.acreate(text=label)


@background_task(retries=0)
def session():
    """Return who ran this, and on which connection."""
    with connection.cursor() as cursor:
        cursor.execute(
            {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT CONNECTION_ID()"}.get(
                connection.vendor, "SELECT 0"
            )
        )
        return os.getpid(), cursor.fetchone()[0]


@background_task
def fan_out(depth, width):
    record("start", id=current_task().id)
    for _ in range(width if depth else 0):
        fan_out.enqueue(depth - 1, width)


tenant = contextvars.ContextVar("tenant", default=None)
hoard = []


def make_a_mess():
    translation.activate("fr")
    timezone.activate("Asia/Tokyo")
    tenant.set("acme")


def surroundings():
    return translation.get_language(), timezone.get_current_timezone_name(), tenant.get()


@background_task(retries=0)
def litter(how):
    make_a_mess()
    if how == "closed connection":
        connection.ensure_connection()
        connection.connection.close()
        Note.objects.count()
    elif how == "open transaction":
        transaction.atomic().__enter__()
        Note.objects.create(text="never committed")
    elif how == "no autocommit":
        transaction.set_autocommit(False)
        Note.objects.create(text="never committed")
    else:
        raise ValueError(how)


@background_task(retries=0)
def inspect():
    return *surroundings(), Note.objects.count(), connection.get_autocommit()


@background_task(retries=0)
async def alitter():
    make_a_mess()
    await sync_to_async(make_a_mess)()
    raise ValueError("messy")


@background_task(retries=0)
async def ainspect():
    return surroundings(), await sync_to_async(surroundings)()


@background_task
def leak(megabytes):
    hoard.append(b"x" * (megabytes * 2**20))
    return os.getpid()


@background_task
def leave_a_thread():
    threading.Thread(target=time.sleep, args=[FOREVER], daemon=False).start()


@background_task(retries=0)
def terminate_a_fork():
    fork = multiprocessing.get_context("fork")
    has_started = fork.Event()
    process = fork.Process(target=lambda: (has_started.set(), time.sleep(FOREVER)))
    process.start()
    has_started.wait()
    process.terminate()
    process.join()
    return process.exitcode


@background_task(name="reports.monthly", aliases=["reports.build_monthly"])
def renamed():
    return "ran"
