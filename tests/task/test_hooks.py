"""`on_end` hears of each end of a task once, and finds the task when it runs."""

from datetime import UTC, datetime

import pytest
from django.db import transaction

from django_bgtasks import enqueue_many
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.store import prune
from django_bgtasks.testing import enqueued, run_tasks
from tests.store.schedules.making import fire, make
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.hooks import hear, hear_privately, heard, heard_atomically, ping
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db

PAST = datetime(2000, 1, 1, tzinfo=UTC)


def hearings(hook=hear):
    run_tasks()
    return sorted(task.result for task in Task.objects.filter(name=hook.name))


def test_a_worker_enqueues_the_hook_however_an_attempt_ends(start_worker):
    plain, atomic, failing = heard.enqueue(), heard_atomically.enqueue(), heard.enqueue(fails=True)
    expired = heard.using(expires=PAST).enqueue()
    start_worker()
    hooks = Task.objects.filter(name=hear.name)
    wait_until(lambda: hooks.filter(status="succeeded").count() >= 4)

    assert sorted(hook.result for hook in hooks) == [
        (plain.pk, "succeeded"),
        (atomic.pk, "succeeded"),
        (failing.pk, "failed"),
        (expired.pk, "cancelled"),
    ]


def test_a_cancel_in_bulk_is_heard_for_each_task_and_its_dependants():
    ids = enqueue_many([heard.prepare(), heard.prepare()])
    child = heard.using(depends_on=ids).enqueue()
    Task.objects.filter(pk__in=ids).cancel()

    assert hearings() == [(pk, "cancelled") for pk in [*ids, child.pk]]


def test_the_hook_is_rolled_back_with_the_end():
    task = heard.enqueue()
    with transaction.atomic():
        task.cancel()
        assert len(enqueued(hear)) == 1
        transaction.set_rollback(True)

    assert enqueued(hear) == []


def test_a_retried_task_ends_again_but_a_dismissed_failure_does_not():
    task = heard.enqueue(fails=True)
    run_tasks()
    task.retry()
    run_tasks()
    assert task.cancel()

    assert hearings() == [(task.pk, "failed")] * 2


def test_a_deleted_task_is_not_heard_of_but_its_dependant_is():
    parent = heard.enqueue()
    child = heard.using(depends_on=parent).enqueue()
    parent.delete()

    assert hearings() == [(child.pk, "cancelled")]


def test_a_task_is_kept_until_its_hook_has_run():
    task = heard.enqueue()
    task.cancel()

    def survives_pruning():
        rows = Task.objects.filter(pk=task.pk)
        rows.update(prune_at=PAST)
        prune.prune()
        return rows.exists()

    assert survives_pruning()
    assert hearings() == [(task.pk, "cancelled")]
    assert not survives_pruning()


def test_a_hook_can_be_retried_although_its_task_did_not_succeed():
    task = heard.enqueue()
    task.cancel()
    [hook] = enqueued(hear)
    assert hook.cancel()
    assert hook.retry()

    assert hearings() == [(task.pk, "cancelled")]


@pytest.mark.once
def test_using_gives_a_call_other_hooks_or_none():
    both = heard.using(on_failure=hear_privately).enqueue(fails=True)
    other = heard.using(on_end=hear_privately.name).enqueue()
    heard.using(on_end=False).enqueue()

    assert hearings() == [(both.pk, "failed")]
    assert hearings(hear_privately) == [(both.pk, "failed"), (other.pk, "succeeded")]


@pytest.mark.once
def test_a_schedule_gives_its_runs_a_hook():
    schedule = fire(make(options={"on_end": hear}))

    assert hearings() == [(schedule.last_task_id, "succeeded")]


@pytest.mark.once
def test_a_hook_must_take_the_task():
    with pytest.raises(InvalidOption, match=r"on_end's .* must take one argument"):
        echo.using(on_end=heard_atomically)


@pytest.mark.once
def test_hooks_that_name_each_other_stop():
    ping.enqueue()
    run_tasks()

    names = Task.objects.order_by("pk").values_list("name", flat=True)
    assert list(names) == ["hooks.ping", "hooks.pong", "hooks.ping"]
