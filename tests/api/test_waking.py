"""An operator ends a sleep, and sends a value."""

import pytest

from django_bgtasks import current_task
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, fresh

pytestmark = pytest.mark.once


def test_a_value_reaches_the_task_that_waits_for_it(api):
    task = enqueue(lambda: current_task().wait_for("paid"))
    run_tasks()
    path = f"tasks/{task.pk}/messages"
    shown = api.get(f"tasks/{task.pk}").json()
    assert (shown["waiting_for"], shown["wait"]) == ("value", {"name": "paid", "due_at": None})
    assert api.patch(f"tasks/{task.pk}", {"status": "ready"}).status_code == 409
    assert set(api.post(path, {"name": " ", "valeu": 1}).json()) == {"name", "valeu"}

    assert api.post(path, {"name": "Paid", "value": {"amount": 5}}).status_code == 204

    run_tasks()
    assert fresh(task).result == {"amount": 5}
    assert api.post(path, {"name": "paid"}).status_code == 409
    assert api.post("tasks/999999/messages", {"name": "paid"}).status_code == 404


def test_ending_a_sleep_needs_its_own_permission(api_with):
    task = enqueue(lambda: current_task().sleep("nap", 3600))
    run_tasks()
    path, change = f"tasks/{task.pk}", {"status": "ready"}
    assert api_with("change_task", "retry_task").patch(path, change).status_code == 403

    assert api_with("view_task", "wake_task").patch(path, change).json()["status"] == "ready"

    run_tasks()
    assert fresh(task).status == "succeeded"
