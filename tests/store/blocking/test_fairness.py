import os
from collections import Counter
from signal import SIGKILL

import pytest
from django.db import connection, transaction

from django_bgtasks import background_task, enqueue_many, pause_queue, resume_queue
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import LastTurn, Task, Turn
from django_bgtasks.store import claim
from django_bgtasks.store.blocking import admission, turns
from django_bgtasks.testing import run_tasks
from tests.callers import race, uncommitted
from tests.testapp.tasks import fair
from tests.testapp.tasks.fair import serve
from tests.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.django_db(transaction=True)
keyless = serve.using(fair_key=False)
with_row_locks = pytest.mark.only_on("postgres", "mariadb", "mysql")


def enqueue(task, customers):
    return enqueue_many(task.prepare(customer, label) for label, customer in enumerate(customers))


def served(ledger):
    return "".join(entry.customer for entry in ledger.entries("start"))


def claimed(limit):
    attempts = claim.claim(claim.Request(queue_name="default", limit=limit, choose=list)).attempts
    tasks = Task.objects.in_bulk([attempt.id for attempt in attempts])
    return [tasks[attempt.id] for attempt in attempts]


def customers_of(tasks):
    return "".join(task.args[0] for task in tasks)


@pytest.mark.parametrize("task", [serve, fair.serve_async, fair.serve_alone], ids=repr)
def test_keys_take_turns_and_each_keeps_its_order(ledger, task):
    enqueue(task, "aaaaabbb")
    run_tasks()
    assert served(ledger) == "abababaa"
    assert [entry.label for entry in ledger.entries()] == [0, 5, 1, 6, 2, 7, 3, 4]
    assert not Turn.objects.exists()


@pytest.mark.parametrize("task", [serve, fair.serve_alone], ids=repr)
@pytest.mark.parametrize(("first", "expected"), [("a", "a-a-aa"), ("-", "-a-a--")])
def test_tasks_without_a_key_are_one_more_key(ledger, task, first, expected):
    tasks = {"a": task, "-": task.using(fair_key=False)}
    enqueue(tasks.pop(first), first * 4)
    [(second, task)] = tasks.items()
    enqueue(task, second * 2)
    run_tasks()
    assert served(ledger) == expected


@pytest.mark.parametrize("task", [serve, fair.serve_alone], ids=repr)
def test_priority_comes_before_turns(ledger, task):
    enqueue(task.using(priority=-100), "xxy")
    enqueue(task, "aab")
    enqueue(task.using(priority=1, fair_key=False), "--")
    enqueue(task.using(priority=100), "!")
    enqueue(task.using(priority=-1, fair_key=False), "_")
    run_tasks()
    assert served(ledger) == "!--aba_xyx"


def test_one_claim_goes_through_priorities_and_past_keys_that_run_out():
    enqueue(serve, "aaaab")
    enqueue(keyless.using(priority=1), "-")
    enqueue(serve.using(priority=-1), "xxy")
    assert customers_of(claimed(8)) == "-abaaaxy"


def test_a_late_key_gets_its_share_and_no_more():
    enqueue(serve, "a" * 50)
    claimed(30)
    enqueue(serve, "b" * 50)
    assert customers_of(claimed(3) + claimed(1) + claimed(6)) == "ba" * 5


def test_each_of_many_keys_has_a_turn_before_any_has_two():
    enqueue(serve, [key for key in range(1500) for _ in range(2)])
    first_round = claimed(700) + claimed(700) + claimed(100)
    assert sorted(task.args[0] for task in first_round) == list(range(1500))
    assert len(claimed(2000)) == 1500


def test_keys_that_differ_at_all_have_their_own_turns():
    keys = ["a", "A", "a ", "á", "", "\0", "\ud800", "😀", "x" * 999, "x" * 1000, None]
    enqueue(serve, [key for key in keys for _ in range(2)])
    assert Counter(task.args[0] for task in claimed(len(keys))) == Counter(keys)


def test_using_gives_any_task_a_key(ledger):
    enqueue(keyless.using(fair_key="{label}"), "aa")
    assert list(Task.objects.order_by("pk").values_list("fair_key", flat=True)) == ["0", "1"]


def test_a_retry_waits_for_the_next_turn_of_its_key(ledger):
    serve.enqueue("a", "flaky")
    enqueue(serve, "abb")
    run_tasks()
    assert served(ledger) == "ababa"
    assert [entry.label for entry in ledger.entries(customer="a")] == ["flaky", "flaky", 0]


@pytest.mark.parametrize("way", ["delay", "parent", "retry", "unique"])
def test_every_way_to_become_ready_brings_a_turn(ledger, way):
    enqueue(serve.using(queue_name="paused"), "aaaa")
    pause_queue("paused")
    options = {
        "delay": {"run_after": 60},
        "parent": {"depends_on": keyless.enqueue("p")},
        "unique": {"unique": True},
    }
    task = serve.using(queue_name="paused", **options.get(way, {})).enqueue("b")
    if way == "retry":
        task.cancel()
        task.retry()
    run_tasks(delayed=True)
    task.run_now()
    resume_queue("paused")
    run_tasks()
    assert served(ledger) == "pabaaa"


@pytest.mark.parametrize("change", [{"queue_name": "other"}, {"priority": 5}], ids=str)
def test_a_task_that_is_moved_takes_turns_in_its_new_place(ledger, change):
    enqueue(serve.using(**change), "aaa")
    Task.objects.filter(pk__in=enqueue(serve, "bbbc")).update(**change)
    run_tasks()
    assert sorted(served(ledger)[:3]) == ["a", "b", "c"]


