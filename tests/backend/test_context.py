"""What the `django.tasks` backend tells a running task, and its failure hook."""

import django
import pytest
from django.utils import timezone

from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.backend.framework import task

if django.VERSION[:2] == (6, 0):
    pytest.skip("Its @task takes no options", allow_module_level=True)

pytestmark = pytest.mark.django_db

seen = []


def fail_once(context):
    result = context.task_result
    seen.append((context.attempt, len(result.errors), result.enqueued_at, result.started_at))
    if context.attempt == 1:
        raise ValueError


@task(takes_context=True, retries=1)
def flaky(context):
    fail_once(context)


@task(takes_context=True, retries=1)
async def flaky_coroutine(context):
    fail_once(context)


@task
def hook(failed):
    return failed.pk


@task(on_failure=hook)
def hooked():
    raise ValueError


@task(on_end=hook)
def watched():
    pass


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("runner", [flaky, flaky_coroutine])
def test_the_context_has_the_times_and_errors_that_a_result_has(settings, runner, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kathmandu"
    seen.clear()
    result = runner.enqueue()
    run_tasks(delayed=True)
    result.refresh()

    times = result.enqueued_at, result.started_at
    assert seen == [(1, 0, *times), (2, 1, *times)]
    assert timezone.is_aware(seen[0][2]) == use_tz


def test_retried_coroutines_that_are_claimed_together_get_their_context(start_worker):
    ids = [flaky_coroutine.enqueue().id for _ in range(40)]
    imports = {"IMPORTS": [__name__], "BACKOFF": 0}
    start_worker("--burst", "--prefetch", 100, bgtasks=imports).wait()

    ends = Task.objects.filter(pk__in=ids).values_list("status", "attempts")
    assert list(ends) == [("succeeded", 2)] * 40


@pytest.mark.parametrize("runner", [hooked, watched])
def test_a_task_of_djangos_can_be_a_hook(runner):
    ended = runner.enqueue()
    run_tasks()

    assert Task.objects.get(name=hook.module_path).result == int(ended.id)
