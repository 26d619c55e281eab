"""A task sleeps, or waits for a value, and then goes on as if it had never stopped."""

import asyncio
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.db import transaction

from django_bgtasks import Fail, background_task, current_task
from django_bgtasks.exceptions import Suspended, Unresumable, Unstorable
from django_bgtasks.models import Message, Task, Wait
from django_bgtasks.store import waits
from django_bgtasks.testing import run_tasks
from tests.bodies import BODIES, atomic, enqueue, fresh
from tests.context.scripts import Work, shelve
from tests.testapp.models import Book

pytestmark = pytest.mark.django_db

HOUR = 3600
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@background_task(concurrency=1)
def one_at_a_time(number):
    return BODIES[number]()


@pytest.fixture
def clock():
    with time_machine.travel(NOON, tick=False) as clock:
        yield clock


def state(task):
    """Run what is due. Return what the task then waits for, or else its status."""
    run_tasks()
    return fresh(task).waiting_for or task.status


def result(task):
    run_tasks(raise_failures=True)
    assert fresh(task).status == "succeeded"
    return task.result


def refusal(task):
    run_tasks(delayed=True)
    assert (fresh(task).status, task.error.type) == ("failed", "Unresumable")
    return task.error.message


def paid(timeout=None, **options):
    try:
        return current_task().wait_for("paid", timeout, **options)
    except TimeoutError:
        return "timed out"


def nap():
    current_task().sleep("nap", HOUR)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_order_is_fulfilled_with_each_step_done_once(clock, is_async):
    work = Work()

    def fulfil():
        task = current_task()
        task.step("reserve", work, "reserve")
        payment = task.wait_for("paid", timeout=timedelta(days=3))
        task.sleep("cooling off", timedelta(hours=1))
        return task.step("ship", work, payment)

    async def afulfil():
        task = current_task()
        await task.astep("reserve", work, "reserve")
        payment = await task.await_for("paid", timeout=timedelta(days=3))
        await task.asleep("cooling off", timedelta(hours=1))
        return await task.astep("ship", work, payment)

    task = enqueue(afulfil if is_async else fulfil, ref="order 7")
    other = enqueue(paid, ref="order 8")
    assert state(task) == "value"
    assert (task.status, task.wait.name) == ("waiting", "paid")
    assert task.wait.due_at == NOON + timedelta(days=3)

    order = Task.objects.for_ref("order 7")
    send = async_to_sync(order.asend) if is_async else order.send
    assert send("paid", {"amount": Decimal("5.10")}) == 1
    assert state(task) == "sleep"
    clock.shift(HOUR - 1)
    assert state(task) == "sleep"
    clock.shift(1)

    assert result(task) == {"amount": Decimal("5.10")}
    assert work == ["reserve", task.result]
    assert (task.attempts, task.failures, task.errors.count(), task.wait) == (3, 0, 0, None)
    assert (state(other), other.attempts) == ("value", 1)


def test_values_sent_early_are_kept_and_taken_in_order():
    task = enqueue(lambda: [paid(key=number) for number in range(3)])
    assert task.send("refunded", 0)
    assert task.send(" PAID ", 1)
    assert task.send("paid")
    assert state(task) == "value"

    task.send("paid", 3)

    assert result(task) == [1, None, 3]
    assert task.attempts == 2


def test_two_waits_that_see_the_same_value_at_once_each_get_their_own(monkeypatch):
    store_end, got = waits._store_end, []

    def overtaken(*args):
        monkeypatch.setattr(waits, "_store_end", store_end)
        got.append(in_top_scope.run(paid, key=2))
        return store_end(*args)

    def body():
        nonlocal in_top_scope
        in_top_scope = copy_context()
        got.append(paid(key=1))

    in_top_scope = None
    monkeypatch.setattr(waits, "_store_end", overtaken)
    task = enqueue(body)
    task.send("paid", "first")
    task.send("paid", "second")

    assert (state(task), got) == ("succeeded", ["first", "second"])


def test_a_value_of_another_name_wakes_nobody():
    waiter, sleeper = enqueue(paid), enqueue(nap)
    run_tasks()

    Task.objects.all().send("páid")
    Task.objects.all().send("nap")

    assert [(state(task), task.attempts) for task in (waiter, sleeper)] == [
        ("value", 1),
        ("sleep", 1),
    ]


@pytest.mark.parametrize("is_looked_at", [False, True])
def test_a_value_sent_while_the_attempt_is_ending_wakes_the_task(is_looked_at):
    def body():
        try:
            return paid()
        finally:
            if current_task().attempt == 1:
                task.send("paid", 5)
                if is_looked_at:
                    run_tasks(queues="another")

    task = enqueue(body)

    assert result(task) == 5


def test_a_sleep_that_ends_while_the_attempt_is_ending_wakes_the_task(clock):
    def body():
        try:
            nap()
        finally:
            clock.shift(HOUR)
            run_tasks(queues="another")

    assert state(enqueue(body)) == "succeeded"


