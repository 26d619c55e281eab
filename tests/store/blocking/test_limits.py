import os
from collections import Counter
from itertools import accumulate
from signal import SIGKILL

import pytest
from django.db import transaction

from django_bgtasks import background_task, enqueue_many
from django_bgtasks.db.fields import Now
from django_bgtasks.db.transactions import BATCH
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import AdmissionRequest, LimitStart, Task
from django_bgtasks.store import claim, complete, due
from django_bgtasks.store.attempt import SUCCEEDED
from django_bgtasks.store.blocking import admission, dependencies
from django_bgtasks.testing import run_tasks
from tests.callers import race, uncommitted
from tests.testapp.tasks import holds
from tests.testapp.tasks.holds import give, serial, serial_flaky, serial_once, two_an_hour
from tests.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def admitted():
    while admission.admit():
        pass
    return list(Task.objects.filter(status="ready").order_by("pk"))


def statuses():
    return Counter(Task.objects.values_list("status", flat=True))


def wait_until_all_succeeded():
    wait_until(lambda: set(statuses()) == {"succeeded"})


def test_held_tasks_go_by_priority_then_in_order_and_spend_nothing(ledger):
    enqueue_many(serial.prepare("key", label) for label in "abc")
    serial.using(priority=1).enqueue("key", "urgent")
    assert len(admitted()) == 1
    assert Task.objects.filter(status="waiting", waiting_for="limit").count() == 3

    run_tasks()
    assert [entry.label for entry in ledger.entries()] == ["urgent", "a", "b", "c"]
    assert set(Task.objects.values_list("attempts", "failures")) == {(1, 0)}


def test_keys_that_differ_at_all_have_their_own_slots():
    keys = ["a", "A", "a ", "á", "", "\0", "\ud800", "😀", "😁", "x" * 999, "x" * 1000, None]
    for _ in range(2):
        enqueue_many(serial.prepare(key) for key in keys)
        assert [task.args[0] for task in admitted()] == keys


def test_tasks_with_the_same_key_have_their_own_slots():
    tasks = [serial.enqueue("key"), serial_flaky.enqueue("key", "")]
    assert admitted() == tasks


def test_using_can_put_calls_under_another_key():
    tasks = [serial.using(limit_key="shared").enqueue(key) for key in "ab"]
    assert admitted() == tasks[:1]


def test_more_keys_than_fit_in_a_batch_are_all_admitted():
    enqueue_many(serial.prepare(key) for key in [*range(BATCH + 10)] * 2)
    assert len(admitted()) == BATCH + 10


@pytest.mark.parametrize("end", [Task.cancel, Task.delete])
def test_the_slot_of_a_task_that_never_runs_goes_to_the_next(end):
    first, second = serial.enqueue("key"), serial.enqueue("key")
    assert admitted() == [first]
    end(first)
    assert admitted() == [second]


def test_every_way_to_become_due_passes_through_the_limit():
    parent = give.enqueue(1)
    run_tasks()
    holder = serial.enqueue("key")
    assert admitted() == [holder]

    serial.using(depends_on=parent).enqueue("key")
    serial.using(run_after=0.01).enqueue("key")
    serial.using(run_after=60).enqueue("key").run_now()
    retried = serial.enqueue("key")
    retried.cancel()
    retried.retry()
    held = Task.objects.filter(status="waiting", waiting_for="limit")
    dependencies.check()
    wait_until(due.release_due)
    assert admitted() == [holder]
    assert held.count() == 4


def test_a_retry_and_a_new_task_share_a_key_without_blocking_others(ledger):
    calls = [("key", "flaky"), ("key", "new"), ("other", "behind")]
    enqueue_many(serial_flaky.prepare(*call) for call in calls)
    run_tasks()
    assert [entry.label for entry in ledger.entries(key="key")] == ["flaky", "flaky", "new"]
    assert statuses() == {"succeeded": 3}


def test_a_rate_holds_for_each_key_until_its_period_has_passed():
    enqueue_many(two_an_hour.prepare(key) for key in "aaaaab")
    run_tasks()
    assert statuses() == {"succeeded": 3, "waiting": 3}

    for minutes_ago, succeeded in [(59, 3), (61, 5)]:
        LimitStart.objects.update(at=Now(-60.0 * minutes_ago))
        assert AdmissionRequest.objects.update(due_at=Now()) == 1
        run_tasks()
        assert statuses()["succeeded"] == succeeded


