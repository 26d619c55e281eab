"""Tasks with large arguments and outcomes, and tasks that show what a worker holds."""

import asyncio
import time

from django_bgtasks import background_task, current_task
from tests.ledger import record, wait_for
from tests.testapp.models import Note
from tests.testapp.tasks.reliability import block


@background_task
def consume(text=""):
    pass


@background_task
async def aconsume(text=""):
    await asyncio.sleep(0.01)


@background_task
def produce(size):
    # A task's context must not keep its result alive.
    return str(current_task().attempt) * size


@background_task
async def aproduce(size):
    return "x" * size


@background_task
def carry(text):
    record("start")
    wait_for("go")


@background_task
async def acarry(text):
    record("start")
    await asyncio.to_thread(wait_for, "go")


@background_task
def alone(seconds=0):
    record("start", label="alone")
    time.sleep(seconds)
    record("end")


@background_task(retries=0)
def keep_connected():
    Note.objects.exists()
    record("connected", id=current_task().id)
    wait_for("go", id=current_task().id)


def noted_backoff(failures):
    record("backoff", failures=failures)
    return 1000


@background_task(timeout=60, retries=1, backoff=noted_backoff)
def timed(how):
    if how == "raise":
        raise ValueError(how)
    if how != "return":
        block(how)
