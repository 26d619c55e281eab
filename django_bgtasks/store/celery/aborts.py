"""Has Celery told of its tasks that ended outside its tracer, as by a crash or a cancellation.

Error callbacks, chords and the result back end wait for that news. They are the project's code, so
a task passes it on. That task is enqueued in the transaction that ends the others.
"""

from collections import defaultdict
from collections.abc import Collection

from django_bgtasks import codec
from django_bgtasks.db.sql import among
from django_bgtasks.models import Task
from django_bgtasks.status import Status, status_in
from django_bgtasks.store import enqueue
from django_bgtasks.store.calls import Call, EnqueueOptions

REPORTER = "django_bgtasks.celery.report_aborted"
# The errors of a task whose process died, was stopped under it, or could not report for it.
LOST = (
    *("WorkerCrashed", "WorkerStopped", "ClaimLost", "SystemExit", "KeyboardInterrupt"),
    "django_bgtasks.celery.attempts.TracerFailed",
)
TIMEOUT, UNKNOWN, EXPIRED = "TaskTimeout", "UnknownTask", "TaskExpired"


def report(ids: Collection[int]) -> None:
    """Enqueue a report of those of the Celery tasks that did not end by their own doing."""
    if not ids:
        return
    tasks = Task.rows.filter(pk__in=among(ids))
    aborted = tasks.filter(status_in(Status.CANCELLED)) | tasks.filter(
        error_type__in=[*LOST, TIMEOUT, UNKNOWN]
    )
    by_queue = defaultdict(list)
    for task_id, queue_name in aborted.values_list("id", "queue_name"):
        by_queue[queue_name].append(task_id)
    for queue_name, task_ids in by_queue.items():
        options = EnqueueOptions(REPORTER, queue_name, priority=100, keep=0)
        enqueue.enqueue(Call(options, codec.encode_call([task_ids], {})))
