import os
from datetime import timedelta
from signal import SIGKILL

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction

from django_bgtasks import background_task, codec, enqueue_many
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.store import claim
from django_bgtasks.testing import run_tasks
from tests.callers import race, uncommitted
from tests.testapp.models import Book, Note
from tests.testapp.tasks.holds import fail_until_fixed, give, refresh, serial, sync_order
from tests.waiting import DEADLINE

pytestmark = pytest.mark.django_db(transaction=True)


def test_equal_calls_share_a_task_however_they_are_written():
    first = refresh.enqueue({"a": 1, "b": {2, 3}})
    same = {"b": {3, 2}, "a": 1}

    assert refresh.enqueue(key=same, flavour="plain") == first
    assert async_to_sync(refresh.aenqueue)(same) == first
    assert enqueue_many([refresh.prepare(same, "plain")]) == [first.pk]
    assert Task.objects.count() == 1


def test_calls_that_differ_at_all_do_not():
    calls = [refresh.prepare(key) for key in ["a", "A", "a ", "á", 1, "1", None, "\0"]]
    calls += [refresh.prepare("a", "spicy"), give.using(unique=True).prepare("a")]
    calls += [refresh.using(unique=False).prepare("a")]
    assert len(set(enqueue_many(calls))) == len(calls)


def test_a_template_picks_what_counts_and_the_first_arguments_stay():
    first = sync_order.enqueue(7, "created")
    assert sync_order.enqueue("7", reason="paid").args == (7, "created")
    assert sync_order.enqueue(8) != first


def test_fields_with_nothing_between_them_stay_apart():
    joined = sync_order.using(unique="{order_id}{reason}")
    assert joined.enqueue(1, "23") == joined.enqueue(1, "23") != joined.enqueue(12, "3")


def test_rows_that_print_alike_are_different_keys():
    one, other = (Book.objects.create(title="same") for _ in range(2))
    assert sync_order.enqueue(one) == sync_order.enqueue(Book.objects.get(pk=one.pk))
    assert sync_order.enqueue(one) != sync_order.enqueue(other)


class Account:
    def __init__(self, number):
        self.number = number

    def __str__(self):
        return "an account"


def test_a_registered_type_is_a_key_by_what_is_stored_of_it():
    codec.register_type(Account, lambda account: account.number, Account)
    first, again, other = (sync_order.enqueue(Account(number)) for number in (1, 1, 2))
    assert first == again != other


def test_a_burst_coalesces_at_the_earliest_start():
    first = refresh.using(run_after=600).enqueue(1)
    assert refresh.using(run_after=900).enqueue(1).run_after == first.run_after
    sooner = refresh.using(run_after=60).enqueue(1)
    assert sooner.run_after < first.run_after - timedelta(seconds=400)

    refresh.enqueue(1)
    run_tasks()
    assert Task.objects.get().status == "succeeded"


def test_a_batch_gives_each_call_its_task_in_order():
    waiting = refresh.enqueue("b")
    calls = [refresh.prepare("c"), give.prepare(0), refresh.prepare("b"), refresh.prepare("c")]
    ids = enqueue_many(calls)

    assert (ids[2], ids[3]) == (waiting.pk, ids[0])
    assert [Task.objects.get(pk=pk).args for pk in ids] == [("c",), (0,), ("b",), ("c",)]


def test_a_task_held_by_a_limit_is_still_the_duplicate(ledger):
    held = serial.using(unique=True)
    assert held.enqueue("key") == held.enqueue("key")
    run_tasks()
    assert ledger.count("start") == 1


@pytest.mark.parametrize("end", [Task.cancel, lambda task: run_tasks()], ids=["cancel", "fail"])
def test_an_operators_retry_runs_beside_a_newer_duplicate(end):
    unique = fail_until_fixed.using(unique=True)
    end(old := unique.enqueue())
    new = unique.enqueue()
    Note.objects.create(text="fixed")

    assert old.retry()
    assert unique.enqueue() == new != old
    run_tasks()
    assert [old.join(0).status, new.join(0).status] == ["succeeded"] * 2


def test_a_duplicate_that_has_expired_does_not_swallow_the_new_call():
    enqueue_many(refresh.using(expires=0).prepare(key) for key in range(4))
    later = [{}, {"expires": 60}, {"expires": 90}, {"expires": 0}]
    ids = enqueue_many(refresh.using(**options).prepare(key) for key, options in enumerate(later))
    run_tasks()
    assert [Task.objects.get(pk=pk).status for pk in ids] == [*["succeeded"] * 3, "cancelled"]


def test_a_crashed_task_is_recovered_beside_its_newer_duplicate(start_worker, ledger):
    old = sync_order.enqueue(7, "old", "go")
    start_worker()
    [start] = ledger.wait_for("start")
    new = sync_order.using(run_after=600).enqueue(7, "new")
    os.kill(start.pid, SIGKILL)
    ledger.wait_for("start", 2, label="old")
    ledger.record("go")
    new.run_now()

    assert new != old
    assert [old.join(DEADLINE).status, new.join(DEADLINE).status] == ["succeeded"] * 2


