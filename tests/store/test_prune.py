"""Pruning, when one of the project's own models has a foreign key to a task."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection, models
from django.utils import timezone

from django_bgtasks.models import Task
from django_bgtasks.store import prune
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def export_model(on_delete):
    class Export(models.Model):
        task = models.ForeignKey(Task, on_delete, null=True, related_name="+")

        class Meta:
            app_label = "testapp"

        def __str__(self):
            return f"Export by #{self.task_id}"

    with connection.schema_editor() as editor:
        editor.create_model(Export)
    yield Export
    with connection.schema_editor() as editor:
        editor.delete_model(Export)
    del apps.all_models["testapp"]["export"]
    apps.clear_cache()


@pytest.mark.parametrize(
    ("on_delete", "is_kept"),
    [
        (models.SET_NULL, False),
        (models.PROTECT, True),
        (models.RESTRICT, True),
        (models.DO_NOTHING, True),
    ],
)
def test_a_key_to_one_task_is_obeyed_and_the_rest_are_pruned(export_model, is_kept):
    task, _ = echo.enqueue(), echo.enqueue()
    export_model.objects.create(task=task)
    run_tasks()
    Task.objects.update(prune_at=timezone.now() - timedelta(minutes=1))

    prune.prune()

    assert list(Task.objects.all()) == ([task] if is_kept else [])
    assert export_model.objects.get().task_id == (task.pk if is_kept else None)
