"""`bgtasks wake` and `bgtasks send`."""

import pytest

from django_bgtasks import current_task
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, fresh

pytestmark = pytest.mark.once


def paid():
    return current_task().wait_for("paid")


def test_wake_ends_sleeps_and_names_the_other_tasks(bgtasks):
    sleeper, waiter = enqueue(lambda: current_task().sleep("nap", 3600)), enqueue(paid)
    run_tasks()
    assert "sleeping in 'nap'" in bgtasks("show", sleeper.pk).out
    assert bgtasks("wake", "--all", "--dry-run", "--json").json["changed"] == 1

    run = bgtasks("wake", sleeper.pk, waiter.pk, "--json")

    run_tasks()
    assert (run.code, run.json["skipped"]) == (1, {str(waiter.pk): "waiting"})
    assert (fresh(sleeper).status, fresh(waiter).status) == ("succeeded", "waiting")


@pytest.mark.parametrize(
    ("flags", "value"),
    [([], None), (["--value", '{"amount": 5}'], {"amount": 5}), (["--value", "cash"], "cash")],
)
def test_send_gives_a_value_to_the_tasks_that_are_picked(bgtasks, flags, value):
    picked, other = enqueue(paid, ref="order 7"), enqueue(paid)
    assert bgtasks("send", "paid", *flags).code == 2
    assert bgtasks("send", " ", other.pk).code == 2
    dry_run = bgtasks("send", "paid", other.pk, "--dry-run")
    assert (dry_run.code, dry_run.out) == (0, "Would send to 1 task.\n")

    assert bgtasks("send", "paid", "--ref", "order 7", *flags).code == 0

    run_tasks()
    assert (fresh(picked).status, picked.result) == ("succeeded", value)
    assert fresh(other).status == "waiting"
