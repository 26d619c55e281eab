"""Processes are replaced between tasks, and each task starts as clean as a request."""

from collections import Counter

import psutil
import pytest

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task, WorkerProcess
from tests.processes import ROOT
from tests.testapp.tasks.basics import echo, mark
from tests.testapp.tasks.reliability import (
    ainspect,
    alitter,
    bystander,
    inspect,
    leak,
    litter,
)
from tests.waiting import wait_until
from tests.worker.watching import all_ended, complaints, ended, errors

once = pytest.mark.once
on_postgres = pytest.mark.only_on("postgres")


@on_postgres
def test_processes_share_the_work(start_worker, ledger):
    enqueue_many(bystander.prepare() for _ in range(2))
    worker = start_worker("--processes", 2, "--threads", 1)

    pids = {entry.pid for entry in ledger.wait_for("start", 2)}

    assert pids == {child.pid for child in worker.children()}
    assert pids == set(WorkerProcess.objects.values_list("pid", flat=True))


@on_postgres
def test_max_tasks_replaces_a_process_and_one_thread_still_keeps_the_order(start_worker, ledger):
    enqueue_many(mark.prepare(n, seconds=1.5 if n == 0 else 0) for n in range(5))

    worker = start_worker("--max-tasks", 2, "--threads", 1, "--prefetch", 10, "--burst")

    assert worker.wait() == 0
    starts = ledger.entries("start")
    assert [entry.label for entry in starts] == [0, 1, 2, 3, 4]
    assert list(Counter(entry.pid for entry in starts).values()) == [2, 2, 1]
    assert complaints(worker) == []


@once
def test_retired_processes_do_not_pile_up_behind_slow_tasks(start_worker, ledger):
    enqueue_many(bystander.prepare(n) for n in range(3))
    worker = start_worker("--max-tasks", 1, "--threads", 2)
    ledger.wait_for("start", 2)
    wait_until(lambda: WorkerProcess.objects.filter(is_stopping=True).count() == 2)

    assert len(worker.children()) == 2
    ledger.record("go 0")
    ledger.wait_for("start", 3)


@once
def test_max_memory_replaces_a_process_between_tasks(start_worker):
    enqueue_many(leak.prepare(150) for _ in range(3))

    worker = start_worker("--max-memory", 300, "--threads", 1, "--prefetch", 1, "--burst")

    assert worker.wait() == 0
    first, second, third = all_ended()
    assert first.result == second.result != third.result
    assert {task.attempts for task in (first, second, third)} == {1}


@on_postgres
def test_empty_tasks_leave_memory_flat_with_debug_on(start_worker):
    # Without tests/startup, so that garbage is collected as often as in production.
    env = {"PYTHONPATH": str(ROOT)}
    worker = start_worker("--verbosity", 0, settings={"DEBUG": True}, env=env)

    def memory_after(count):
        enqueue_many(echo.prepare() for _ in range(count))
        wait_until(lambda: not Task.objects.filter(finished_at=None).exists(), interval=0.2)
        return psutil.Process(worker.children()[0].pid).memory_info().rss / 2**20

    warm = memory_after(20_000)
    assert memory_after(50_000) - warm < 8


@once
def test_reload_runs_the_new_code_and_outlives_a_typo(start_worker, tmp_path):
    def deploy(body):
        head = "from django_bgtasks import background_task\n@background_task\ndef version():"
        (tmp_path / "release.py").write_text(f"{head} {body}")

    def version():
        task = echo.using(run_after=3600).enqueue()
        Task.objects.filter(pk=task.pk).update(name="release.version")
        task.run_now()
        return ended(task).result

    def deploy_until(body, condition):
        # The watcher may not have had its first look yet.
        wait_until(lambda: condition() or deploy(body), interval=0.3)

    deploy("return 1")
    worker = start_worker(
        *("--reload", "--pythonpath", tmp_path),
        bgtasks={"IMPORTS": ["release"]},
        env={"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert version() == 1

    deploy_until("return (", lambda: "SyntaxError" in worker.log)
    deploy_until("return 2", lambda: "exited with code 1" in worker.log)

    assert version() == 2
    assert worker.log.count("SyntaxError") == 1


@once
def test_a_project_that_cannot_be_loaded_ends_the_worker_with_its_error(manage, tmp_path):
    (tmp_path / "release.py").write_text("raise RuntimeError('no licence key')")

    run = manage("run_bgtasks", "--pythonpath", tmp_path, bgtasks={"IMPORTS": ["release"]})

    assert run.returncode == 1
    assert "no licence key" in run.stderr


def test_each_task_starts_clean(start_worker):
    messes = ["error", "closed connection", "open transaction", "no autocommit"]
    pairs = [(litter.enqueue(how), inspect.enqueue()) for how in messes]
    alitter.enqueue()
    after_async = ainspect.enqueue()

    assert start_worker("--threads", 1, "--async-tasks", 1, "--burst").wait() == 0

    clean = ("en-us", "UTC", None)
    for messy, next_one in pairs:
        assert ended(messy).status == "failed"
        assert ended(next_one).result == (*clean, 0, True)
    assert errors(pairs[2][0]) == ["django.db.transaction.TransactionManagementError"]
    assert ended(after_async).result == (clean, clean)
