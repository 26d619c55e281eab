"""What people do to tasks: retry, cancel, run now, save, delete, and let them be pruned."""

from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db.models import F
from django.template import Context, Template
from django.utils import timezone

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task, TaskError
from django_bgtasks.store import claim, complete, prune
from django_bgtasks.store.attempt import SUCCEEDED
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.basics import echo, lenient

pytestmark = pytest.mark.django_db


def claim_one():
    [attempt] = claim.claim(claim.Request(queue_name="default", limit=1)).attempts
    return attempt


def age(days):
    shift = timedelta(days=days)
    Task.objects.update(prune_at=F("prune_at") - shift, finished_at=F("finished_at") - shift)


def test_retry_grants_a_fresh_budget_clears_the_expiry_and_keeps_the_errors():
    task = lenient.using(retries=1, expires=3600).enqueue("error")
    run_tasks(delayed=True)

    assert task.retry()
    assert (task.status, task.expires_at, task.finished_at) == ("ready", None, None)

    run_tasks(delayed=True)
    assert (task.join().attempts, task.errors.count()) == (4, 4)


def test_only_what_has_not_succeeded_is_cancelled_and_only_what_ended_badly_is_retried():
    echo.enqueue()
    lenient.enqueue("fail")
    run_tasks()
    echo.enqueue()
    echo.using(run_after=60).enqueue()
    tasks = Task.objects.order_by("pk")

    assert (tasks.cancel(), tasks.cancel()) == (3, 0)
    assert (async_to_sync(tasks.aretry)(), tasks.retry()) == (3, 0)
    assert [task.status for task in tasks] == ["succeeded", "ready", "ready", "scheduled"]


def test_a_queryset_of_any_size_or_a_slice_can_be_changed():
    enqueue_many(echo.prepare() for _ in range(2_100))

    assert Task.objects.order_by("-pk")[:50].cancel() == 50
    assert Task.objects.all().cancel() == 2_050


def test_cancelling_a_running_task_is_a_request_and_success_wins():
    task = echo.enqueue()
    attempt = claim_one()

    assert task.cancel()
    assert (task.status, task.cancel_requested) == ("running", True)

    attempt.outcome = SUCCEEDED
    complete.record([attempt])
    assert (task.join().status, task.cancel_requested) == ("succeeded", False)


def test_an_expired_task_is_cancelled_and_not_started():
    task = echo.using(expires=timezone.now() - timedelta(minutes=1)).enqueue()
    run_tasks()

    assert (task.join().status, task.attempts, task.error.type) == ("cancelled", 0, "TaskExpired")


def test_neither_a_template_nor_the_manager_changes_tasks():
    task = echo.enqueue()
    context = Context({"task": task, "tasks": Task.objects.all()})

    Template("{% if task.cancel or tasks.cancel or task.delete %}{% endif %}").render(context)

    assert Task.objects.get().status == "ready"
    assert not {"cancel", "retry", "acancel", "delete"} & set(dir(Task.objects))


def test_saving_a_stale_task_overwrites_nothing_that_a_worker_wrote():
    stale = echo.enqueue(7)
    run_tasks()

    stale.title = "Mine"
    stale.save()

    task = Task.objects.get()
    assert (task.title, task.status, task.result) == ("Mine", "succeeded", 7)


def test_save_refuses_what_only_the_queue_may_change():
    task = echo.enqueue()
    task.status = "succeeded"

    with pytest.raises(ValueError, match="cannot change a task's status"):
        task.save()
    with pytest.raises(TypeError, match="enqueue"):
        Task.objects.create(name="x")


def test_a_saved_priority_changes_the_order():
    echo.enqueue()
    task = echo.enqueue()
    task.priority = 1
    task.save()

    assert claim_one().id == task.pk


def test_delete_spares_running_tasks():
    running = echo.enqueue()
    claim_one()
    echo.enqueue()

    assert Task.objects.all().delete()[0] == 1
    assert list(Task.objects.all()) == [running]


def test_succeeded_and_cancelled_tasks_stay_a_week_and_failed_ones_for_good(settings):
    echo.enqueue()
    echo.enqueue().cancel()
    failed = lenient.enqueue("fail")
    run_tasks()
    waiting = echo.enqueue()

    age(days=6)
    assert prune.prune() == (0, False)
    age(days=2)
    assert prune.prune() == (2, False)
    assert set(Task.objects.all()) == {failed, waiting}

    settings.BGTASKS = {"KEEP_FAILED": timedelta(days=7)}
    assert prune.prune() == (1, False)
    assert not TaskError.objects.exists()


def test_pruning_goes_a_batch_at_a_time():
    enqueue_many(echo.prepare() for _ in range(prune.batch_size() + 500))
    Task.objects.all().cancel()
    age(days=8)

    assert [prune.prune(), prune.prune()] == [(prune.batch_size(), True), (500, False)]


@pytest.mark.parametrize("priority", [50, "high", F("priority") + 50])
def test_an_updated_priority_changes_the_order(priority):
    echo.using(priority=49).enqueue()
    task = echo.enqueue()
    Task.objects.filter(pk=task.pk).update(priority=priority)

    assert (claim_one().id, Task.objects.get(pk=task.pk).claim_order) == (task.pk, -50)
