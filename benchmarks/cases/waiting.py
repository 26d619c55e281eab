"""Tasks that sleep or wait for a value, and tasks that fail."""

import os
from time import monotonic

from django.db import connection

from benchmarks import probe
from benchmarks.case import Entry, case, growing
from benchmarks.copies import copy_row, settle
from django_bgtasks import background_task, current_task, enqueue_many
from django_bgtasks.models import Task, TaskError

MONTH = 30 * 86400


@background_task
def nap(number):
    task = current_task()
    if task.attempt == 1:
        probe.mark(2 * number)
    task.sleep("nap", 0.001)
    probe.mark(2 * number + 1)


@background_task
def await_payment(number):
    assert current_task().wait_for("paid", timeout=MONTH) == {"amount": 5}
    probe.mark(number)


@background_task(retries=0)
def fail(number):
    probe.mark(number)
    raise ValueError(f"No stock for order {number}.")


def suspend(trial, count):
    enqueue_many(map(await_payment.prepare, range(count)))
    waiting = Task.objects.filter(status="waiting")
    trial.wait_until(lambda: waiting.count() == count, "every task to wait", timeout=600)
    return list(waiting)


@case("sleeps", "Tasks that sleep once, from the first start to the last end", growing(300, 10_000))
def sleeps(trial):
    enqueue_many(map(nap.prepare, range(trial.size)))
    return {"tasks/s": trial.drain(2 * trial.size) / 2}


@case("sends", "A value sent to each of N waiting tasks, one at a time", growing(300, 10_000))
def sends(trial):
    with trial.workers():
        tasks = suspend(trial, trial.size)
        began = monotonic()
        for task in tasks:
            task.send("paid", {"amount": 5})
        sent = monotonic()
        ended = max(trial.wait_for_tasks(trial.size))
    return {"tasks/s": trial.size / (ended - began), "sends/s": trial.size / (sent - began)}


@case(
    "beside-waiting",
    "Drain N no-op tasks beside 10 N that wait for a value",
    [Entry("bgtasks", 100_000), Entry("bgtasks", 100_000, waiting=True)],
    group="load",
    rounds=3,
    reuses_database=True,
)
def beside_waiting(trial):
    if trial.options.get("waiting") and not Task.objects.exists():
        with trial.workers():
            [task] = suspend(trial, 1)
        copy_row(task, 10 * trial.size - 1)
        with connection.cursor() as cursor:
            cursor.execute("""
                INSERT INTO bgtasks_wait (task_id, step, kind, name, due_at)
                SELECT task.id, step, kind, wait.name, due_at
                FROM bgtasks_task AS task JOIN bgtasks_wait AS wait ON task.id <> wait.task_id""")
    settle()
    trial.queue.enqueue_bulk("noop", range(trial.size))
    return {"tasks/s": trial.drain(trial.size)}


@case("failures", "Attempts that raise, each stored with its traceback", growing(1_000, 30_000))
def failures(trial):
    enqueue_many(map(fail.prepare, range(trial.size)))
    with trial.workers(logfile=os.devnull):
        began = min(trial.wait_for_tasks(trial.size))
        trial.wait_until(lambda: TaskError.objects.count() == trial.size, "the errors")
        return {"attempts/s": trial.size / (monotonic() - began)}
