"""A dead worker's tasks restart, a live worker's never do, and a poison task dies alone."""

import os
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest
from django.db import transaction

from django_bgtasks import Worker, enqueue_many
from django_bgtasks.models import Task, WorkerProcess
from tests.processes import is_alive
from tests.testapp.tasks.basics import mark
from tests.testapp.tasks.memory import alone
from tests.testapp.tasks.reliability import bystander, fragile, gil_hog, hang, leak, poison
from tests.waiting import wait_until
from tests.worker.watching import QUICK, all_ended, complaints, ended, errors, wait_for_workers

on_postgres = pytest.mark.only_on("postgres")


def test_each_task_runs_once_however_many_processes_compete(start_worker, ledger):
    ids = enqueue_many(mark.prepare() for _ in range(1000))
    worker = start_worker("--processes", 4, "--prefetch", 4, "--burst")

    assert worker.wait() == 0
    assert sorted(entry.id for entry in ledger.entries("start")) == list(ids)
    assert set(Task.objects.values_list("status", "attempts")) == {("succeeded", 1)}
    assert complaints(worker) == []


@on_postgres
def test_a_task_is_not_taken_over_however_long_it_holds_the_gil(start_worker, ledger):
    workers = [start_worker(bgtasks=QUICK) for _ in range(2)]
    wait_for_workers(2)

    task = ended(gil_hog.enqueue(2 * QUICK["DEAD_AFTER"]))

    assert (task.status, task.attempts, ledger.count("start")) == ("succeeded", 1, 1)
    assert [complaints(worker) for worker in workers] == [[], []]


def test_a_dead_childs_tasks_are_settled_at_once_each_by_its_policy(start_worker, ledger):
    retried, failed = bystander.enqueue(), fragile.enqueue()
    # Heartbeats can have no part in this.
    worker = start_worker(bgtasks={"DEAD_AFTER": 3600})
    [first, _] = ledger.wait_for("start", 2)

    os.kill(first.pid, SIGKILL)
    ledger.record("go bystander")

    assert (ended(retried).status, retried.attempts, retried.failures) == ("succeeded", 2, 0)
    assert retried.error.message == f"Process {first.pid} was killed by SIGKILL."
    assert (ended(failed).status, errors(failed)) == ("failed", ["WorkerCrashed"])
    assert ledger.count("start", label="fragile") == 1
    worker.wait_for_log(f"ERROR .*fragile #{failed.pk} failed on attempt 1: WorkerCrashed")


def test_a_dead_hosts_tasks_restart_though_its_successor_has_the_same_name(start_worker, ledger):
    retried, failed = bystander.enqueue(), fragile.enqueue()
    doomed = start_worker(bgtasks=QUICK)
    ledger.wait_for("start", 2)
    doomed.kill_all()
    ledger.record("go bystander")

    start_worker(bgtasks=QUICK)

    assert (ended(retried).status, retried.failures) == ("succeeded", 0)
    assert errors(retried) == ["WorkerCrashed"]
    assert ended(failed).status == "failed"
    assert WorkerProcess.objects.count() == 1


def test_recovery_needs_no_worker_row(start_worker, ledger):
    task = bystander.enqueue()
    doomed = start_worker()
    ledger.wait_for("start")
    doomed.kill_all()
    WorkerProcess.objects.all().delete()
    ledger.record("go bystander")

    assert start_worker("--burst", bgtasks={"DEAD_AFTER": 3600}).wait() == 0

    assert (ended(task).status, task.attempts) == ("succeeded", 2)


def test_a_worker_that_was_taken_for_dead_can_write_nothing(start_worker, ledger):
    task = bystander.enqueue()
    frozen = start_worker(bgtasks=QUICK)
    [stale] = ledger.wait_for("start")
    freeze_between_transactions(frozen)
    start_worker(bgtasks=QUICK)
    [_, fresh] = ledger.wait_for("start", 2)
    ledger.record("go bystander")
    assert ended(task).result == fresh.pid

    # The child alone, or its supervisor would end it before it could try.
    os.kill(stale.pid, SIGCONT)
    frozen.wait_for_log("Discarded 1 outcome")
    frozen.signal_all(SIGCONT)
    wait_until(lambda: not is_alive(stale.pid))

    task.refresh_from_db()
    assert (task.status, task.result, task.attempts) == ("succeeded", fresh.pid, 2)
    assert errors(task) == ["WorkerCrashed"]
    wait_for_workers(2)


def freeze_between_transactions(worker):
    """A process that is frozen with SQLite's one lock would stop everyone."""
    with transaction.atomic():
        Task.objects.filter(pk=0).update(title="Takes the lock.")
        worker.signal_all(SIGSTOP)


@on_postgres
def test_a_host_that_was_only_cut_off_stops_its_tasks_when_it_is_back(start_worker, ledger, proxy):
    task = hang.enqueue("loop")
    start_worker(bgtasks=QUICK, database={"PORT": proxy.port})
    [stale] = ledger.wait_for("start")
    proxy.black_hole()
    start_worker(bgtasks=QUICK)
    ledger.wait_for("start", 2)

    proxy.restore()

    wait_until(lambda: not is_alive(stale.pid))
    task.refresh_from_db()
    assert (task.status, task.attempts, errors(task)) == ("running", 2, ["WorkerCrashed"])


