"""No race between a sender, a timeout and real workers loses a value."""

import pytest

from django_bgtasks import enqueue_many
from django_bgtasks.models import Message, Task
from tests.bodies import fresh
from tests.callers import uncommitted
from tests.testapp.tasks.waits import collect, collect_async, fulfil
from tests.waiting import wait_until
from tests.worker.watching import QUICK, SERVERS, all_ended, complaints, ended

pytestmark = pytest.mark.django_db(transaction=True)


def test_values_that_race_with_the_waits_all_arrive_in_order(start_worker):
    worker = start_worker(bgtasks={"MAX_IDLE_SLEEP": 0.1})
    ids = enqueue_many(kind.prepare(5) for kind in [collect, collect_async] * 10)
    wait_until(Task.objects.filter(waiting_for="value").exists)

    for number in range(5):
        for task_id in ids:
            Task.objects.filter(pk=task_id).send("number", number)

    assert [task.result for task in all_ended()] == [[0, 1, 2, 3, 4]] * 20
    assert complaints(worker) == []


def test_a_waiting_task_outlasts_its_worker(start_worker, ledger):
    first, task = start_worker(bgtasks=QUICK), fulfil.enqueue()
    wait_until(lambda: fresh(task).waiting_for == "value")
    first.kill_all()

    task.send("paid", 5)
    start_worker(bgtasks=QUICK)

    assert (ended(task).result, ledger.count("reserved"), task.errors.count()) == ([5], 1, 0)


@pytest.mark.only_on(*SERVERS)
def test_a_senders_open_transaction_holds_nothing_up_and_its_value_arrives(start_worker):
    patient, hasty, deleted = fulfil.enqueue(), fulfil.enqueue(timeout=0.01), fulfil.enqueue()

    with uncommitted(lambda: Task.objects.all().send("paid", 5)):
        deleted.delete()
        start_worker(bgtasks={"MAX_IDLE_SLEEP": 0.1})
        wait_until(lambda: fresh(patient).waiting_for == "value")
        wait_until(hasty.checkpoints.filter(name__startswith="sleep").exists)
        wait_until(lambda: fresh(hasty).waiting_for == "value")
        (other := fulfil.enqueue()).send("paid", 6)
        assert ended(other).result == [6]

    assert (ended(patient).result, ended(hasty).result) == ([5], ["timed out", 5])
    wait_until(lambda: not Message.objects.exists())


@pytest.mark.only_on(*SERVERS)
def test_a_task_that_a_caller_has_locked_is_woken_once_it_is_free(start_worker):
    start_worker(bgtasks={"MAX_IDLE_SLEEP": 0.1})
    locked, other = fulfil.enqueue(), fulfil.enqueue()
    wait_until(lambda: Task.objects.filter(waiting_for="value").count() == 2)

    with uncommitted(Task.objects.filter(pk=locked.pk).cancel, roll_back=True):
        Task.objects.all().send("paid", 5)
        assert ended(other).result == [5]

    assert ended(locked).result == [5]
