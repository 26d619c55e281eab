"""On MySQL, a change to many rows does not wait for the locks on other rows."""

import pytest
from django.db import connection

from django_bgtasks import enqueue_many
from django_bgtasks.db.fields import Now
from django_bgtasks.models import Checkpoint, Task
from django_bgtasks.store import prune
from tests.callers import uncommitted
from tests.testapp.tasks.basics import echo

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.only_on("mariadb", "mysql")]


@pytest.mark.parametrize("count", [3, 1000])
def test_pruning_does_not_wait_for_a_running_tasks_checkpoint(count):
    *old, running = ids = enqueue_many(echo.prepare() for _ in range(count + 1))
    Task.objects.filter(pk__in=old).update(status="succeeded", prune_at=Now(-1.0))
    Checkpoint.objects.bulk_create(
        Checkpoint(task_id=task_id, name="step", value="1", updated_at=Now()) for task_id in ids
    )

    def write_checkpoint():
        Task.objects.select_for_update().get(pk=running)
        Checkpoint.objects.filter(task_id=running).update(value="2")

    with connection.cursor() as cursor:
        cursor.execute("ANALYZE TABLE bgtasks_task, bgtasks_checkpoint")
        cursor.execute("SET SESSION innodb_lock_wait_timeout = 1")
    try:
        with uncommitted(write_checkpoint):
            assert prune.prune()[0] == count
    finally:
        connection.close()

    assert list(Checkpoint.objects.values_list("task_id", flat=True)) == [running]


def test_cancelling_most_of_the_table_does_not_wait_for_the_rest():
    *unwanted, locked = enqueue_many(echo.prepare() for _ in range(1000))

    with connection.cursor() as cursor:
        cursor.execute("ANALYZE TABLE bgtasks_task")
        cursor.execute("SET SESSION innodb_lock_wait_timeout = 1")
    try:
        with uncommitted(lambda: Task.objects.select_for_update().get(pk=locked)):
            assert Task.objects.filter(pk__in=unwanted).cancel() == 999
    finally:
        connection.close()