def test_twenty_racing_callers_get_one_task_and_keep_their_transactions():
    def call(number, line_up):
        ids = []
        for key in range(3):
            line_up()
            with transaction.atomic():
                ids.append(refresh.enqueue(key).pk)
                Note.objects.create(text=str(number))
        return tuple(ids)

    assert len(set(race(20, call))) == 1
    assert (Task.objects.count(), Note.objects.count()) == (3, 60)


# InnoDB may end one of several waiters as a deadlock when the first rolls back.
@pytest.mark.only_on("sqlite", "postgres")
def test_racing_callers_are_served_when_others_roll_back():
    def call(number, line_up):
        for key in range(5):
            line_up()
            with transaction.atomic():
                refresh.enqueue(key)
                transaction.set_rollback(number != 0)

    race(6, call)
    assert Task.objects.count() == 5


def test_batches_with_keys_in_opposite_orders_do_not_deadlock():
    def call(number, line_up):
        line_up()
        with transaction.atomic():
            keys = sorted(range(300), reverse=bool(number % 2))
            return sorted(enqueue_many(refresh.prepare(key) for key in keys))

    first, *others = race(4, call)
    assert others == [first] * 3


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_a_duplicate_does_not_start_before_its_second_caller_commits(start_worker):
    task = refresh.enqueue(1)
    with uncommitted(lambda: refresh.enqueue(1)) as duplicate:
        start_worker()
        assert give.enqueue("behind it").join(DEADLINE).status == "succeeded"
        assert Task.objects.get(pk=duplicate.pk).attempts == 0
    assert task.join(DEADLINE).status == "succeeded"


@pytest.mark.parametrize("option", ["unique", "limit_key"])
@pytest.mark.parametrize(
    "template", ["{order}", "{order_id", "{}", "{0}", "{order_id.__class__}", "{order_id!x}", 7]
)
def test_a_bad_template_is_refused_at_import(option, template):
    def pay(order_id):
        pass

    with pytest.raises(InvalidOption, match=option):
        background_task(pay, concurrency=1, **{option: template})


def test_arguments_that_cannot_fill_the_template_are_refused_at_enqueue():
    with pytest.raises(InvalidOption, match="cannot fill unique"):
        refresh.using(unique="{key[id]}").enqueue({"pk": 1})


@pytest.mark.only_on("mariadb", "mysql")
def test_a_duplicate_that_is_newer_than_the_callers_snapshot_is_returned():
    with connection.cursor() as cursor:
        # Where this is on, as in MariaDB 11.8, the server refuses, just as PostgreSQL does.
        if cursor.execute("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):
            cursor.execute("SET SESSION innodb_snapshot_isolation = OFF")
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    with transaction.atomic():
        assert not Task.objects.exists()
        [duplicate] = race(1, lambda number, line_up: refresh.enqueue("key"))

        assert refresh.enqueue("key") == duplicate


@pytest.mark.only_on("mariadb", "mysql")
def test_a_task_whose_key_is_locked_does_not_keep_a_small_claim_from_the_next():
    first, second = refresh.enqueue(1), give.enqueue(2)

    def lock_the_key_alone():
        sql = "SELECT id FROM bgtasks_task WHERE unique_key = %s LOCK IN SHARE MODE"
        connection.cursor().execute(sql, [first.unique_key])

    def claim_one():
        batch = claim.claim(claim.Request(queue_name="default", limit=1))
        return [attempt.id for attempt in batch.attempts]

    with uncommitted(lock_the_key_alone):
        assert claim_one() == [second.pk]
    assert claim_one() == [first.pk]


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_duplicate_is_returned_as_it_is_stored(settings, use_tz):
    settings.USE_TZ = use_tz
    refresh.using(run_after=600, expires=700, title="First").enqueue(1)
    task = refresh.using(run_after=60, expires=900).enqueue(1)

    stored = Task.objects.values().get()
    returned = {name: getattr(task, name) for name in stored}
    assert returned == stored
    assert list(map(type, returned.values())) == list(map(type, stored.values()))
    assert task.changes() == {}


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize("options", [{}, {"debounce": 60}], ids=["unique", "debounced"])
def test_racing_callers_need_no_retry_under_a_strict_default_isolation(options):
    def call(number, line_up):
        with connection.cursor() as cursor:
            cursor.execute("SET default_transaction_isolation = 'serializable'")
        ids = []
        for key in range(10):
            line_up()
            ids.append(refresh.using(**options).enqueue(key).pk)
        return tuple(ids)

    assert len(set(race(5, call))) == 1
    assert Task.objects.count() == 10
