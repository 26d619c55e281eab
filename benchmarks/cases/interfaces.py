"""The other ways in: the REST API, the command line and Django's Tasks framework."""

import statistics
import subprocess
import sys
from base64 import b64encode
from io import StringIO
from time import perf_counter
from urllib.parse import quote

from django.core.management import call_command
from django.db import transaction

from benchmarks.case import case, growing
from benchmarks.copies import copy_row, settle
from django_bgtasks import Fail, background_task
from django_bgtasks.models import Task

REPEATS = 9


@background_task(api=True)
def bill(order_id: int, note: str = ""):
    if order_id < 0:
        raise Fail("There is no such order.")


def fill(trial, succeeded: int, failed: int, ready: int) -> Task:
    """Return one of the failed tasks. The oldest are the failed, and the newest the ready."""
    bad, good = bill.enqueue(-1), bill.enqueue(1)
    with trial.workers():
        bad.join(timeout=60)
        good.join(timeout=60)
    copy_row(bad, failed - 1)
    copy_row(good, succeeded - 1)
    copy_row(bill.enqueue(2), ready - 1)
    settle()
    return bad


def milliseconds(action) -> float:
    """The median, after a first call that warms the caches."""
    action()
    spans = []
    for _ in range(REPEATS):
        start = perf_counter()
        action()
        spans.append(perf_counter() - start)
    return 1000 * statistics.median(spans)


@case(
    "rest",
    "REST API, in-process, beside N tasks of which 1% failed and 1% are ready",
    growing(1_000, 100_000, 10_000_000),
    settings="benchmarks.project.api_settings",
    lower_is_better=True,
)
def rest(trial):
    from django.contrib.auth.models import User
    from django.test import Client

    share = max(trial.size // 100, 1)
    failed = fill(trial, trial.size - 2 * share, share, share)
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))

    def call(method, path, body=None):
        response = method(f"/api/v1/{path}", body, content_type="application/json")
        assert response.status_code in (200, 201), response.content

    def cancel_and_retry():
        for status in ("cancelled", "ready"):
            call(client.patch, f"tasks/{failed.pk}", {"status": status})

    middle = quote(b64encode(f"p={trial.size // 2}".encode()))
    reads = {
        "list": "tasks",
        "middle page": f"tasks?cursor={middle}",
        "failed": "tasks?status=failed",
        "no match": "tasks?search=nothing",
        "read": f"tasks/{failed.pk}",
        "queues": "queues",
    }
    figures = {
        name: milliseconds(lambda p=path: call(client.get, p)) for name, path in reads.items()
    }
    figures["create"] = milliseconds(
        lambda: call(client.post, "tasks", {"name": bill.name, "args": [7]})
    )
    figures["change"] = milliseconds(cancel_and_retry) / 2
    return {f"{name}, ms": figure for name, figure in figures.items()}


@case(
    "command-line",
    "`bgtasks` beside N tasks of which 10% failed and 10% are ready; only `health` starts Python",
    growing(1_000, 100_000, 1_000_000),
    lower_is_better=True,
)
def command_line(trial):
    share = max(trial.size // 10, 1)
    fill(trial, trial.size - 2 * share, share, share)

    def bgtasks(*words):
        call_command("bgtasks", *words, stdout=StringIO(), stderr=StringIO())

    figures = {
        "status, ms": milliseconds(lambda: bgtasks("status")),
        "list, ms": milliseconds(lambda: bgtasks("list", "--status", "failed")),
        "enqueue, ms": milliseconds(lambda: bgtasks("enqueue", bill.name, "7")),
    }
    for verb, left in [("retry", "failed"), ("cancel", "ready")]:
        count = Task.objects.filter(status=left).count()
        start = perf_counter()
        bgtasks(verb, "--all")
        figures[f"{verb} --all, µs a task"] = 1e6 * (perf_counter() - start) / count
        assert not Task.objects.filter(status=left).exists()

    probe = [sys.executable, "-m", "django", "bgtasks", "health", "--verbosity=0"]
    with trial.workers():
        trial.wait_until(
            lambda: not subprocess.run(probe, capture_output=True).returncode, "health"
        )
        figures["health, ms"] = milliseconds(lambda: subprocess.run(probe, check=True))
    return figures


@case(
    "django-tasks",
    "No-op tasks of `django.tasks`, enqueued one at a time in a transaction",
    [*growing(500, 5_000, 50_000), *growing(5_000, takes_context=True)],
    settings="benchmarks.project.tasks_settings",
)
def django_tasks(trial):
    from benchmarks.project import framework_tasks

    task = framework_tasks.with_context if trial.options else framework_tasks.noop
    start = perf_counter()
    with transaction.atomic():
        for number in range(trial.size):
            task.enqueue(number)
    enqueued = trial.size / (perf_counter() - start)
    return {"run/s": trial.drain(trial.size), "enqueued/s": enqueued}
