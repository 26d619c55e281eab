"""A deploy spends no retry, and leaves nothing behind."""

import os
from signal import SIGINT, SIGTERM

import pytest

from django_bgtasks.models import Task, WorkerProcess
from tests.testapp.tasks.basics import echo, mark
from tests.testapp.tasks.reliability import (
    bystander,
    fragile,
    hang,
    leave_a_thread,
    renamed,
    terminate_a_fork,
)
from tests.waiting import wait_until
from tests.worker.watching import QUICK, complaints, ended, errors

once = pytest.mark.once
on_postgres = pytest.mark.only_on("postgres")


@pytest.mark.parametrize(
    ("send", "number"),
    [
        ("signal", SIGTERM),
        pytest.param("signal_group", SIGINT, marks=on_postgres),
        pytest.param("signal_all", SIGTERM, marks=on_postgres),
    ],
)
def test_a_stop_lets_running_tasks_finish_and_hands_back_the_rest(
    start_worker, ledger, send, number
):
    running, prefetched = bystander.enqueue(), mark.enqueue()
    worker = start_worker("--threads", 1, "--prefetch", 10, bgtasks=QUICK)
    ledger.wait_for("start")

    getattr(worker, send)(number)

    wait_until(Task.objects.filter(pk=prefetched.pk, status="ready", attempts=0).exists)
    late = mark.enqueue()
    beating = WorkerProcess.objects.filter(is_stopping=True, heartbeat_at__gt=late.created_at)
    wait_until(beating.exists)
    ledger.record("go bystander")
    assert worker.wait() == 0
    assert (ended(running).status, running.attempts) == ("succeeded", 1)
    assert ledger.count("start") == 1
    assert not WorkerProcess.objects.exists()
    assert complaints(worker) == []
    wait_until(lambda: not worker.survivors())


@pytest.mark.parametrize("grace", [0.2, pytest.param(600, marks=once)], ids=["grace", "twice"])
def test_the_grace_or_a_second_signal_ends_endless_tasks(start_worker, ledger, grace):
    endless, failed = hang.enqueue("program"), fragile.enqueue()
    worker = start_worker("--grace", grace)
    ledger.wait_for("program")
    ledger.wait_for("start", 2)

    worker.signal(SIGTERM)
    if grace == 600:
        wait_until(lambda: worker.signal(SIGTERM) or "stopped" in worker.log, interval=0.1)

    worker.wait()
    endless.refresh_from_db()
    assert (endless.status, endless.failures, endless.crashes) == ("ready", 0, 0)
    assert (ended(failed).status, errors(failed)) == ("failed", ["WorkerStopped"])
    wait_until(lambda: not worker.survivors())


@once
def test_one_signal_that_arrives_twice_is_not_a_second_signal(start_worker, ledger):
    task = bystander.enqueue()
    worker = start_worker()
    ledger.wait_for("start")

    os.kill(worker.pid, SIGTERM)
    os.kill(worker.pid, SIGINT)

    wait_until(WorkerProcess.objects.filter(is_stopping=True).exists)
    ledger.record("go bystander")
    assert worker.wait() == 0
    assert (ended(task).status, task.attempts) == ("succeeded", 1)


@once
def test_a_stop_does_not_wait_for_an_import_that_hangs(start_worker, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('importing')\ntime.sleep(600)")
    worker = start_worker("--grace", 600, "--pythonpath", tmp_path, bgtasks={"IMPORTS": ["slow"]})
    worker.wait_for_log("importing")

    assert worker.stop() == 0
    assert complaints(worker) == []


@once
def test_what_a_task_leaves_running_does_not_hold_up_a_stop(start_worker):
    leave_a_thread.enqueue()
    forking = terminate_a_fork.enqueue()

    assert start_worker("--burst", "--grace", 600).wait() == 0

    assert ended(forking).result == -SIGTERM


def enqueue_as(name):
    task = echo.using(retries=0).enqueue()
    Task.objects.filter(pk=task.pk).update(name=name)
    return task


@on_postgres
def test_an_old_worker_leaves_a_new_task_for_a_new_worker(start_worker, tmp_path):
    (tmp_path / "release.py").write_text(
        "from django_bgtasks import background_task\n"
        "@background_task(retries=0)\n"
        "def novelty(): return 'new'"
    )
    task = enqueue_as("release.novelty")
    old = start_worker()
    wait_until(Task.objects.filter(status="scheduled").exists)
    assert old.stop() == 0
    task.run_now()

    start_worker("--pythonpath", tmp_path, bgtasks={"IMPORTS": ["release"]})

    assert (ended(task).result, task.attempts, errors(task)) == ("new", 1, [])


def test_a_former_name_runs_and_a_name_that_nobody_knows_fails_clearly(start_worker):
    former = renamed.enqueue()
    Task.objects.update(name="reports.build_monthly")
    unknown = enqueue_as("os.getpid")

    worker = start_worker(bgtasks={"UNKNOWN_AFTER": 0.5})

    assert ended(former).result == "ran"
    assert (ended(unknown).status, unknown.attempts) == ("failed", 0)
    assert errors(unknown) == ["UnknownTask"]
    assert "aliases" in unknown.error.message
    assert worker.log.count("does not know") == 1
