"""Whatever a worker holds is bounded in bytes, and large tasks run all the same."""

from contextlib import suppress

import psutil
import pytest

from django_bgtasks import Worker, enqueue_many
from django_bgtasks.models import Task
from tests.processes import ROOT
from tests.testapp.tasks.memory import acarry, aconsume, aproduce, carry, consume, produce
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)

MB = 2**20
LARGE = 900_000


def count(status):
    return Task.objects.filter(status=status).count()


def enqueue_each(task, argument, times):
    for _ in range(times):
        task.enqueue(argument)


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize(
    ("tasks", "argument", "prefetch"),
    [
        ((consume, aconsume), "x" * LARGE, "auto"),
        ((produce,), LARGE, "auto"),
        ((aproduce, produce), LARGE, 5000),
    ],
    ids=["arguments", "results", "fixed prefetch"],
)
def test_large_tasks_behind_small_ones_take_little_memory(start_worker, tasks, argument, prefetch):
    enqueue_many(consume.prepare() for _ in range(2000))
    for task in tasks:
        enqueue_each(task, argument, 300 // len(tasks))
    # Otherwise glibc keeps each thread's freed blocks, by chance more or fewer of them.
    env = {"PYTHONPATH": str(ROOT), "MALLOC_MMAP_THRESHOLD_": str(MB // 8)}
    worker = start_worker("--burst", "--prefetch", prefetch, env=env)
    [child] = worker.wait_for_children()
    sizes = []

    def has_exited():
        with suppress(psutil.NoSuchProcess):
            sizes.append(child.memory_info().rss)
        return not worker.running

    wait_until(has_exited, 180)

    assert max(sizes) < 220 * MB
    assert set(Task.objects.values_list("status", "attempts")) == {("succeeded", 1)}


@pytest.mark.parametrize("column", ["payload", "terms"])
def test_a_fixed_prefetch_ends_at_a_number_of_bytes(ledger, column):
    enqueue_many(carry.prepare("") for _ in range(60))
    padding = " " * MB
    Task.objects.update(**{column: padding + {"payload": '[[""],{}]', "terms": "{}"}[column]})

    with Worker(threads=2, prefetch=1000):
        wait_until(lambda: count("running") >= 20)
        # The dispatcher has gone round its queues by the time that it takes this.
        assert aconsume.using(queue_name="other").enqueue().join(60).status == "succeeded"
        assert count("running") <= 36
        ledger.record("go")
        wait_until(lambda: count("succeeded") == 61)


def test_tasks_above_every_bound_still_use_every_thread(ledger, settings):
    settings.BGTASKS = {"MAX_PAYLOAD": 20 * MB}
    enqueue_each(carry, "x" * (12 * MB), 5)
    enqueue_each(produce, 12 * MB, 1)

    with Worker(threads=4):
        ledger.wait_for("start", 4)
        assert count("running") == 4
        ledger.record("go")
        wait_until(lambda: count("succeeded") == 6)


@pytest.mark.once
def test_one_task_above_the_bound_on_all_tasks_runs(settings):
    settings.BGTASKS = {"MAX_PAYLOAD": 60 * MB}
    aconsume.enqueue("x" * (33 * MB))
    produce.enqueue(49 * MB)
    consume.enqueue()

    Worker(burst=True).run()

    assert count("succeeded") == 3


@pytest.mark.once
def test_async_tasks_are_bounded_in_bytes_and_leave_the_threads_their_work(ledger):
    enqueue_each(acarry, "x" * 1_000_000, 60)

    with Worker(async_tasks=1000):
        wait_until(lambda: count("running") >= 30)
        assert consume.enqueue().join(60).status == "succeeded"
        assert count("running") <= 36
        ledger.record("go")
        wait_until(lambda: count("succeeded") == 61)