def test_a_poison_task_fails_after_three_crashes_and_takes_no_other_with_it(start_worker, ledger):
    innocent = mark.using(retries=0)
    enqueue_many(innocent.prepare(seconds=0.3) for _ in range(2))
    guilty = poison.enqueue()
    enqueue_many(innocent.prepare() for _ in range(30))

    assert start_worker("--prefetch", 50, "--threads", 4, "--burst").wait() == 0

    others = [task for task in all_ended() if task != guilty]
    assert {(task.status, task.failures) for task in others} == {("succeeded", 0)}
    assert (ended(guilty).status, errors(guilty)) == ("failed", ["WorkerCrashed"] * 3)
    [*_, last] = ledger.entries("start", label="poison")
    assert ledger.entries("start", pid=last.pid)[-1] == last
    assert max(task.crashes for task in others) <= 2


def test_a_crash_counts_only_against_tasks_that_had_begun(start_worker, ledger):
    begun = bystander.enqueue()
    waiting = enqueue_many(mark.prepare() for _ in range(20))
    start_worker("--threads", 1, "--prefetch", 50)
    [first] = ledger.wait_for("start")
    assert Task.objects.filter(status="running").count() == 21

    os.kill(first.pid, SIGKILL)
    ledger.record("go bystander")

    all_ended()
    assert (ended(begun).attempts, begun.crashes) == (2, 1)
    counts = Task.objects.filter(pk__in=waiting).values_list("attempts", "crashes", "error_type")
    assert set(counts) == {(1, 0, None)}


@on_postgres
def test_a_task_that_ended_but_was_not_recorded_had_begun(start_worker, ledger, database_server):
    retried, failed, after = bystander.enqueue(), fragile.enqueue(), mark.enqueue("after")
    start_worker("--threads", 2)
    [first, _] = ledger.wait_for("start", 2)

    with transaction.atomic():
        list(Task.objects.filter(pk__in=[retried.pk, failed.pk]).select_for_update())
        ledger.record("go fragile")
        ledger.wait_for("start", label="after")
        os.kill(first.pid, SIGKILL)
        # A write that the dead child had sent must not get the lock after all.
        wait_for_workers(2)
        wait_until(lambda: not database_server.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
    ledger.record("go bystander")

    assert (ended(failed).status, errors(failed)) == ("failed", ["WorkerCrashed"])
    assert (ended(retried).attempts, ended(after).status) == (2, "succeeded")
    assert ledger.count("start", label="fragile") == 1


def suspect_all():
    """Leave the tasks as two deaths of their host would."""
    Task.objects.update(attempts=2, crashes=2, never_prefetch=True)


def test_many_suspects_share_a_few_processes_and_only_the_guilty_one_fails(start_worker, ledger):
    enqueue_many(alone.prepare() for _ in range(100))
    guilty = poison.enqueue()
    enqueue_many(alone.prepare() for _ in range(100))
    suspect_all()

    assert start_worker("--threads", 2, "--burst").wait() == 0

    assert [task for task in all_ended() if task.status != "succeeded"] == [guilty]
    assert ledger.count("start") == 201
    pids = {entry.pid for entry in ledger.entries()}
    assert len(pids) < 20
    for pid in pids:
        events = [entry.event for entry in ledger.entries(pid=pid)]
        assert set(events[::2]) == {"start"}
        assert "start" not in events[1::2]


def test_suspects_do_not_hold_up_the_tasks_behind_them(start_worker, ledger):
    enqueue_many(bystander.prepare() for _ in range(200))
    suspect_all()
    behind = mark.enqueue()

    start_worker("--threads", 1)

    assert ended(behind).status == "succeeded"


@pytest.mark.once
def test_what_one_suspect_leaks_is_not_left_to_the_next(start_worker):
    enqueue_many(leak.prepare(megabytes) for megabytes in (0, 150, 0))
    suspect_all()

    assert start_worker("--threads", 1, "--burst").wait() == 0

    first, leaky, last = (task.result for task in all_ended())
    assert first == leaky != last


@pytest.mark.once
def test_an_embedded_worker_runs_suspects_one_after_another(transactional_db, ledger, settings):
    enqueue_many(alone.prepare(0.002) for _ in range(50))
    suspect_all()
    settings.BGTASKS = {"IDLE_SLEEP": 3600, "MAX_IDLE_SLEEP": 3600}

    with Worker():
        all_ended()

    assert [entry.event for entry in ledger.entries()] == ["start", "end"] * 50


@pytest.mark.once
@pytest.mark.parametrize("victim", ["supervisor", "child"])
def test_children_and_their_programs_die_with_their_parent(start_worker, ledger, victim):
    hang.enqueue("program")
    worker = start_worker()
    [started] = ledger.wait_for("program")
    hang.enqueue("gil")
    ledger.wait_for("start", label="gil")

    os.kill(worker.pid if victim == "supervisor" else started.pid, SIGKILL)

    wait_until(lambda: not is_alive(started.pid) and not is_alive(started.program))
