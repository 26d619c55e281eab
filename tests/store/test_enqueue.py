from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.db.transaction import TransactionManagementError
from django.utils import timezone

from django_bgtasks import Priority, aenqueue_many, enqueue_many
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.testapp.models import Note
from tests.testapp.tasks.basics import aecho, echo, mark, write_note

pytestmark = pytest.mark.django_db


def stored(task):
    return {field.attname: getattr(task, field.attname) for field in Task._meta.concrete_fields}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"run_after": 60, "expires": timedelta(hours=1), "priority": Priority.HIGH},
        {"run_after": timezone.now() + timedelta(days=1), "retries": 9, "queue_name": "mail"},
        {"title": "100% 'done' 🎉", "description": "a\\b\n%s %(x)s", "ref": "order:7"},
    ],
)
def test_enqueue_returns_the_row_as_it_is_stored(options):
    # Several times, as the statement is built once and kept.
    for task in [echo.using(**options).enqueue(value="%s'\\") for _ in range(8)]:
        expected = stored(Task.objects.get(pk=task.pk))
        for name in ("run_after", "expires_at"):
            if expected[name]:
                assert abs(expected.pop(name) - getattr(task, name)) < timedelta(milliseconds=2)
        assert expected.items() <= stored(task).items()
        assert (task.args, task.kwargs) == ((), {"value": "%s'\\"})


@pytest.mark.parametrize("task", [echo, aecho])
def test_arguments_and_results_come_back_as_they_went_in(task):
    note = Note.objects.create(text="hello")
    value = (uuid4(), Decimal("1.10"), {1: b"\0"}, "\0 \n 🎉", 10**40, timezone.now(), note)
    enqueued = task.enqueue(value)

    run_tasks()

    assert enqueued.join().result == value
    assert enqueued.args == (value,)


def test_a_model_that_is_gone_fails_the_task_at_once():
    note = Note.objects.create(text="hello")
    task = echo.enqueue(note)
    note.delete()

    run_tasks()

    assert (task.join().status, task.attempts) == ("failed", 1)
    assert "no longer exists" in task.error.message


@pytest.mark.parametrize(
    ("enqueue", "message"),
    [
        (lambda: mark.enqueue("a", object()), "argument 'seconds'"),
        (lambda: mark.enqueue(label=[Note()]), "argument 'label'.*Save it first"),
        (lambda: mark.enqueue("x" * 2**20), "argument 'label'.*MAX_PAYLOAD"),
        (lambda: mark.enqueue(1, 2, 3), "does not fit .*too many"),
        (lambda: write_note.enqueue(), "missing a required argument: 'text'"),
        (lambda: write_note.enqueue(txt=""), "does not fit"),
        (lambda: mark.using(run_after="soon"), "run_after must be a datetime"),
        (lambda: mark.using(delay=5), "no option 'delay'"),
        (lambda: mark.using(title="a\0"), "NUL"),
        (lambda: enqueue_many([mark.prepare(), mark]), "prepare"),
    ],
)
def test_a_bad_call_is_refused_and_stores_nothing(enqueue, message):
    with pytest.raises(TypeError, match=message):
        enqueue()
    assert not Task.objects.exists()


def test_enqueue_many_returns_ids_in_order_across_chunks():
    ids = enqueue_many(echo.prepare(number) for number in range(5_200))

    tasks = Task.objects.in_bulk()
    assert [tasks[pk].args[0] for pk in ids] == list(range(5_200))
    assert enqueue_many([]) == []


def test_enqueue_many_keeps_each_calls_own_options():
    later = timezone.now() + timedelta(days=1)
    ids = enqueue_many(
        [
            echo.prepare("a\nb"),
            aecho.using(priority=7, title='"%s"', run_after=later).prepare(""),
            echo.using(queue_name="mail", expires=later, retries=0).prepare(None),
        ]
    )

    assert [
        (each.name, each.args, each.status, each.priority, each.title, each.expires_at)
        for each in Task.objects.filter(pk__in=ids).order_by("pk")
    ] == [
        (echo.name, ("a\nb",), "ready", 0, None, None),
        (aecho.name, ("",), "scheduled", 7, '"%s"', None),
        (echo.name, (None,), "ready", 0, None, later),
    ]


def test_enqueue_many_stores_large_arguments():
    ids = enqueue_many(echo.prepare("'é" * 300_000) for _ in range(25))

    assert Task.objects.get(pk=ids[-1]).args == ("'é" * 300_000,)


def test_enqueue_many_stores_all_or_none():
    with pytest.raises(TypeError):
        enqueue_many(echo.prepare(object() if number == 6_000 else 1) for number in range(7_000))

    assert not Task.objects.exists()


def test_async_code_enqueues_and_joins():
    async def calls():
        yield echo.prepare(2)

    task = async_to_sync(aecho.aenqueue)(1)
    [other] = async_to_sync(aenqueue_many)(calls())
    run_tasks()

    assert async_to_sync(task.ajoin)().result == 1
    assert Task.objects.get(pk=other).result == 2


def test_tasks_are_found_again_by_their_ref():
    note, other = Note.objects.create(), Note.objects.create()
    task = echo.using(ref=note).enqueue()
    named = echo.using(ref="Order").enqueue()

    assert list(Task.objects.for_ref(note)) == [task]
    assert list(Task.objects.for_ref("Order")) == [named]
    assert not Task.objects.for_ref(other)
    assert not Task.objects.for_ref("order")
    assert not Task.objects.for_ref("Order ")


def test_a_moment_in_the_past_means_now():
    past = timezone.now() - timedelta(days=1)

    assert {echo.using(run_after=each).enqueue().status for each in (past, -5, 0)} == {"ready"}


@pytest.mark.django_db(transaction=True)
def test_join_times_out_and_refuses_to_wait_in_a_transaction():
    task = echo.enqueue()

    with pytest.raises(TimeoutError, match="Is a worker running"):
        task.join(timeout=0.05)
    with transaction.atomic(), pytest.raises(TransactionManagementError, match="after the atomic"):
        task.join(timeout=5)


@pytest.mark.only_on("sqlite")
def test_a_sqlite_from_before_3_35_needs_no_returning_clause(monkeypatch):
    monkeypatch.setattr(connection.features, "can_return_columns_from_insert", False)
    echo.enqueue()
    task = echo.enqueue()

    assert stored(task) == stored(Task.objects.latest("id"))
