"""Tasks of the django-tasks backport run on this queue, on Django 5.2 and on Django 6."""

import pytest
from django_tasks import TaskResultStatus, default_task_backend

from tests.hosts.backport import tasks

OURS = {"BACKEND": "django_bgtasks.backend.Backend"}
IMMEDIATE = {"BACKEND": "django_tasks.backends.immediate.ImmediateBackend", "QUEUES": []}


@pytest.mark.once
@pytest.mark.parametrize(
    "backends", [{"default": OURS}, {"default": IMMEDIATE, "queue": OURS}], ids=["own", "adopted"]
)
def test_a_worker_runs_the_backports_tasks(start_worker, settings, backends):
    indexed, resized = tasks.update_index.enqueue(7), tasks.resize.enqueue()
    assert indexed.status == TaskResultStatus.READY

    apps = [*settings.INSTALLED_APPS, "django_tasks", "tests.hosts.backport"]
    start_worker("--burst", settings={"INSTALLED_APPS": apps, "TASKS": backends}).wait()

    indexed.refresh()
    assert (indexed.status, indexed.return_value) == (TaskResultStatus.SUCCESSFUL, "indexed 7")
    assert default_task_backend.get_result(resized.id).return_value == 1
