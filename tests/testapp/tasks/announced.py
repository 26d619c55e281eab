"""Receivers that report to the ledger, in a worker whose environment has `HEAR_SIGNALS`."""

import os

from django_bgtasks import signals
from tests.ledger import record
from tests.testapp.models import Note

NAMES = ("worker_started", "worker_stopping", "task_retrying", "task_failed")
HEARING = {"HEAR_SIGNALS": "1"}


def hear(signal, sender, task=None, error=None, delay=None, **kwargs):
    [name] = [name for name in NAMES if getattr(signals, name) is signal]
    Note.objects.exists()
    details = {"id": task.id, "name": task.name, "attempt": task.attempt} if task else {}
    record(name, sender=sender.__name__, error=repr(error), delay=delay, **details)


if "HEAR_SIGNALS" in os.environ:
    for name in NAMES:
        getattr(signals, name).connect(hear)
