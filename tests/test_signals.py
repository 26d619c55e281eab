from contextlib import suppress

import pytest
from django.db import transaction

from django_bgtasks import enqueue_many, signals
from django_bgtasks.testing import run_tasks
from tests.bodies import fresh
from tests.testapp.models import Note
from tests.testapp.tasks.basics import aecho, alenient, echo, lenient

pytestmark = [pytest.mark.django_db, pytest.mark.once]

OF_ATTEMPTS = ("task_started", "task_succeeded", "task_retrying", "task_failed")


@pytest.fixture
def listen():
    connected = []

    def listen(receiver, *names, **options):
        for name in names:
            getattr(signals, name).connect(receiver, **options)
            connected.append((name, receiver, options))

    yield listen
    for name, receiver, options in connected:
        getattr(signals, name).disconnect(receiver, **options)


@pytest.fixture
def heard(listen):
    events = []
    names = {getattr(signals, name): name for name in OF_ATTEMPTS}

    def receiver(signal, sender, task, **more):
        Note.objects.exists()
        events.append((names[signal], sender, task.id, task.attempt, more))

    listen(receiver, *OF_ATTEMPTS)
    return events


@pytest.mark.parametrize("function", [echo, aecho])
def test_a_success_is_announced_with_its_result(heard, function):
    task = function.enqueue(5)
    run_tasks()

    assert heard == [
        ("task_started", function, task.pk, 1, {}),
        ("task_succeeded", function, task.pk, 1, {"result": 5}),
    ]


@pytest.mark.parametrize("function", [lenient, alenient])
def test_only_the_last_failure_is_final(heard, function):
    function.using(retries=1).enqueue("retry in 5")
    run_tasks(delayed=True)

    assert [(name, attempt, more.get("delay")) for name, _, _, attempt, more in heard] == [
        ("task_started", 1, None),
        ("task_retrying", 1, 5),
        ("task_started", 2, None),
        ("task_failed", 2, None),
    ]
    assert heard[-1][-1]["error"].delay == 5


def test_a_receiver_can_choose_one_task(listen):
    ids = []
    listen(lambda task, **_: ids.append(task.id), "task_started", sender=aecho)
    echo.enqueue()
    task = aecho.using(priority=3).enqueue()
    run_tasks()

    assert ids == [task.pk]


def test_a_broken_receiver_changes_nothing(listen):
    listen(lambda **_: 1 / 0, *OF_ATTEMPTS)
    tasks = [echo.enqueue(), aecho.enqueue(), lenient.enqueue("error")]
    run_tasks()

    assert [fresh(task).status for task in tasks] == ["succeeded", "succeeded", "scheduled"]


@pytest.mark.django_db(transaction=True)
def test_only_committed_tasks_are_announced(listen):
    batches = []
    listen(lambda task_ids, **_: batches.append(task_ids), "task_enqueued")
    with transaction.atomic():
        ids = enqueue_many([echo.prepare(), echo.prepare()])
        with suppress(KeyError), transaction.atomic():
            echo.enqueue()
            raise KeyError
        assert batches == []
    single = echo.enqueue()

    assert batches == [ids, [single.pk]]
