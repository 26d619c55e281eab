from itertools import accumulate

import pytest
from django.core import checks

from django_bgtasks import background_task, enqueue_many, pause_queue
from django_bgtasks.db.fields import Now, SecondsUntil
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import AdmissionRequest, LimitStart, Task
from django_bgtasks.store import claim, complete
from django_bgtasks.store.attempt import SUCCEEDED
from django_bgtasks.testing import run_tasks
from tests.callers import uncommitted
from tests.store.blocking.test_limits import admitted, statuses, wait_until_all_succeeded
from tests.testapp.tasks.fair import charge, geocode, refund, reverse_geocode
from tests.testapp.tasks.holds import serial

pytestmark = pytest.mark.django_db(transaction=True)


def succeed(count=1):
    """Do what a worker does, but no housekeeping. Return the tasks that are ready afterwards."""
    request = claim.Request(queue_name="default", limit=count, choose=list)
    attempts = claim.claim(request).attempts
    for attempt in attempts:
        attempt.outcome = SUCCEEDED
    assert complete.record(attempts) == ([], [], [])
    return list(Task.objects.filter(status="ready").order_by("pk"))


def test_functions_with_one_limit_name_share_the_slots_of_each_key():
    first = [charge.enqueue("a"), refund.enqueue("a"), refund.enqueue("b"), charge.enqueue("b")]
    charge.enqueue("a")
    refund.enqueue("b")
    assert admitted() == first


def test_shared_slots_hold_across_workers(start_worker, ledger):
    enqueue_many(task.prepare("a") for task in [charge, refund] * 15)
    start_worker("--processes", 2)
    wait_until_all_succeeded()
    steps = (1 if entry.event == "start" else -1 for entry in ledger.entries())
    assert max(accumulate(steps)) <= 2
    assert ledger.count("start") == 30


def test_each_of_several_shared_rates_holds_and_is_waited_for():
    enqueue_many(task.prepare() for task in [geocode, reverse_geocode] * 4)
    for minutes_ago, succeeded, minutes_to_wait in [(0, 2, 1), (2, 3, 58), (61, 5, 1)]:
        LimitStart.objects.update(at=Now(-60.0 * minutes_ago))
        AdmissionRequest.objects.update(due_at=Now())
        run_tasks()
        assert statuses()["succeeded"] == succeeded
        [seconds] = AdmissionRequest.objects.values_list(SecondsUntil("due_at"), flat=True)
        assert minutes_to_wait - 1 < seconds / 60 <= minutes_to_wait + 0.01


def test_a_changed_shared_limit_reaches_the_other_functions(monkeypatch):
    enqueue_many(refund.prepare("a") for _ in range(4))
    assert len(admitted()) == 2
    monkeypatch.setitem(charge.definition.declared, "concurrency", 3)
    charge.using().enqueue("b")
    assert len(admitted()) == 4


@pytest.mark.once
@pytest.mark.parametrize(
    "other", [{"concurrency": 3}, {"rate": "2/s"}, {"concurrency": 2, "rate": "2/s"}], ids=str
)
def test_declarations_that_disagree_fail_the_system_check(other):
    def errors():
        return [each.msg for each in checks.run_checks(databases=[]) if each.id == "bgtasks.E013"]

    def void():
        pass

    assert not errors()
    background_task(void, name="void", limit_name="provider", **other)
    [message] = errors()
    assert "'provider'" in message
    assert "fair.charge has concurrency=2; void has" in message


@pytest.mark.once
@pytest.mark.parametrize(
    "options",
    [
        {"limit_name": "no-limit"},
        {"limit_name": "two words", "concurrency": 1},
        {"limit_name": "", "concurrency": 1},
        {"rate": []},
        {"rate": ["10/s", "often"]},
    ],
    ids=str,
)
def test_a_bad_declaration_is_refused_at_import(options):
    def call():
        pass

    with pytest.raises(InvalidOption, match=next(iter(options))):
        background_task(call, **options)


def test_a_success_hands_its_slot_on_without_housekeeping():
    tasks = [task.enqueue("a") for task in [charge, refund] * 4]
    assert admitted() == tasks[:2]
    for done in range(2, 8, 2):
        assert succeed(2) == tasks[done : done + 2]
        assert not AdmissionRequest.objects.exists()


def test_no_slot_is_handed_on_above_a_lowered_limit(monkeypatch):
    tasks = [charge.enqueue("a") for _ in range(5)]
    admitted()
    assert succeed() == tasks[1:3]
    monkeypatch.setitem(charge.definition.declared, "concurrency", 1)
    charge.using().enqueue("a")
    admitted()
    succeed()
    assert admitted() == tasks[2:3]


def test_no_slot_is_handed_to_a_paused_queue():
    queues = ["default", "default", "paused", "default"]
    tasks = [serial.using(queue_name=name).enqueue("key") for name in queues]
    pause_queue("paused")
    admitted()
    succeed()
    succeed()
    assert admitted() == tasks[3:]


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_a_slot_that_is_freed_during_an_enqueue_is_not_lost():
    enqueue_many(serial.prepare("key") for _ in range(2))
    admitted()
    succeed()
    with uncommitted(lambda: serial.enqueue("key")) as task:
        assert succeed() == []
        assert admitted() == []
    assert admitted() == [task]


def test_a_task_that_is_moved_to_a_paused_queue_gives_up_its_slot():
    first, second = serial.enqueue("key"), serial.enqueue("key")
    pause_queue("paused")
    assert admitted() == [first]
    Task.objects.filter(pk=first.pk).update(queue_name="paused")
    assert admitted() == [second]
