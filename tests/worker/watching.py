"""What these tests ask of the queue's rows and of a worker's log."""

import re

from django_bgtasks.db import clock
from django_bgtasks.models import Task, WorkerProcess
from tests.waiting import wait_until

# A dead worker is noticed in seconds, and an idle one looks for work often.
QUICK = {"DEAD_AFTER": 2, "MAX_IDLE_SLEEP": 0.1}
SERVERS = ("postgres", "mariadb", "mysql")


def errors(task):
    return list(task.errors.order_by("pk").values_list("type", flat=True))


def ended(task):
    return task.join(60)


def all_ended():
    """Wait until no task is left to do, and return them all."""
    wait_until(lambda: not Task.objects.filter(finished_at=None).exists())
    return list(Task.objects.order_by("pk"))


def wait_for_workers(count=1):
    wait_until(lambda: WorkerProcess.objects.count() == count)


def wait_for_steady_heartbeats():
    """Wait until the workers have had all the time that they would need to reap each other."""
    since = clock.now().timestamp()
    beats = WorkerProcess.objects.values_list("heartbeat_at", flat=True)
    wait_until(lambda: max(beats.all()).timestamp() > since + 1.25 * QUICK["DEAD_AFTER"])


def complaints(worker):
    """Return the warnings and errors in the log, less the advice on SQLite's settings."""
    lines = re.findall(r"(?:WARNING|ERROR) \[\d+\] (.*)", worker.log)
    return [line for line in lines if "SQLite settings" not in line]
