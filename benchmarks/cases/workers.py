"""How workers share work, and what they cost when there is none."""

import random
import time
from contextlib import suppress

import psutil
from django.db import connection

from benchmarks import probe
from benchmarks.case import Entry, case, growing
from django_bgtasks import Priority, background_task, enqueue_many
from django_bgtasks.models import WorkerProcess

WORKERS = 4
SLOW = 0.1
URGENT = 10
INSTANT = 20_000


@background_task
def sleep(number, seconds):
    probe.mark(number)
    if seconds:
        time.sleep(seconds)


def wait_for_idle_workers(trial, count) -> int:
    """Return how many threads they have between them."""
    trial.wait_until(lambda: WorkerProcess.objects.count() >= count, "the workers", timeout=180)

    def have_started_up():
        # Each fork leaves a process behind for a moment.
        with suppress(psutil.NoSuchProcess):
            for process in (processes := trial.worker_processes()):
                process.cpu_percent()
            time.sleep(0.3)
            return all(process.cpu_percent() < 5 for process in processes)
        return False

    trial.wait_until(have_started_up, "the workers to fall idle")
    return sum(WorkerProcess.objects.values_list("threads", flat=True))


def percent_busy(started, durations, threads):
    ended = max(start + seconds for start, seconds in zip(started, durations, strict=True))
    return 100 * sum(durations) / (threads * (ended - min(started)))


@case(
    "slow",
    f"Tasks of 100 ms on {WORKERS} workers, with {URGENT} urgent ones arriving meanwhile",
    [Entry("bgtasks", 2_000), Entry("bgtasks", 2_000, after_instant_tasks=True)],
    group="load",
)
def slow(trial):
    # Instant tasks first teach the workers to prefetch deeply, which is then the wrong thing.
    instant = INSTANT if trial.options.get("after_instant_tasks") else 0
    urgent = range(trial.size, trial.size + URGENT)
    with trial.workers(copies=WORKERS):
        threads = wait_for_idle_workers(trial, WORKERS)
        enqueue_many(sleep.prepare(urgent.stop + number, 0) for number in range(instant))
        trial.wait_for_tasks(instant, first=urgent.stop)
        enqueue_many(sleep.prepare(number, SLOW) for number in range(trial.size))
        called = []
        for number in urgent:
            time.sleep(0.8 * trial.size * SLOW / threads / URGENT)  # Spread over the run.
            called.append(time.monotonic())
            sleep.using(priority=Priority.HIGH).enqueue(number, 0)
        started = trial.wait_for_tasks(trial.size)
        urgent_started = trial.wait_for_tasks(URGENT, first=urgent.start)
    waits = [start - call for call, start in zip(called, urgent_started, strict=True)]
    return {
        "% of threads busy": percent_busy(started, [SLOW] * trial.size, threads),
        "longest urgent wait ms": 1000 * max(waits),
    }


@case("idle", "An idle worker, watched for N seconds", [Entry("bgtasks", 15)], group="load")
def idle(trial):
    cursor = connection.cursor()
    cursor.execute("CREATE EXTENSION pg_stat_statements")
    # This applies to later connections only, so the trial's own queries are not counted.
    name = connection.settings_dict["NAME"]
    cursor.execute(f"ALTER DATABASE {name} SET pg_stat_statements.track = 'top'")

    def used(processes):
        cursor.execute("SELECT query, calls FROM pg_stat_statements")
        calls = cursor.fetchall()
        # A SET travels in the same message as the query that it tunes.
        queries = sum(count for query, count in calls if not query.startswith("SET "))
        return sum(sum(each.cpu_times()[:2]) for each in processes), queries

    with trial.workers():
        trial.queue.enqueue_each("noop", [0])
        trial.wait_for_tasks(1)
        time.sleep(3)  # Until its sleep between polls has grown to the full.
        processes = trial.worker_processes()
        cpu_before, queries_before = used(processes)
        time.sleep(trial.size)
        cpu, queries = used(processes)
        memory = [process.memory_full_info() for process in processes]
    assert queries_before, "The worker's queries were not counted."
    return {
        "% of a core": 100 * (cpu - cpu_before) / trial.size,
        "queries/s": (queries - queries_before) / trial.size,
        "resident MB": sum(each.rss for each in memory) / 2**20,
        "proportional MB": sum(each.pss for each in memory) / 2**20,
    }


@case(
    "mixed",
    "Tasks of random priority, of which one in ten takes 5 ms and one in a hundred 50 ms",
    growing(300, 3_000, 30_000),
)
def mixed(trial):
    chance = random.Random(0)
    durations = chance.choices([0, 0.005, 0.05], [89, 10, 1], k=trial.size)
    with trial.workers():
        threads = wait_for_idle_workers(trial, 1)
        enqueue_many(
            sleep.using(priority=chance.randint(-100, 100)).prepare(number, seconds)
            for number, seconds in enumerate(durations)
        )
        started = trial.wait_for_tasks(trial.size)
    return {
        "tasks/s": probe.rate(started),
        "% of threads busy": percent_busy(started, durations, threads),
    }


@case(
    "processes",
    "Drain no-op tasks with more and more worker processes",
    [Entry("bgtasks", 200_000, processes=count) for count in (2, 8, 32)],
)
def many_processes(trial):
    with trial.workers(**trial.options):
        wait_for_idle_workers(trial, trial.options["processes"])
        trial.queue.enqueue_bulk("noop", range(trial.size))
        return {"tasks/s": probe.rate(trial.wait_for_tasks(trial.size))}
