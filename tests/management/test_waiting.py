from django_bgtasks import signals
from django_bgtasks.models import Task
from tests.testapp.tasks import basics


def test_waiting_for_a_task_that_is_deleted_ends_with_a_message(transactional_db, bgtasks):
    def delete(task_ids, **kwargs):
        Task.objects.filter(pk__in=task_ids).delete()

    signals.task_enqueued.connect(delete)
    try:
        run = bgtasks("enqueue", basics.echo.name, 7, "--wait")
    finally:
        signals.task_enqueued.disconnect(delete)

    assert run.code == 1
    assert "has been deleted" in run.err
