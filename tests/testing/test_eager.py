from io import StringIO

import django
import pytest
from django.core.management import call_command
from django.db import transaction
from django.test import override_settings

from django_bgtasks import background_task, current_task, enqueue_many
from django_bgtasks.exceptions import Unstorable
from django_bgtasks.models import Task
from tests.testapp.models import Note
from tests.testapp.tasks.basics import awrite_note, echo, write_note

if django.VERSION >= (6,):
    from tests.backend import django_tasks


@pytest.fixture(
    autouse=True,
    params=[
        pytest.param("in a transaction", marks=pytest.mark.django_db),
        pytest.param("in autocommit", marks=pytest.mark.django_db(transaction=True)),
    ],
)
def eager(settings):
    settings.BGTASKS = {"EAGER": True}


def notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


def test_enqueue_returns_the_ended_task_by_way_of_the_real_encoding():
    task = echo.using(run_after=3600, unique=True).enqueue((1, {2}))

    assert (task.status, task.result, task.attempts) == ("succeeded", (1, {2}), 1)
    assert task.join(timeout=0) == task
    assert echo.using(unique=True).enqueue((1, {2})) != task
    assert echo.using(depends_on=[task]).enqueue(2).result == 2
    with pytest.raises(Unstorable):
        echo.enqueue(object())


def test_tasks_from_before_are_left_waiting():
    with override_settings(BGTASKS={}):
        older = write_note.enqueue("older")

    enqueue_many([write_note.prepare("sync"), awrite_note.prepare("async")])

    older.refresh_from_db()
    assert (older.status, notes()) == ("ready", ["sync", "async"])


def test_a_failure_uses_its_retries_and_its_hook_and_is_not_raised():
    @background_task
    def mourn(task):
        Note.objects.create(text=task.error.type.rpartition(".")[2])

    @background_task(retries=2, backoff=3600, on_failure=mourn)
    def collide():
        Note.objects.create(pk=note.pk)

    with transaction.atomic():
        note = Note.objects.create(text="first")
        task = collide.enqueue()

    assert (task.status, task.attempts, notes()) == ("failed", 3, ["first", "IntegrityError"])


def test_a_rollback_undoes_the_task_and_what_it_wrote():
    with transaction.atomic():
        write_note.enqueue("undone")
        assert notes() == ["undone"]
        transaction.set_rollback(True)

    assert (notes(), Task.objects.count()) == ([], 0)


def test_a_task_gets_the_ended_tasks_that_it_enqueues():
    @background_task
    async def inner():
        await awrite_note.aenqueue("async")
        return (await echo.aenqueue(7)).result

    @background_task(atomic=True)
    def outer():
        write_note.using(depends_on=[current_task().id]).enqueue("after")
        return inner.enqueue().result

    assert outer.enqueue().result == 7
    assert notes() == ["async", "after"]


def test_a_task_may_enqueue_itself_deeper_than_the_stack():
    @background_task(concurrency=1, rate="1/h")
    def limited(left):
        if left:
            limited.enqueue(left - 1)

    @background_task
    def plain(left):
        if left:
            plain.enqueue(left - 1)

    limited.enqueue(2)
    plain.enqueue(80)

    assert list(Task.objects.values_list("status", flat=True)) == ["succeeded"] * 84


@pytest.mark.once
@pytest.mark.skipif(django.VERSION < (6,), reason="`django.tasks` needs Django 6.")
def test_djangos_own_tasks_are_eager_too():
    assert django_tasks.echo.enqueue(4).return_value == 4


@pytest.mark.once
def test_only_the_deploy_check_flags_it():
    def check(*flags):
        call_command("check", "--tag", "bgtasks", *flags, stdout=(out := StringIO()), stderr=out)
        return out.getvalue()

    assert "bgtasks.W002" in check("--deploy")
    assert "bgtasks.W002" not in check()
    with override_settings(BGTASKS={}):
        assert "bgtasks.W002" not in check("--deploy")
