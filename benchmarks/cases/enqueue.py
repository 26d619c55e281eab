"""What enqueuing costs the application. No worker runs meanwhile."""

import multiprocessing
from time import monotonic

from django.db import connections, transaction
from django.test import override_settings

from benchmarks import probe
from benchmarks.case import Alternative, Entry, case, comparison
from benchmarks.project.models import Note

WARM_UP = 10  # Calls before the clock starts, which connect and fill caches.
CONNECTIONS = 16


def time_enqueuing(trial, enqueue):
    trial.queue.enqueue_each("noop", range(WARM_UP))
    began = monotonic()
    enqueue(range(trial.size))
    elapsed = monotonic() - began
    assert trial.queue.count_waiting() == WARM_UP + trial.size
    return {"tasks/s": trial.size / elapsed}


@comparison(
    "bulk",
    "Bulk enqueue",
    [
        Entry("bgtasks", 150_000, call_size=5_000),
        Entry("bgtasks", 150_000, call_size=50_000),
        Entry("bare", 150_000, call_size=5_000),
        Entry("pgqueuer", 40_000, call_size=5_000),
        Entry("pgqueuer", 40_000, call_size=1_000),
        Alternative("pgqueuer", 40_000, call_size=200),
        Alternative("pgqueuer", 40_000, call_size=500),
        Alternative("pgqueuer", 40_000, call_size=2_000),
        Entry("pgqueuer", 40_000, call_size=20_000),
        Entry("procrastinate", 10_000, call_size=5_000),
        Alternative("procrastinate", 10_000, call_size=500),
        Entry("dbos", 20_000, call_size=5_000),
        Entry("tasks_db", 2_000, call_size=1_000),
        Entry("ox", 5_000, call_size=5_000),
        Alternative("ox", 5_000, call_size=500),
        Entry("celery", 2_000),
        Entry("dramatiq", 5_000),
        Entry("huey", 8_000),
    ],
    charted=True,
)
def bulk(trial):
    call_size = trial.options.get("call_size", trial.size)

    def enqueue(numbers):
        for first in range(0, len(numbers), call_size):
            trial.queue.enqueue_bulk("noop", numbers[first : first + call_size])

    return time_enqueuing(trial, enqueue)


@comparison(
    "single",
    "Enqueue one at a time",
    [
        Entry("bgtasks", 4_000),
        Entry("bare", 4_000),
        Entry("pgqueuer", 3_000),
        Entry("procrastinate", 1_500),
        Entry("dbos", 1_000),
        Entry("tasks_db", 1_000),
        Entry("ox", 1_000),
        Entry("celery", 2_000),
        Entry("dramatiq", 4_000),
        Entry("huey", 6_000),
    ],
    charted=True,
)
def single(trial):
    return time_enqueuing(trial, lambda numbers: trial.queue.enqueue_each("noop", numbers))


@case(
    "transactions",
    f"{CONNECTIONS} processes whose transactions each write a row and enqueue a task",
    [Entry("bgtasks", 8_000), Entry("bgtasks", 8_000, without_notify=True), Entry("bare", 8_000)],
    group="load",
    rounds=3,
)
def transactions(trial):
    processes = multiprocessing.get_context("fork")
    connected = processes.Barrier(CONNECTIONS)

    @override_settings(BGTASKS={"NOTIFY": not trial.options.get("without_notify")})
    def serve(first):
        Note.objects.exists()
        connected.wait(timeout=60)
        for number in range(first, trial.size, CONNECTIONS):
            with transaction.atomic():
                Note.objects.create(number=number)
                trial.queue.enqueue_each("noop", [number])
            probe.mark(number)

    connections.close_all()
    clients = [processes.Process(target=serve, args=[first]) for first in range(CONNECTIONS)]
    for client in clients:
        client.start()
    for client in clients:
        client.join()
    assert trial.queue.count_waiting() == trial.size
    return {"commits/s": probe.rate(probe.read(range(trial.size)))}