def test_a_rate_is_shared_out_in_turns(ledger):
    enqueue(fair.serve_rarely, "aaaaaabbb")
    run_tasks()
    assert served(ledger) == "abab"


def test_each_key_can_have_its_own_slots(ledger):
    enqueue(fair.serve_each_alone, "aaabbb")
    run_tasks()
    assert served(ledger) == "ababab"


def test_async_tasks_that_pass_busy_threads_cost_no_key_its_turn():
    def only_async(head):
        return [task for task in head if task.name == fair.serve_async.name][:1]

    enqueue(serve, "abc" * 4)
    enqueue(fair.serve_async, "xy" * 20)
    request = claim.Request(queue_name="default", limit=9, choose=only_async, only_async=True)
    passing, in_turns = [], []
    for _ in range(10):
        passing += [Task.objects.get(pk=each.id) for each in claim.claim(request).attempts]
        in_turns += claimed(1)
    assert sorted(customers_of(in_turns)) == sorted("abcxy" * 2)
    assert sorted(customers_of(passing)) == sorted("xy" * 5)


def test_tasks_that_end_unrun_leave_nothing_behind():
    cancelled, deleted, ran = (Task.objects.filter(pk=pk) for pk in enqueue(serve, "abc"))
    cancelled.cancel()
    deleted.delete()
    assert Turn.objects.count() == 1
    assert claimed(5) == [ran.get()]
    turns.forget_empty_lines()
    assert not Turn.objects.exists()
    assert not LastTurn.objects.exists()


def test_turns_that_an_older_worker_has_not_kept_are_put_right():
    ran, pruned, *retried = enqueue(serve, "aaaaab")
    Task.rows.filter(pk=ran).update(status="succeeded")
    Task.rows.filter(pk=pruned).delete()
    Turn.objects.filter(pk__in=retried).delete()
    assert customers_of(claimed(9)) in ("abaa", "baaa")
    assert not Turn.objects.exists()


@with_row_locks
def test_a_claim_passes_over_locked_tasks_and_they_keep_their_place():
    *locked, free = enqueue(serve, "aaaaa")
    rows = Task.objects.select_for_update()
    with uncommitted(lambda: [rows.get(pk=pk) for pk in locked]):
        assert [task.pk for task in claimed(1)] == [free]
    assert [task.pk for task in claimed(9)] == locked


@with_row_locks
def test_an_open_transaction_holds_up_neither_callers_nor_claims_of_its_key():
    with uncommitted(lambda: enqueue(serve, "aa")):
        with transaction.atomic():
            task = serve.enqueue("a")
        assert claimed(9) == [task]
    assert len(claimed(9)) == 2


def test_racing_claims_take_each_task_once():
    ids = enqueue(serve, "a" * 150 + "b" * 40 + "cdefghijkl")

    def take(number, line_up):
        line_up()
        return [task.pk for tasks in iter(lambda: claimed(7), []) for task in tasks]

    assert sorted(pk for taken in race(3, take) for pk in taken) == ids


@pytest.mark.parametrize("backlog", [serve, keyless], ids=["fair", "keyless"])
def test_a_new_key_does_not_wait_for_a_backlog_that_has_every_thread(start_worker, ledger, backlog):
    enqueue_many(backlog.prepare("a", label, "go" if label < 3 else "end") for label in range(300))
    start_worker("--threads", 3)
    ledger.wait_for("start", 3)

    task = serve.enqueue("b")
    ledger.record("go")
    assert task.join(DEADLINE).status == "succeeded"
    ledger.record("end")


def test_fair_tasks_outlast_a_kill(start_worker, ledger):
    serve.enqueue("a", "killed", "go")
    enqueue(serve, "ab" * 20)
    enqueue(fair.serve_alone, "ab" * 5)
    start_worker("--processes", 2)
    os.kill(ledger.wait_for("start", label="killed")[0].pid, SIGKILL)
    ledger.record("go")
    wait_until(lambda: not Task.objects.exclude(status="succeeded").exists())
    assert not Turn.objects.exists()


@pytest.mark.once
def test_a_key_that_names_no_parameter_is_refused_at_import():
    def call(customer):
        pass

    with pytest.raises(InvalidOption, match="fair_key"):
        background_task(call, fair_key="{customer_id}")


@pytest.mark.only_on("postgres", "sqlite")
@pytest.mark.parametrize("task", [serve, fair.serve_alone.using(fair_key=False)], ids=repr)
def test_unique_calls_of_one_batch_keep_their_order(ledger, task):
    task = task.using(unique=True)
    waiting = task.enqueue("a", 0)
    ids = enqueue(task, "a" * 10)
    run_tasks()
    assert ids[0] == waiting.pk
    assert [entry.label for entry in ledger.entries()] == list(range(10))


@pytest.mark.only_on("postgres")
def test_batches_of_unique_calls_in_opposite_orders_meet_no_deadlock():
    calls = [serve.using(unique=True).prepare("a", label) for label in range(600)]

    def enqueue_all(number, line_up):
        line_up()
        return sorted(enqueue_many(calls[::-1] if number % 2 else calls))

    results = race(4, enqueue_all)
    assert results == [sorted(Task.objects.values_list("pk", flat=True))] * 4
    assert Turn.objects.count() == 600


@pytest.mark.only_on("postgres")
def test_admitting_many_keys_reads_few_rows_of_each_despite_stale_statistics():
    read = "SELECT idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'bgtasks_task'"
    enqueue(keyless, "a" * 2000)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE bgtasks_task")
        enqueue(fair.serve_each_alone, range(300))
        with transaction.atomic():
            cursor.execute(read)
            [before] = cursor.fetchone()
            assert admission.admit() == 300
            cursor.execute(read)
            assert cursor.fetchone()[0] - before < 30 * 300
