"""The same Celery tasks on this queue and on Celery's own brokers, with as many processes each."""

from importlib import import_module
from time import monotonic

from benchmarks import probe
from benchmarks.case import Entry, comparison
from benchmarks.cases.drain import drain, drain_inserts
from benchmarks.cases.enqueue import time_enqueuing

PROCESSES = 2
CANVAS = "benchmarks.project.canvas_settings"


def brokers(ours: int, theirs: int) -> list[Entry]:
    return [
        Entry("celery_bgtasks", ours, processes=PROCESSES),
        Entry("celery", theirs, processes=PROCESSES, pool="prefork"),
        Entry("celery_pgmq", theirs, processes=PROCESSES, pool="prefork"),
    ]


def tasks():
    """Import Celery only in a trial, as listing the cases needs no peer."""
    return import_module("benchmarks.contenders.celery")


@comparison("celery-late", "Drain no-op Celery tasks with `acks_late`", brokers(15_000, 2_000))
def drain_late(trial):
    return drain(trial, body="late_noop")


@comparison("celery-drain", "Drain no-op Celery tasks, acknowledged early", brokers(15_000, 2_000))
def drain_early(trial):
    return drain(trial)


@comparison("celery-orm", "Drain Celery tasks that do one ORM insert", brokers(4_000, 1_500))
def drain_orm(trial):
    return drain_inserts(trial)


@comparison(
    "celery-delay",
    "Celery's `delay()`",
    [Entry("celery_bgtasks", 2_000), Entry("celery", 2_000), Entry("celery_pgmq", 2_000)],
)
def delay(trial):
    def enqueue(numbers):
        noop = tasks().TASKS["noop"]
        for number in numbers:
            noop.delay(number)

    return time_enqueuing(trial, enqueue)


def time_canvas(trial, canvas, count, expected):
    """Time a canvas of `count` tasks from its sending to its result, on workers that are ready."""
    with trial.workers(**trial.options):
        tasks().count_on.delay(count).get(timeout=60)
        began = monotonic()
        assert canvas.delay().get(timeout=120, interval=0.01) == expected
        elapsed = monotonic() - began
    probe.read(range(count))
    return {"tasks/s": count / elapsed, "seconds": elapsed}


# Each message carries the rest of its chain, so a long one would measure only the serializer.
@comparison(
    "celery-chain", "A Celery chain, from sending to result", brokers(100, 100), settings=CANVAS
)
def chain(trial):
    step = tasks().count_on
    steps = [step.s(0), *(step.s() for _ in range(trial.size - 1))]
    return time_canvas(trial, import_module("celery").chain(steps), trial.size, trial.size)


@comparison(
    "celery-chord", "A Celery chord, from sending to result", brokers(1_000, 1_000), settings=CANVAS
)
def chord(trial):
    header = [tasks().count_on.s(number) for number in range(trial.size)]
    canvas = import_module("celery").chord(header, tasks().total.s())
    return time_canvas(trial, canvas, trial.size + 1, sum(range(trial.size + 1)))
