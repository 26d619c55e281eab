"""A `django.tasks` call belongs to the backend that it was sent to, and never loses its result."""

import asyncio

import pytest

from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.backend import django_tasks as tasks
from tests.backend.framework import default_task_backend, signals, task
from tests.backend.test_backend import IMMEDIATE, OURS, both_kinds, ran
from tests.bodies import enqueue, raising

pytestmark = [pytest.mark.once, pytest.mark.django_db]


def backends(**options):
    return {"default": OURS, "other": OURS | {"OPTIONS": options}}


@task(takes_context=True)
def whose(context):
    return [context.task_result.backend, context.task_result.task.backend]


@task
async def slow():
    await asyncio.Event().wait()


@both_kinds
def test_a_call_is_retried_by_the_options_of_its_backend(settings, runner, kind):
    settings.TASKS = backends(retries=2, retry_on=KeyError, backoff=0)
    results = [
        enqueue(kind(raising(error)), runner, backend=alias)
        for alias, error in [("other", KeyError()), ("other", OSError()), ("default", KeyError())]
    ]

    assert [ran(each).attempts for each in results] == [3, 1, 1]


def test_a_call_has_the_failure_hook_of_its_backend(settings):
    settings.TASKS = backends(on_failure=tasks.echo.module_path)
    enqueue(raising(ValueError()), tasks.plain, backend="other")
    enqueue(raising(ValueError()), tasks.plain)
    run_tasks()

    assert Task.objects.filter(name=tasks.echo.module_path).count() == 1


def test_everything_reports_the_backend_that_a_call_was_sent_to(settings):
    settings.TASKS = backends()
    result, heard = whose.using(backend="other").enqueue(), []
    assert result.backend == "other"

    def receiver(task_result, **more):
        heard.append((task_result.backend, task_result.task.backend))

    signals.task_started.connect(receiver)
    signals.task_finished.connect(receiver)

    assert ran(result).return_value == ["other", "other"]
    assert heard == [("other", "other")] * 2
    found = default_task_backend.get_result(result.id)
    assert (found.backend, found.task.backend) == ("other", "other")
    assert ran(whose.enqueue()).return_value == ["default", "default"]


def test_a_call_still_runs_when_its_backend_is_gone(settings):
    settings.TASKS = backends()
    result = whose.using(backend="other").enqueue()
    settings.TASKS = {"default": OURS}
    run_tasks()

    assert whose.get_result(result.id).return_value == ["default", "default"]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("default", [OURS, IMMEDIATE], ids=["own", "adopted"])
def test_a_real_worker_obeys_the_backend(settings, start_worker, default):
    given = {"first": OURS, **backends(timeout=0.05, retries=1, backoff=0), "default": default}
    settings.TASKS = given
    stopped, named = (each.using(backend="other").enqueue() for each in (slow, whose))
    start_worker(bgtasks={"IMPORTS": [__name__]}, settings={"TASKS": given})

    row = Task.objects.get(pk=stopped.id).join(60)
    assert (row.status, row.attempts, row.error.type) == ("failed", 2, "TaskTimeout")
    assert Task.objects.get(pk=named.id).join(60).result == ["other", "other"]


@both_kinds
def test_a_result_that_cannot_be_stored_fails_without_a_retry(settings, runner, kind):
    settings.TASKS, settings.BGTASKS = backends(retries=2), {"MAX_PAYLOAD": 100}
    heard = []

    def receiver(task_result, **more):
        heard.append(task_result.status)

    signals.task_finished.connect(receiver)
    result = ran(enqueue(kind(lambda: "x" * 101), runner, backend="other"), delayed=True)

    assert (result.status, result.attempts, heard) == ("FAILED", 1, ["FAILED"])
    assert "MAX_PAYLOAD" in result.errors[0].traceback


def test_a_stored_success_that_lost_its_result_is_reported_as_failed():
    lost, retried = tasks.echo.enqueue(), tasks.echo.enqueue()
    Task.objects.update(status="succeeded", attempts=2, error_type="Unstorable")
    for result, attempt in [(lost, 2), (retried, 1)]:
        Task.objects.get(pk=result.id).errors.create(
            attempt=attempt, type="Unstorable", created_at=result.enqueued_at
        )

    assert [ran(each).status for each in (lost, retried)] == ["FAILED", "SUCCESSFUL"]
