import pytest
from asgiref.sync import async_to_sync

from django_bgtasks import apause_queue, aresume_queue, enqueue_many, pause_queue, resume_queue
from django_bgtasks.models import Task
from django_bgtasks.store.blocking import admission
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.holds import give, mark, serial
from tests.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(
    ("pause", "resume"),
    [(pause_queue, resume_queue), (async_to_sync(apause_queue), async_to_sync(aresume_queue))],
    ids=["sync", "async"],
)
def test_a_paused_queue_takes_tasks_but_starts_none(pause, resume):
    assert [resume("mail"), pause(" Mail "), pause("mail")] == [False, True, False]
    held, other = give.using(queue_name="mail").enqueue(1), give.enqueue(2)
    run_tasks()
    assert list(Task.objects.filter(status="succeeded")) == [other]

    assert [resume("MAIL"), resume("mail")] == [True, False]
    run_tasks()
    assert held.join(0).status == "succeeded"


@pytest.mark.parametrize("name", ["", None, "a,b", "x" * 101])
def test_what_cannot_name_a_queue_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="queue's name"):
        pause_queue(name)


@pytest.mark.parametrize("is_admitted", [False, True])
def test_a_paused_queue_holds_no_slot_that_another_queue_could_use(ledger, is_admitted):
    paused, other = serial.using(queue_name="bulk").enqueue("key"), serial.enqueue("key")
    if is_admitted:
        admission.admit()
    pause_queue("bulk")
    run_tasks()
    assert other.join(0).status == "succeeded"

    resume_queue("bulk")
    run_tasks()
    assert paused.join(0).status == "succeeded"


def test_a_pause_takes_back_prefetched_tasks_and_survives_a_restart(start_worker, ledger):
    enqueue_many(mark.prepare(label, "go") for label in range(5))
    worker = start_worker("--threads", 1, "--prefetch", 5)
    ledger.wait_for("start")
    pause_queue("default")
    wait_until(lambda: Task.objects.filter(status="ready", attempts=0).count() == 4)
    ledger.record("go")
    worker.stop()

    start_worker()
    assert give.using(queue_name="other").enqueue(1).join(DEADLINE).status == "succeeded"
    assert ledger.count("start") == 1
    resume_queue("default")
    ledger.wait_for("start", 5)


@pytest.mark.parametrize("is_saved", [True, False], ids=["save", "update"])
def test_a_limited_task_that_is_moved_out_of_a_paused_queue_runs(ledger, is_saved):
    pause_queue("bulk")
    task = serial.using(queue_name="bulk").enqueue("key")
    run_tasks()
    if is_saved:
        task.queue_name = "Mail"
        task.save()
    else:
        Task.objects.filter(queue_name="bulk").update(queue_name="Mail")
    run_tasks()

    assert (task.join(0).status, task.queue_name) == ("succeeded", "mail")
