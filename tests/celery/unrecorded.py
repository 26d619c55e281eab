"""Imported by a worker, this holds back every outcome until a task has killed its process."""

import threading

from django_bgtasks.store import complete
from tests.ledger import wait_for

record = complete.record


def record_after_a_crash(*args, **kwargs):
    if not wait_for("dying", count=0):
        threading.Event().wait()
    return record(*args, **kwargs)


complete.record = record_after_a_crash
