"""A dependant becomes ready together with its parent's success, with no housekeeping between."""

import random

import pytest

from django_bgtasks import enqueue_many
from django_bgtasks.models import Dependency, Task
from django_bgtasks.store import claim, complete
from django_bgtasks.store.attempt import SUCCEEDED
from django_bgtasks.store.blocking import dependencies
from django_bgtasks.testing import run_tasks
from tests.callers import uncommitted
from tests.testapp.tasks.holds import give, serial

pytestmark = pytest.mark.django_db(transaction=True)


def after(*parents, **options):
    return give.using(depends_on=parents, **options).enqueue(0)


def check_edges():
    while dependencies.check():
        pass


def succeed_all_ready():
    attempts = claim.claim(claim.Request(queue_name="default", limit=99, choose=list)).attempts
    for attempt in attempts:
        attempt.outcome = SUCCEEDED
    assert complete.record(attempts) == ([], [], [])
    return {attempt.id for attempt in attempts}


@pytest.fixture(autouse=True, params=["first", "later"])
def _workflow(request, monkeypatch):
    """A process takes a quicker way once it has seen a task of the same name have dependants."""
    monkeypatch.setattr(complete, "_parent_names", set())
    if request.param == "later":
        after(give.enqueue(0))
        run_tasks()


def test_each_layer_of_a_workflow_is_ready_as_the_one_before_is_recorded():
    layers = [[]]
    for width in (1, 1, 3, 2, 1, 1):
        layers.append(enqueue_many([give.using(depends_on=layers[-1]).prepare(0)] * width))
    check_edges()

    assert [succeed_all_ready() for _ in layers] == [*map(set, layers[1:]), set()]
    assert not Dependency.objects.exclude(state="met").exists()


def test_a_dependant_still_waits_for_its_other_parent_its_time_and_its_limit():
    parent, late = give.enqueue(0), give.using(run_after=60).enqueue(0)
    limited = serial.using(depends_on=parent).enqueue("key")
    tasks = [after(parent, late), after(parent, run_after=60), limited]
    check_edges()

    succeed_all_ready()
    check_edges()

    rows = Task.objects.values_list("status", "waiting_for")
    assert [rows.get(pk=task.pk) for task in tasks] == [
        ("waiting", "tasks"),
        ("scheduled", None),
        ("waiting", "limit"),
    ]


@pytest.mark.only_on("postgres", "mariadb", "mysql")
@pytest.mark.parametrize("model", [Task, Dependency])
def test_a_locked_dependant_holds_up_neither_its_parent_nor_its_sibling(model):
    parent = give.enqueue(0)
    locked, free = after(parent), after(parent)
    check_edges()
    pk = locked.pk if model is Task else locked.dependencies.get().pk

    with uncommitted(lambda: model.objects.select_for_update().get(pk=pk)):
        assert [succeed_all_ready(), succeed_all_ready()] == [{parent.pk}, {free.pk}]
    check_edges()

    assert succeed_all_ready() == {locked.pk}


@pytest.mark.parametrize("seed", range(2))
def test_cancelling_reaches_exactly_the_tasks_that_need_the_cancelled_one(seed):
    chance, ids = random.Random(seed), [give.enqueue(0).pk for _ in range(3)]
    doomed = {ids[0]}
    for _ in range(40):
        parents = chance.sample(ids[-6:], chance.choice([1, 1, 2]))
        is_clean_up = chance.random() < 0.15
        ids.append(after(*parents, even_if_failed=is_clean_up).pk)
        if doomed.intersection(parents) and not is_clean_up:
            doomed.add(ids[-1])

    Task.objects.get(pk=ids[0]).cancel()

    assert set(Task.objects.filter(status="cancelled").values_list("pk", flat=True)) == doomed
