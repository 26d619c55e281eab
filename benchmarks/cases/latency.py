"""How long a task takes to start when a worker is idle."""

import random
import statistics
import time

from benchmarks.case import Alternative, Entry, comparison

WARM_UP = 10


@comparison(
    "latency",
    "From enqueue to start, on an idle worker",
    [
        Entry("bgtasks", 300),
        Entry("pgqueuer", 200),
        Alternative("pgqueuer", 200, pool=True),
        Entry("procrastinate", 60),
        Entry("dbos", 100, poll=0.001),
        Alternative("dbos", 100, poll=0.003),
        Entry("tasks_db", 60),
        Entry("ox", 60),
        Entry("celery", 60),
        Entry("dramatiq", 60),
        Entry("huey", 100),
    ],
    lower_is_better=True,
    charted=True,
)
def latency(trial):
    gaps, called = random.Random(0), []

    def paced(numbers):
        for number in numbers:
            time.sleep(gaps.uniform(0.01, 0.02))  # Uneven, so as not to fall in step with a poll.
            called.append(time.monotonic())
            yield number

    with trial.workers(**trial.options):
        trial.queue.enqueue_each("noop", [0])
        trial.wait_for_tasks(1)
        trial.queue.enqueue_each("noop", paced(range(1, 1 + WARM_UP + trial.size)))
        started = trial.wait_for_tasks(WARM_UP + trial.size, first=1)
    waits = [(end - begin) * 1000 for begin, end in zip(called, started, strict=True)][WARM_UP:]
    percentiles = statistics.quantiles(waits, n=100, method="inclusive")
    return {"median ms": statistics.median(waits), "p99 ms": percentiles[98]}
