"""Features and inputs that the hot path was not tuned to, each at growing sizes."""

import asyncio
import base64
import random
from time import monotonic

from benchmarks import probe
from benchmarks.case import Entry, case, growing
from benchmarks.contenders.bgtasks import noop
from benchmarks.project import bodies
from benchmarks.project.models import Note
from django_bgtasks import background_task, current_task, enqueue_many
from django_bgtasks.models import Task

LARGE = 100_000
ATTEMPTS = 3


@background_task
def take_text(number, text):
    assert len(text) == LARGE
    probe.mark(number)


@background_task
def give_result(number):
    probe.mark(number)
    return {"number": number, "rows": [[row, f"row {row}"] for row in range(10)]}


@background_task(backoff=0)
def fail_at_first(number):
    attempt = current_task().attempt
    probe.mark(number * ATTEMPTS + attempt - 1)
    if attempt < ATTEMPTS:
        raise ConnectionError("The service is down.")


@background_task(atomic=True)
def insert_atomically(number):
    bodies.insert(number)


@background_task(unique=True)
def run_once(number):
    probe.mark(number)


@background_task(timeout=60)
def run_with_timeout(number):
    probe.mark(number)


@background_task(concurrency=5)
def run_limited(number):
    probe.mark(number)


def enqueue_and_drain(trial, prepare):
    began = monotonic()
    enqueue_many(map(prepare, range(trial.size)))
    enqueued = trial.size / (monotonic() - began)
    return {"run/s": trial.drain(trial.size), "enqueued/s": enqueued}


@case("large-arguments", "Arguments of 100 KB that do not compress", growing(30, 300, 3_000))
def large_arguments(trial):
    text = base64.b64encode(random.Random(0).randbytes(LARGE))[:LARGE].decode()
    return enqueue_and_drain(trial, lambda number: take_text.prepare(number, text))


@case("results", "Tasks that return a small table", growing(1_000, 10_000, 100_000))
def results(trial):
    figures = enqueue_and_drain(trial, give_result.prepare)
    assert Task.objects.latest("pk").result["number"] == trial.size - 1
    return figures


@case(
    "queues",
    "No-op tasks spread over many queues",
    [Entry("bgtasks", 50_000, queues=count) for count in (10, 100, 1_000)],
)
def queues(trial):
    tasks = [noop.using(queue_name=f"queue-{each}") for each in range(trial.options["queues"])]
    return enqueue_and_drain(trial, lambda number: tasks[number % len(tasks)].prepare(number))


@case("small-queues", "No-op tasks, four in each queue", growing(2_000, 20_000, 80_000))
def small_queues(trial):
    return enqueue_and_drain(trial, lambda n: noop.using(queue_name=f"queue-{n // 4}").prepare(n))


@case("retries", "A retry storm: every task raises twice, then succeeds", growing(50, 500, 5_000))
def retries(trial):
    enqueue_many(fail_at_first.prepare(number) for number in range(trial.size))
    return {"attempts/s": trial.drain(ATTEMPTS * trial.size)}


@case("atomic", "Atomic tasks that do one ORM insert", growing(100, 1_000, 10_000))
def atomic(trial):
    figures = enqueue_and_drain(trial, insert_atomically.prepare)
    assert Note.objects.count() == trial.size
    return figures


@case("unique", "Unique tasks, half of which already wait", growing(500, 5_000, 50_000))
def unique(trial):
    enqueue_many(run_once.prepare(number) for number in range(0, trial.size, 2))
    return enqueue_and_drain(trial, run_once.prepare)


@case("timeouts", "No-op tasks that have a timeout", growing(1_000, 10_000, 100_000))
def timeouts(trial):
    return enqueue_and_drain(trial, run_with_timeout.prepare)


@case("enqueue-options", "Enqueue one at a time with options, in tasks/s", growing(200, 2_000))
def enqueue_options(trial):
    parent = noop.enqueue(0)
    ways = {
        "plain": noop.enqueue,
        "`ref`, `run_after`": lambda n: noop.using(ref=str(n), run_after=60 + n).enqueue(n),
        "`unique`": run_once.enqueue,
        "`unique`, duplicate waiting": run_once.enqueue,
        "`concurrency`": run_limited.enqueue,
        "`depends_on`": noop.using(depends_on=parent).enqueue,
    }
    figures = {}
    for way, enqueue in ways.items():
        began = monotonic()
        for number in range(trial.size):
            enqueue(number)
        figures[way] = trial.size / (monotonic() - began)
    assert Task.objects.count() == 1 + (len(ways) - 1) * trial.size
    return figures


@case("async-enqueue", "Enqueue one at a time with `aenqueue`", growing(50, 500, 5_000))
def async_enqueue(trial):
    async def enqueue():
        await noop.aenqueue(0)  # Connects.
        began = monotonic()
        for number in range(trial.size):
            await noop.aenqueue(number)
        return trial.size / (monotonic() - began)

    enqueued = asyncio.run(enqueue())
    assert trial.queue.count_waiting() == 1 + trial.size
    return {"enqueued/s": enqueued}
