"""A task that blocks, and receivers that report to the ledger in a worker that is `HEARING`."""

import logging
import os
import time

from django_bgtasks import background_task, current_task, signals
from tests.ledger import record
from tests.testapp.models import Note
from tests.testapp.tasks.reliability import block

NAMES = ("worker_started", "worker_stopping", "task_retrying", "task_failed")
HEARING = {"HEAR_SIGNALS": "1"}


@background_task(retries=0, backoff=0)
def blocked(how=None):
    """Sleeps on its first attempt and reads on the next, unless told `how` to block."""
    record("start")
    try:
        if how or current_task().attempt > 1:
            block(how or "socket")
        time.sleep(600)
    finally:
        Note.objects.exists()
        record("cleaned up")


def hear(signal, sender, task=None, error=None, delay=None, **kwargs):
    [name] = [name for name in NAMES if getattr(signals, name) is signal]
    Note.objects.exists()
    details = {"id": task.id, "name": task.name, "attempt": task.attempt} if task else {}
    record(name, sender=sender.__name__, error=repr(error), delay=delay, **details)


def note_labels(line):
    if "runs again" in line.getMessage():
        record("retry logged", **{key: vars(line).get(f"bgtask_{key}") for key in ("id", "error")})
    return True


if "HEAR_SIGNALS" in os.environ:
    logging.getLogger("django_bgtasks.tasks").addFilter(note_labels)
    for name in NAMES:
        getattr(signals, name).connect(hear)