def test_a_sleep_counts_from_its_call_however_late_it_is_stored(clock):
    def body():
        try:
            nap()
        finally:
            clock.shift(HOUR / 4)

    assert state(task := enqueue(body)) == "sleep"
    assert task.wait.due_at == NOON + timedelta(hours=1)


def test_a_first_attempt_goes_to_sleep_without_a_query_of_its_own(django_assert_num_queries):
    def body():
        with django_assert_num_queries(0), pytest.raises(Suspended):
            nap()
        checked.append(True)

    checked = []

    assert (state(enqueue(body)), checked) == ("sleep", [True])


@pytest.mark.parametrize("ends", ["later", "while the attempt is ending", "by wake"])
def test_the_end_of_a_sleep_gives_a_task_its_retries_back(clock, ends):
    def body():
        if current_task().attempt == 1:
            raise ValueError
        try:
            nap()
        finally:
            clock.shift(HOUR if ends == "while the attempt is ending" else 0)
        if current_task().attempt == 3:
            raise ValueError

    task = enqueue(body, retries=1)
    if ends == "by wake":
        run_tasks()
        clock.shift(HOUR / 2)
        assert state(task) == "sleep"
        task.wake()
    run_tasks(delayed=True)

    assert (fresh(task).status, task.attempts, Wait.objects.count()) == ("succeeded", 4, 0)


def test_each_of_many_sleepers_wakes_at_its_own_time(clock):
    tasks = [enqueue(partial(lambda n: current_task().sleep("nap", n), n)) for n in range(1, 31)]
    run_tasks()

    clock.shift(20)

    assert [state(task) for task in tasks] == ["succeeded"] * 20 + ["sleep"] * 10


def test_a_send_is_undone_with_its_transaction():
    task = enqueue(paid)
    with transaction.atomic():
        task.send("paid", 5)
        transaction.set_rollback(True)

    assert state(task) == "value"


@pytest.mark.parametrize("first", [5, "timed out"])
def test_what_an_attempt_has_seen_every_later_one_sees(clock, first):
    seen = []

    def body():
        seen.append(paid(HOUR))
        if len(seen) < 3:
            raise ConnectionError if len(seen) == 1 else Fail
        return paid(key="again")

    task = enqueue(body, retries=1)
    run_tasks()
    if first == 5:
        task.send("paid", 5)
    clock.shift(HOUR)
    assert state(task) == "scheduled"
    task.send("paid", 6)
    run_tasks(delayed=True)
    assert task.retry()

    assert result(task) == 6
    assert seen == [first] * 3


@pytest.mark.once
def test_a_wait_of_no_time_ends_in_the_same_attempt():
    def body():
        current_task().sleep("none", 0)
        current_task().sleep("past", datetime(2020, 1, 1, tzinfo=UTC))
        return [paid(0), paid(0, key=2)]

    task = enqueue(body)
    task.send("paid", 5)

    assert (result(task), task.attempts) == ([5, "timed out"], 1)


@pytest.mark.once
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_catching_the_suspension_does_not_get_a_task_past_it(caught):
    work = Work()

    def ends():
        with suppress(caught):
            nap()

    def goes_on():
        ends()
        current_task().step("ship", work, "ship")

    tasks = [enqueue(ends), enqueue(goes_on)]

    assert ([state(task) for task in tasks], work) == (["sleep", "sleep"], [])
    run_tasks(delayed=True)
    assert ([state(task) for task in tasks], work) == (["succeeded", "succeeded"], ["ship"])


@pytest.mark.once
@pytest.mark.parametrize("way", ["gather", "return_exceptions", "group"])
def test_coroutines_may_wait_side_by_side(way):
    async def body():
        waits = [current_task().await_for(name) for name in ("paid", "packed")]
        if way != "group":
            return await asyncio.gather(*waits, return_exceptions=way != "gather")
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(wait) for wait in waits]
        return [each.result() for each in running]

    task = enqueue(body)
    for name in ("packed", "paid"):
        assert state(task) == "value"
        task.send(name, name)

    assert result(task) == ["paid", "packed"]
    assert not task.errors.exists()


@pytest.mark.parametrize(
    "items", [Book.objects.values_list("title", flat=True), "abc"], ids=["rows", "text"]
)
def test_each_item_of_a_loop_has_its_own_sleeps_and_values(items):
    shelve("abc")
    work = Work()

    def body():
        task = current_task()
        for item in task.iterate(items):
            task.step("ask", work, item)
            value = task.wait_for("answer")
            task.sleep("pause", HOUR)
            work(value)

    task = enqueue(body)
    for answer in (1, 2, 3):
        assert state(task) == "value"
        task.send("answer", answer)
        run_tasks(delayed=True)

    assert (state(task), work) == ("succeeded", ["a", 1, "b", 2, "c", 3])
    assert not Wait.objects.exists()
    assert not Message.objects.exists()


