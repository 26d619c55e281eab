from datetime import UTC, datetime, timedelta
from threading import Event

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.db import transaction

from django_bgtasks import background_task, enqueue_many
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Schedule, Task
from django_bgtasks.testing import run_tasks
from tests.callers import race, uncommitted
from tests.testapp.tasks.debounced import publish, recount, save_draft
from tests.testapp.tasks.holds import give
from tests.waiting import DEADLINE

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("ledger")]

START = datetime(2031, 5, 6, 12, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def in_a_transaction(task, *args):
    with transaction.atomic():
        return task.enqueue(*args)


@pytest.fixture
def clock():
    with time_machine.travel(START, tick=False) as traveller:
        yield traveller


@pytest.fixture(
    params=[
        pytest.param(lambda task, *args: task.enqueue(*args), id="alone"),
        pytest.param(in_a_transaction, id="atomic"),
        pytest.param(lambda task, *args: async_to_sync(task.aenqueue)(*args), id="async"),
        pytest.param(
            lambda task, *args: Task.objects.get(pk__in=enqueue_many([task.prepare(*args)])),
            id="many",
        ),
    ]
)
def enqueue(request):
    return request.param


def results():
    return [task.result for task in Task.objects.order_by("pk")]


def test_a_burst_runs_once_after_its_last_call_with_that_calls_arguments(clock, enqueue):
    for seconds in (0, 200, 400):
        clock.move_to(at(seconds))
        task = enqueue(save_draft, 1, f"at {seconds}")
        assert (task.args, task.run_after) == ((1, f"at {seconds}"), at(seconds + 300))
        assert run_tasks() == 0

    clock.move_to(at(699))
    assert run_tasks() == 0
    clock.move_to(at(700))
    assert run_tasks() == 1
    assert results() == ["at 400"]


def test_debounce_max_ends_a_burst_and_the_next_call_begins_another(clock, enqueue):
    capped, starts = save_draft.using(debounce_max=500), []
    for seconds in (0, 100, 300, 499, 501, 600):
        clock.move_to(at(seconds))
        starts.append(enqueue(capped, 1, f"at {seconds}").run_after)

    assert starts == [at(300), at(400), at(500), at(500), at(801), at(900)]
    assert run_tasks() == 1
    assert run_tasks(delayed=True) == 1
    assert results() == ["at 499", "at 600"]


def test_the_task_takes_the_last_calls_options_and_the_latest_expiry(clock, enqueue):
    first = enqueue(save_draft.using(title="First", ref="a", priority=5, expires=900), 1)
    options = {"queue_name": "mail", "ref": "b", "debounce": 10, "expires": 20, "retries": 0}
    last = enqueue(save_draft.using(**options), 1)

    assert last == first
    assert (last.title, last.ref, last.priority, last.queue_name) == (None, "b", 0, "mail")
    assert (last.created_at, last.run_after, last.expires_at) == (START, at(10), at(900))
    stored = Task.objects.values().get()
    assert {name: getattr(last, name) for name in stored} == stored


def test_a_task_that_is_due_but_unclaimed_is_put_off_again(clock, enqueue):
    first = save_draft.enqueue(1, "old")
    first.run_now()
    last = enqueue(save_draft, 1, "new")

    assert (last, last.status, last.run_after) == (first, "scheduled", at(300))
    assert run_tasks() == 0


def test_a_task_that_is_put_off_gives_up_its_slot_and_takes_its_new_limit_key(enqueue):
    first, second = (publish.using(queue_name="idle").enqueue(key, "a") for key in (1, 2))
    Task.objects.all().run_now()
    run_tasks(queues="default")
    first.refresh_from_db()
    assert first.status == "ready"

    assert enqueue(publish, 1, "b").limit_key.endswith(" b")
    assert run_tasks() == 1
    assert second.join(0).result == "a"
    assert run_tasks(delayed=True) == 1
    assert first.join(0).result == "b"


def test_all_arguments_count_unless_unique_says_otherwise():
    assert recount.enqueue(1) == recount.enqueue(key=1) != recount.enqueue(2)
    anything = give.using(debounce=timedelta(minutes=1))
    assert anything.enqueue(1) == anything.enqueue(1) != anything.enqueue(2)


@pytest.mark.parametrize("off", [{"debounce": False}, {"unique": False}])
def test_a_call_that_is_not_debounced_runs_at_once_and_leaves_the_burst_alone(off):
    save_draft.enqueue(1, "before")
    save_draft.using(**off).enqueue(1, "now")
    save_draft.enqueue(1, "after")

    assert run_tasks() == 1
    assert run_tasks(delayed=True) == 1
    assert results() == ["after", "now"]


def test_in_a_batch_the_last_call_of_each_key_counts():
    waiting = save_draft.enqueue("b", "old")
    calls = [save_draft.prepare(key, text) for key, text in ["a1", "b2", "a3", "c4", "b5"]]
    ids = enqueue_many([*calls, give.prepare("plain")])

    assert (ids[0], ids[1], ids[4]) == (ids[2], waiting.pk, waiting.pk)
    run_tasks(delayed=True)
    assert [Task.objects.get(pk=pk).result for pk in ids] == [*"35345", "plain"]


def test_a_call_that_is_rolled_back_changes_nothing(clock):
    capped = save_draft.using(debounce_max=500)
    capped.enqueue(1, "kept")
    before = Task.objects.values().get()
    for seconds in (100, 600):
        clock.move_to(at(seconds))
        with transaction.atomic():
            capped.enqueue(1, "undone")
            transaction.set_rollback(True)
        assert Task.objects.values().get() == before


def test_a_schedule_that_ticks_more_often_than_the_wait_still_runs(clock):
    schedule = Schedule.objects.create(name="recount", task_name=recount.name, args=[1], every=100)
    for seconds in range(100, 501, 100):
        clock.move_to(at(seconds))
        schedule.run_now()
        run_tasks()
    assert Task.objects.filter(status="succeeded").count() == 1


def test_a_call_that_comes_once_the_task_has_begun_gets_a_run_of_its_own(start_worker, ledger):
    soon = save_draft.using(debounce=0.01)
    first = soon.enqueue(1, "old", "go")
    start_worker()
    ledger.wait_for("start")
    second = soon.enqueue(1, "new")

    assert second.join(DEADLINE).result == "new"
    ledger.record("go")
    assert first.join(DEADLINE).result == "old"


@pytest.mark.only_on("postgres", "mariadb", "mysql")
@pytest.mark.parametrize(("roll_back", "text"), [(False, "new"), (True, "old")])
def test_the_task_waits_for_the_transaction_of_a_later_call(start_worker, roll_back, text):
    soon = save_draft.using(debounce=0.01)
    task = soon.enqueue(1, "old")
    with uncommitted(lambda: soon.enqueue(1, "new"), roll_back=roll_back):
        start_worker()
        assert give.using(run_after=0.05).enqueue(0).join(DEADLINE).status == "succeeded"
        assert Task.objects.get(pk=task.pk).attempts == 0
    assert task.join(DEADLINE).result == text


def test_calls_that_race_with_claims_each_have_a_run_after_them(start_worker):
    start_worker()
    give.enqueue(0).join(DEADLINE)
    soon = save_draft.using(debounce=0.002)

    def call(key, line_up):
        return {soon.enqueue(key, number).pk: number for number in range(100)}

    for last_call_of_task in race(3, call):
        for pk, number in last_call_of_task.items():
            assert Task.objects.get(pk=pk).join(DEADLINE).result == number


def test_callers_that_never_pause_cannot_keep_the_task_from_running(start_worker, ledger):
    start_worker()
    capped, has_run = save_draft.using(debounce=0.3, debounce_max=0.5), Event()

    def call(number, line_up):
        try:
            while number and not has_run.is_set():
                capped.enqueue(1, number)
            return number or ledger.wait_for("start")
        finally:
            has_run.set()

    [start, *_], *_ = race(3, call)
    assert start.text in (1, 2)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"debounce": 0}, "more than 0"),
        ({"debounce": "30"}, "number of seconds"),
        ({"debounce_max": 60}, "needs `debounce`"),
        ({"debounce": 30, "debounce_max": 10}, "less than debounce"),
        ({"debounce": 30, "unique": False}, "needs `unique`"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    def count(key):
        pass

    with pytest.raises(InvalidOption, match=message):
        background_task(count, **options)
    with pytest.raises(InvalidOption, match=message):
        give.using(**options)


@pytest.mark.once
@pytest.mark.parametrize("options", [{"run_after": 60}, {"depends_on": [1]}, {"expires": 300}])
def test_a_wait_or_an_expiry_that_debouncing_would_undo_is_refused(options):
    with pytest.raises(InvalidOption, match="debounce"):
        recount.using(**options)
    assert recount.using(**options, debounce=False).prepare(1)
