"""What `fair_key` costs, how soon a new key starts, and how fast shared limits go."""

import time
from statistics import median

from benchmarks import probe
from benchmarks.case import Entry, case
from django_bgtasks import background_task, enqueue_many
from django_bgtasks.models import Task

NEWCOMERS = 9


@background_task(fair_key="{key}")
def fair(number, key):
    probe.mark(number)


@background_task(fair_key="{key}", concurrency=1, limit_key="{key}")
def fair_and_serial(number, key):
    probe.mark(number)


@background_task(fair_key="{key}", concurrency=100)
def fair_within_limit(number, key):
    probe.mark(number)


@background_task(fair_key="{key}")
def imported(key):
    time.sleep(0.001)


@background_task(limit_name="provider", concurrency=100)
def charge(number):
    probe.mark(number)


@background_task(limit_name="provider", concurrency=100)
def refund(number):
    probe.mark(number)


@case(
    "fair-drain",
    "No-op tasks with a `fair_key`, spread over few or many keys",
    [Entry("bgtasks", 200_000, keys=keys) for keys in (0, 1, 100, 100_000)],
)
def fair_drain(trial):
    # With no keys, this gives the plain rate to compare with.
    keys = trial.options["keys"]
    task = fair if keys else fair.using(fair_key=False)
    began = time.monotonic()
    enqueue_many(task.prepare(n, n % (keys or 1)) for n in range(trial.size))
    enqueued = trial.size / (time.monotonic() - began)
    return {"tasks/s": trial.drain(trial.size), "enqueued/s": enqueued}


@case(
    "fair-start",
    "Time for a new key's task to start, behind N tasks of one key or of none",
    [Entry("bgtasks", 1_000_000, backlog=backlog) for backlog in ("fair", "keyless")],
    lower_is_better=True,
)
def fair_start(trial):
    backlog = imported if trial.options["backlog"] == "fair" else imported.using(fair_key=False)
    ids = enqueue_many(backlog.prepare("importer") for _ in range(trial.size))
    delays = []
    with trial.workers():
        # The first only shows that the worker is up.
        for number in range(NEWCOMERS + 1):
            began = time.monotonic()
            fair.enqueue(number, number)
            [started] = trial.wait_for_tasks(1, first=number)
            delays.append(1000 * (started - began))
        assert Task.objects.get(pk=ids[-1]).status == "ready", "The backlog ran out."
    return {"median ms": median(delays[1:]), "worst ms": max(delays[1:])}


@case(
    "fair-limits",
    "Fair tasks of 100 keys, with one limit for all keys or a slot for each",
    [Entry("bgtasks", 10_000, slots=slots) for slots in ("100 in all", "1 a key")],
)
def fair_limits(trial):
    task = fair_and_serial if trial.options["slots"] == "1 a key" else fair_within_limit
    enqueue_many(task.prepare(n, n % 100) for n in range(trial.size))
    return {"tasks/s": trial.drain(trial.size)}


@case("shared-limit", "Two functions that share `concurrency=100`", [Entry("bgtasks", 20_000)])
def shared_limit(trial):
    enqueue_many((charge, refund)[n % 2].prepare(n) for n in range(trial.size))
    return {"tasks/s": trial.drain(trial.size)}
