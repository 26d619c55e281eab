"""Steps, sleeps, limits, fairness and debouncing, beside DBOS, which has them too."""

from time import monotonic

from django.apps import apps

from benchmarks.case import Alternative, Entry, comparison
from benchmarks.project import bodies
from django_bgtasks import background_task, current_task, enqueue_many

KEYS = 100
HOUR = 3600


@background_task
def take_steps(count):
    task = current_task()
    for number in range(count):
        task.step(f"step {number}", bodies.noop, number)


@background_task
def nap(number):
    task = current_task()
    if task.attempt == 1:
        bodies.noop(2 * number)
    task.sleep("nap", bodies.NAP)
    bodies.noop(2 * number + 1)


@background_task(concurrency=1, limit_key="{key}")
def serial(number, key):
    bodies.noop(number)


@background_task(fair_key="{key}")
def fair(number, key):
    bodies.noop(number)


@background_task(unique="{key}")
def draft(number, key):
    bodies.noop(number)


class Ours:
    """Does for this queue what DBOS's contender does. No other case then has these tasks."""

    tasks = {"take_steps": take_steps, "nap": nap, "serial": serial, "fair": fair}

    def enqueue_bulk(self, body, numbers):
        enqueue_many(map(self.tasks[body].prepare, numbers))

    def enqueue_keyed(self, feature, numbers, keys):
        enqueue_many(self.tasks[feature].prepare(number, number % keys) for number in numbers)

    def debounce(self, calls, seconds):
        debounced = draft.using(debounce=seconds)
        for key, number in calls:
            debounced.enqueue(number, key)

    def count_waiting(self):
        return apps.get_model("django_bgtasks", "Task").objects.count()


def queue_of(trial):
    return Ours() if trial.contender == "bgtasks" else trial.queue


@comparison(
    "peer-steps", "Steps of one task, each stored", [Entry("bgtasks", 3_000), Entry("dbos", 1_500)]
)
def steps(trial):
    queue_of(trial).enqueue_bulk("take_steps", range(trial.size, trial.size + 1))
    return {"steps/s": trial.drain(trial.size)}


@comparison(
    "peer-sleeps",
    f"Tasks that take one durable sleep of {1000 * bodies.NAP:g} ms",
    [
        Entry("bgtasks", 3_000, processes=2),
        Entry("dbos", 1_500, processes=2, worker_concurrency=200),
        Alternative("dbos", 1_500, processes=2, worker_concurrency=32),
    ],
)
def sleeps(trial):
    queue_of(trial).enqueue_bulk("nap", range(trial.size))
    # From the first start, as this queue may begin every task before it ends any.
    return {"tasks/s": trial.drain(2 * trial.size, **trial.options) / 2}


def drain_keyed(trial, feature, keys):
    queue_of(trial).enqueue_keyed(feature, range(trial.size), keys)
    return {"tasks/s": trial.drain(trial.size, **trial.options)}


@comparison(
    "peer-one-key",
    "Tasks that run one at a time",
    [
        Entry("bgtasks", 2_000),
        Entry("dbos", 400, partition_concurrency=1, poll=0.001),
        Entry("dbos", 400, partition_concurrency=1, poll=0.003),
    ],
)
def one_key(trial):
    return drain_keyed(trial, "serial", keys=1)


@comparison(
    "peer-keys",
    f"Tasks that run one at a time for each of {KEYS} keys",
    [
        Entry("bgtasks", 10_000),
        Entry("dbos", 2_000, processes=2, partition_concurrency=1),
        Alternative("dbos", 2_000, partition_concurrency=1),
    ],
)
def many_keys(trial):
    return drain_keyed(trial, "serial", KEYS)


@comparison(
    "peer-fair",
    f"Tasks of {KEYS} keys that share the workers fairly",
    [
        Entry("bgtasks", 50_000),
        # It is fair by capping each key.
        Entry("dbos", 2_000, processes=2, partition_concurrency=1),
        Alternative("dbos", 2_000, processes=2, partition_worker_concurrency=10),
    ],
)
def fairness(trial):
    return drain_keyed(trial, "fair", KEYS)


@comparison(
    "peer-debounce",
    "Debounced calls, in bursts of 10",
    [Entry("bgtasks", 3_000), Entry("dbos", 1_500)],
)
def debounce(trial):
    queue, calls = queue_of(trial), [(number // 10, number) for number in range(trial.size)]
    queue.debounce([(-1, 0)] * 10, HOUR)  # To connect, and fill caches.
    began = monotonic()
    queue.debounce(calls, HOUR)
    elapsed = monotonic() - began
    assert queue.count_waiting() == 1 + len({key for key, _ in calls})
    return {"calls/s": trial.size / elapsed}
