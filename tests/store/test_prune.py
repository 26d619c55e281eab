"""Pruning leaves nothing of a task behind, and obeys the project's foreign keys."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection, models
from django.utils import timezone

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task, TaskError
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


def test_every_table_that_points_at_a_task_loses_only_the_pruned_tasks_rows():
    first, kept, last = ids = enqueue_many(echo.prepare() for _ in range(3))
    own = [
        key.related_model
        for key in Task._meta.get_fields(include_hidden=True)
        if key.auto_created and not key.concrete and key.field.name == "task"
    ]
    assert TaskError in own
    for model in own:
        required = [
            each for each in model._meta.concrete_fields if not each.null and not each.primary_key
        ]
        values = {
            each.attname: timezone.now() if isinstance(each, models.DateTimeField) else "1"
            for each in required
        }
        model.objects.bulk_create(model(**values | {"task_id": pk}) for pk in ids)
    Task.objects.filter(pk__in=[first, last]).update(prune_at=timezone.now() - timedelta(minutes=1))

    assert prune.prune() == (2, False)

    assert {model: [row.task_id for row in model.objects.all()] for model in own} == {
        model: [kept] for model in own
    }


def test_a_task_that_falls_due_behind_a_long_run_of_pruning_is_pruned_too():
    late, *old = enqueue_many(echo.prepare() for _ in range(prune.batch_size() + 101))
    Task.objects.filter(pk__gte=old[0]).update(prune_at=timezone.now() - timedelta(minutes=1))
    assert prune.prune() == (prune.batch_size(), True)

    Task.objects.filter(pk=late).update(prune_at=timezone.now() - timedelta(minutes=2))

    assert prune.prune() == (101, False)
