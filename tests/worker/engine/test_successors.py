"""A worker that frees a limit's slot may claim the next task with it, by the usual rules."""

import os
from collections import Counter
from itertools import pairwise
from signal import SIGKILL

import pytest

from django_bgtasks import enqueue_many, pause_queue, resume_queue
from django_bgtasks.models import AdmissionRequest, Task, Turn
from django_bgtasks.store import claim, complete
from django_bgtasks.store.attempt import SUCCEEDED
from django_bgtasks.store.blocking import admission
from tests.admin.rows import add_worker
from tests.testapp.tasks.fair import serve_alone, serve_each_alone
from tests.testapp.tasks.holds import mark, serial, serial_once
from tests.worker.watching import all_ended

pytestmark = [pytest.mark.only_on("postgres"), pytest.mark.django_db(transaction=True)]


def begin(task, *calls):
    """Enqueue `calls` behind a running task, in a process that has seen `task` free a slot."""
    enqueue_many([task, task, *calls])
    admission.admit()
    finish(next_attempt())
    admission.admit()
    return next_attempt()


def next_attempt():
    [attempt] = claim.claim(claim.Request(queue_name="default", limit=1, choose=list)).attempts
    return attempt


def finish(attempt, worker_id=None):
    """Record a success, and return the attempts that were claimed with it."""
    claimed = []
    attempt.outcome = SUCCEEDED
    complete.record(
        [attempt], offer=worker_id and claim.Offer("default", worker_id, claimed.extend)
    )
    return claimed


@pytest.mark.parametrize("task", [serial, serve_each_alone], ids=repr)
def test_a_success_claims_the_next_task_of_its_key(task):
    worker_id = add_worker().pk
    running = begin(task.prepare("a"), task.prepare("a", 'say "é"'))

    [successor] = finish(running, worker_id)

    row = Task.objects.get(pk=running.id + 1)
    assert (row.status, row.waiting_for, row.worker_id) == ("running", None, worker_id)
    assert (successor.id, successor.payload, successor.number) == (row.pk, row.payload, 1)
    assert not Turn.objects.exists()
    assert not AdmissionRequest.objects.exists()
    assert finish(successor, worker_id) == []
    assert Task.objects.filter(status="succeeded").count() == 3


@pytest.mark.parametrize("task", [serial, serve_each_alone], ids=repr)
@pytest.mark.parametrize("obstacle", ["ready task", "other queue", "dead worker"])
def test_a_successor_that_a_claim_would_not_take_becomes_ready(task, obstacle):
    queue_name = "other" if obstacle == "other queue" else "default"
    running = begin(task.prepare("a"), task.using(queue_name=queue_name).prepare("a"))
    if obstacle == "ready task":
        mark.using(priority=1).enqueue("urgent")

    assert finish(running, add_worker().pk + (obstacle == "dead worker")) == []

    admission.admit()
    assert Task.objects.get(pk=running.id + 1).status == "ready"


def test_a_successor_that_may_not_start_twice_is_left_to_a_claim():
    running = begin(serial_once.prepare(), serial_once.prepare())
    assert finish(running, add_worker().pk) == []
    assert next_attempt().id == running.id + 1


def test_no_successor_is_claimed_in_a_paused_queue():
    running = begin(serial.prepare("a"), serial.prepare("a"))
    pause_queue("default")
    assert finish(running, add_worker().pk) == []
    resume_queue("default")
    admission.admit()
    assert next_attempt().id == running.id + 1


@pytest.mark.parametrize("rival", [serve_alone, serve_alone.using(fair_key=False)])
def test_a_successor_does_not_take_the_turn_of_another_key(rival):
    running = begin(serve_alone.prepare("a"), serve_alone.prepare("a"))
    rival.enqueue("b")
    assert finish(running, add_worker().pk) == []


@pytest.mark.parametrize("task", [serial, serve_each_alone], ids=repr)
def test_one_key_runs_in_order_and_one_at_a_time_across_workers(start_worker, ledger, task):
    enqueue_many(task.prepare("a", label) for label in range(40))

    assert start_worker("--burst", "--processes", 2).wait() == 0

    assert [entry.label for entry in ledger.entries("start")] == list(range(40))
    tasks = Task.objects.order_by("pk")
    assert all(a.finished_at <= b.started_at for a, b in pairwise(tasks))


def test_successors_count_towards_max_tasks(start_worker, ledger):
    enqueue_many(serial.prepare("a") for _ in range(15))
    start_worker("--processes", 1, "--max-tasks", 5)
    starts = ledger.wait_for("start", count=15)
    assert max(Counter(entry.pid for entry in starts).values()) == 5


def test_a_successor_outlasts_a_kill_and_keeps_its_place(start_worker, ledger):
    enqueue_many(serial.prepare("a", n, gate="go" if n == 5 else None) for n in range(8))
    start_worker()
    os.kill(ledger.wait_for("start", count=6)[-1].pid, SIGKILL)
    ledger.wait_for("start", count=7)
    ledger.record("go")

    assert {task.status for task in all_ended()} == {"succeeded"}
    assert [entry.label for entry in ledger.entries("start")] == [0, 1, 2, 3, 4, 5, 5, 6, 7]


def test_a_successor_whose_claim_gets_no_reply_is_handed_back(start_worker, ledger, proxy):
    def lose_the_reply(link, data):
        # Only a claimed successor comes back as JSON.
        if f'"{serial.name}", '.encode() in data:
            proxy.on_reply = None
            link.cut()

    proxy.on_reply = lose_the_reply
    enqueue_many(serial.prepare("a", label) for label in range(50))

    worker = start_worker(bgtasks={"DEAD_AFTER": 3600}, database={"PORT": proxy.port})

    assert {(task.status, task.attempts) for task in all_ended()} == {("succeeded", 1)}
    assert [entry.label for entry in ledger.entries("start")] == list(range(50))
    assert "claim was lost on its way" in worker.log