def test_a_task_that_is_handed_back_unbegun_spends_none_of_the_rate():
    enqueue_many(two_an_hour.prepare("key") for _ in range(3))
    admitted()
    first, second = claim.claim(claim.Request(queue_name="default", limit=9, choose=list)).attempts
    first.outcome = SUCCEEDED
    complete.record([first, second])

    run_tasks()
    assert statuses() == {"succeeded": 2, "waiting": 1}


def test_a_changed_limit_reaches_the_tasks_of_every_key(monkeypatch):
    enqueue_many(serial.prepare(key) for key in "aaabbb")
    assert len(admitted()) == 2
    monkeypatch.setitem(serial.definition.declared, "concurrency", 2)
    serial.using().enqueue("a")
    assert len(admitted()) == 4


@pytest.mark.parametrize(
    "task",
    [holds.two_at_a_time, pytest.param(holds.two_at_a_time_async, marks=pytest.mark.once)],
    ids=repr,
)
def test_concurrency_holds_across_workers(start_worker, ledger, task):
    enqueue_many(task.prepare(key, label) for label in range(20) for key in "ab")
    start_worker("--processes", 2)
    start_worker()
    wait_until_all_succeeded()

    for key in "ab":
        steps = (1 if entry.event == "start" else -1 for entry in ledger.entries(key=key))
        assert max(accumulate(steps)) == 2
        assert ledger.count("start", key=key) == 20


def test_a_rate_holds_across_workers_in_every_window(start_worker, ledger):
    enqueue_many(holds.ten_a_second.prepare(label) for label in range(25))
    start_worker("--processes", 2)
    wait_until_all_succeeded()

    times = sorted(entry.time for entry in ledger.entries("start"))
    assert len(times) == 25
    assert min(later - earlier for earlier, later in zip(times, times[10:], strict=False)) >= 1


def test_a_full_key_does_not_block_other_work(start_worker, ledger):
    enqueue_many(serial.prepare("full", label, "go") for label in range(300))
    start_worker("--threads", 2)
    ledger.wait_for("start")

    assert serial.enqueue("other").join(DEADLINE).status == "succeeded"
    assert give.enqueue(1).join(DEADLINE).status == "succeeded"
    assert ledger.count("start", key="full") == 1
    ledger.record("go")


def test_a_kill_on_the_last_attempt_frees_the_slot(start_worker, ledger):
    doomed, following = serial_once.enqueue("never"), serial_once.enqueue()
    start_worker()
    os.kill(ledger.wait_for("start")[0].pid, SIGKILL)
    assert [following.join(DEADLINE).status, doomed.join(0).status] == ["succeeded", "failed"]


def test_callers_racing_on_fresh_keys_see_no_deadlock_and_the_limit_holds():
    def call(number, line_up):
        for key in range(100):
            line_up()
            with transaction.atomic():
                serial.enqueue(key)
            if key % 10 == 0:
                admission.admit()

    race(3, call)
    assert sorted(task.args[0] for task in admitted()) == list(range(100))
    assert Task.objects.count() == 300


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_a_held_task_that_is_locked_is_admitted_later_and_keeps_its_turn():
    first, _ = serial.enqueue("key"), serial.enqueue("key")
    with uncommitted(lambda: Task.objects.select_for_update().get(pk=first.pk)):
        admission.admit()
    assert wait_until(admitted) == [first]


@pytest.mark.once
@pytest.mark.parametrize(
    ("rate", "parsed"),
    [
        ("100/m", (100, 60)),
        (" 5 per 15 Minutes", (5, 900)),
        ("1/H", (1, 3600)),
        ("2/day", (2, 86400)),
    ],
)
def test_a_rate_is_read_as_people_write_it(rate, parsed):
    def call():
        pass

    task = background_task(call, name=f"rated {rate}", rate=rate)
    assert task.prepare().options.rate == parsed


@pytest.mark.once
@pytest.mark.parametrize(
    "options",
    [{"rate": rate} for rate in ["0/s", "1/0s", "-1/s", "1.5/s", "10", 10, "10/ms", "1/month", ""]]
    + [{"concurrency": count} for count in [0, -1, 1.5, "2", True]]
    + [{"limit_key": "no limit"}],
    ids=str,
)
def test_a_bad_limit_is_refused_at_import(options):
    def call():
        pass

    with pytest.raises(InvalidOption, match=next(iter(options))):
        background_task(call, **options)
