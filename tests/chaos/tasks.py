"""One task of each kind. Each has a number of its own, and writes its attempts in the ledger."""

import asyncio
import os
import secrets
import time
from contextlib import contextmanager
from pathlib import Path

from django_bgtasks import Snooze, background_task, current_task
from django_bgtasks.models import Task
from tests.chaos import CONCURRENCY, ITEMS, STARTS_A_SECOND
from tests.chaos.celery_app import app
from tests.chaos.models import Effect
from tests.ledger import PATH_VARIABLE, Ledger, record

# Retries are the default three. Only the wait between them is shortened.
task = background_task(backoff=1)


def name_this_process():
    """A pid can come round again during a long run, and a fork must not keep its parent's name."""
    global PROCESS
    PROCESS = secrets.token_hex(4)


name_this_process()
os.register_at_fork(after_in_child=name_this_process)


@contextmanager
def attempt(number, key=None):
    """Write the start and the end of an attempt. Yield its number, for the task to return."""
    mine = {"number": number, "attempt": current_task().attempt, "process": PROCESS}
    record("start", key=key, host=os.environ["CHAOS_HOST"], **mine)
    returned = False
    try:
        yield mine["attempt"]
        returned = True
    finally:
        record("end", returned=returned, **mine)


def hostage_ledger(number):
    return Ledger(Path(os.environ[PATH_VARIABLE]).with_name(f"hostage-{number}"))


@task
def plain(number):
    with attempt(number):
        pass


@task
async def coroutine(number):
    with attempt(number) as result:
        await asyncio.sleep(0.02)
        return result


@background_task(backoff=1, atomic=True)
def atomic(number):
    with attempt(number) as result:
        Effect.objects.create(number=number)
        return result


@task
def retrying(number):
    with attempt(number) as result:
        if result == 1:
            raise ConnectionError("The first attempt fails on purpose.")
        if result == 2:
            raise Snooze(0.2)
        return result


@task
def resuming(number):
    with attempt(number) as result:
        for item in current_task().iterate(range(ITEMS), save_every=0):
            record("item", number=number, attempt=result, process=PROCESS, item=item)
            time.sleep(0.01)
        return result


@task
def waiting(number):
    """Gets values from its enqueuer and from a `sending` task. A lost one leaves it waiting."""
    with attempt(number) as result:
        assert current_task().wait_for("paid") == "early"
        current_task().sleep("nap", 0.05)
        assert current_task().wait_for("paid", key=2) == "late"
        assert current_task().wait_for("packed") == "once"
        return result


@background_task(backoff=1, atomic=True)
def sending(number, receivers):
    with attempt(number) as result:
        Effect.objects.create(number=number)
        Task.objects.filter(pk__in=receivers).send("paid", "late")
        Task.objects.filter(pk__in=receivers).send("packed", "once")
        return result


@background_task(backoff=1, unique="{key}")
def unique(number, key):
    with attempt(number, key) as result:
        return result


@background_task(backoff=1, debounce=0.4, debounce_max=1.5, unique="{key}")
def debounced(number, key):
    with attempt(number, key) as result:
        return result


shares_slots = background_task(
    backoff=1, concurrency=CONCURRENCY, limit_key="{key}", limit_name="chaos"
)


@shares_slots
def concurrent(number, key):
    with attempt(number, key) as result:
        time.sleep(0.05)
        return result


@shares_slots
def sharing(number, key):
    with attempt(number, key) as result:
        time.sleep(0.05)
        return result


@background_task(backoff=1, rate=[f"{STARTS_A_SECOND}/s", "9999/m"], limit_key="{key}")
def rated(number, key):
    with attempt(number, key) as result:
        return result


@task
def large(number, text):
    with attempt(number) as result:
        assert text == "x" * 900_000
        return result


@task
def poison(number):
    with attempt(number):
        os._exit(13)


@background_task(backoff=1, atomic=True, priority=100)
def hostage(number):
    """Stays in its transaction until it is let go, so that no fault can miss."""
    with attempt(number) as result:
        Effect.objects.create(number=number)
        hostage_ledger(number).record("held", host=os.environ["CHAOS_HOST"])
        hostage_ledger(number).wait_for("let go", timeout=600)
        return result


@app.task
def celery_once(number):
    with attempt(number):
        time.sleep(0.002)


@app.task(bind=True, acks_late=True, max_retries=None)
def celery_late(self, number):
    with attempt(number) as result:
        if not self.request.retries and number % 5 == 0:
            raise self.retry(countdown=0.2)
        return result
