"""A caller can name as a hook only a task that is open to the API."""

import pytest

from django_bgtasks.models import Task
from django_bgtasks.testing import enqueued
from tests.store.schedules.making import make
from tests.testapp.tasks.hooks import hear, hear_privately, perishable

pytestmark = pytest.mark.once


def test_an_open_task_can_be_a_hook(api):
    assert api.post("tasks", {"name": perishable.name, "on_end": hear.name}).status_code == 201
    Task.objects.get().cancel()

    assert len(enqueued(hear)) == 1


@pytest.mark.parametrize("option", ["on_end", "on_failure"])
def test_any_other_task_cannot(api, option):
    hook = {option: hear_privately.name}
    schedule = {"name": "s", "task_name": perishable.name, "every": 60, "options": hook}
    answers = api.post("tasks", {"name": perishable.name, **hook}), api.post("schedules", schedule)

    for answer in answers:
        assert answer.status_code == 400
        assert "No task marked api=True" in answer.text


def test_a_hook_that_code_gave_a_schedule_is_not_handed_another_task(api):
    path = f"schedules/{make(task=perishable, options={'on_end': hear_privately}).pk}"

    assert api.patch(path, {"every": 60}).status_code == 200
    assert "lacks api=True" in api.patch(path, {"task_name": "remind"}).text
    assert api.patch(path, {"task_name": "remind", "options": {}}).status_code == 200


def test_a_null_timeout_still_lifts_the_tasks_own(api):
    answer = api.post("tasks", {"name": perishable.name, "timeout": None}).json()

    assert (
        Task.objects.get(pk=answer["id"]).terms == perishable.using(timeout=False).enqueue().terms
    )