def test_a_sleeper_holds_no_slot_and_waits_for_one_again():
    order = []

    def sleeper():
        nap()
        order.append("sleeper")

    def blocker():
        first.wake()
        run_tasks()
        order.append(fresh(first).waiting_for)

    first = enqueue(sleeper, one_at_a_time)
    enqueue(blocker, one_at_a_time)

    assert (state(first), order) == ("succeeded", ["limit", "sleeper"])


def test_only_wake_ends_a_sleep_and_only_that_one():
    def body():
        nap()
        current_task().sleep("second", HOUR)

    sleeper, waiter = enqueue(body), enqueue(paid)
    run_tasks()
    assert not sleeper.run_now()

    assert Task.objects.all().wake() == 1
    assert (state(sleeper), sleeper.wait.name, state(waiter)) == ("sleep", "second", "value")
    assert async_to_sync(sleeper.awake)()
    assert state(sleeper) == "succeeded"
    assert not sleeper.wake()


def test_a_retry_after_a_cancel_sleeps_for_the_rest_of_the_time(clock):
    task = enqueue(nap)
    run_tasks()
    assert task.cancel()
    assert (task.status, task.wait, task.send("paid")) == ("cancelled", None, False)

    clock.shift(HOUR / 2)
    task.retry()

    assert (state(task), task.wait.due_at) == ("sleep", NOON + timedelta(hours=1))
    clock.shift(HOUR / 2)
    assert state(task) == "succeeded"


@pytest.mark.once
def test_a_task_that_was_asked_to_stop_does_not_go_to_sleep():
    def body():
        task.cancel()
        nap()

    task = enqueue(body)

    assert state(task) == "cancelled"


def test_a_waiting_task_expires_and_its_dependants_wait_with_it(clock):
    task = enqueue(paid, expires=HOUR)
    dependant = enqueue(int, depends_on=task)
    assert (state(task), state(dependant)) == ("value", "tasks")

    clock.shift(HOUR + 1)

    assert (state(task), task.error.type) == ("cancelled", "TaskExpired")
    assert state(dependant) == "cancelled"


def test_waits_and_values_go_with_their_task():
    task = enqueue(paid)
    task.send("never asked for")
    run_tasks()

    task.delete()

    assert (Wait.objects.count(), Message.objects.count()) == (0, 0)


@pytest.mark.once
def test_a_task_with_new_arguments_starts_afresh():
    task = enqueue(paid)
    run_tasks()
    other = enqueue(lambda: "other")

    Task.objects.filter(pk=task.pk).update(payload=other.payload)

    assert result(task) == "other"


def test_skipping_delays_keeps_the_order_of_sleeps_and_timeouts():
    order = []
    enqueue(lambda: order.append(paid(3 * HOUR)))
    enqueue(lambda: order.append("delayed"), run_after=2 * HOUR)
    enqueue(lambda: order.append(nap() or "slept"))
    endless = enqueue(paid)

    run_tasks(delayed=True)

    assert (order, state(endless)) == (["slept", "delayed", "timed out"], "value")


@pytest.mark.once
def test_an_eager_task_skips_its_sleeps_and_goes_on_inside_send(settings):
    settings.BGTASKS = {"EAGER": True}

    task = enqueue(lambda: [nap(), paid(HOUR)])
    assert task.waiting_for == "value"
    task.send("paid", 5)

    assert fresh(task).result == [None, 5]


@pytest.mark.once
def test_what_could_not_resume_is_refused():
    def in_a_block():
        with transaction.atomic():
            nap()

    def in_twin_loops():
        for body in (int, nap):
            for _ in current_task().iterate("ab"):
                body()

    def over_changing_items():
        for _ in current_task().iterate([current_task().attempt]):
            nap()

    assert "atomic=True" in refusal(enqueue(nap, atomic))
    assert "atomic=True" in refusal(enqueue(paid, atomic))
    assert "after the block" in refusal(enqueue(in_a_block))
    assert "its own name" in refusal(enqueue(lambda: [nap(), nap()]))
    assert "key=" in refusal(enqueue(lambda: [paid(1), paid(1)]))
    assert "name=" in refusal(enqueue(in_twin_loops))
    assert "in a step" in refusal(enqueue(over_changing_items))


@pytest.mark.once
def test_bad_input_is_named():
    task = enqueue(paid)
    for call, error, words in [
        (lambda: task.send("  "), ValueError, "cannot be empty"),
        (lambda: task.send({"amount": 5}), TypeError, "name must be a string"),
        (lambda: task.send("paid", object()), Unstorable, "object"),
        (lambda: current_task().sleep(60, "nap"), TypeError, "name must be a string"),
        (lambda: current_task().sleep("nap", -1), ValueError, "between 0 seconds"),
        (lambda: paid("3 days"), TypeError, "timeout must be a number"),
        (lambda: paid(key=object()), TypeError, "key must be"),
        (paid, Unresumable, "plain call"),
    ]:
        with pytest.raises(error, match=words):
            call()
