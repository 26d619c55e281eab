"""Django's `TaskResult`, made from a task's row or from the attempt at hand."""

import builtins
from typing import TYPE_CHECKING, Any, TypeAlias

import django.tasks
from django.tasks import TaskResultStatus
from django.tasks.base import TaskError as DjangoError
from django.utils import timezone

from django_bgtasks import codec, exceptions
from django_bgtasks.status import Status
from django_bgtasks.store.attempt import Attempt

if TYPE_CHECKING:
    from django_bgtasks.backend.claimed import ClaimedRow
    from django_bgtasks.models import Task

    DjangoTask: TypeAlias = django.tasks.Task[..., Any]
    Result: TypeAlias = django.tasks.TaskResult[..., Any]
else:
    DjangoTask, Result = django.tasks.Task, django.tasks.TaskResult

# A row names only the worker of its latest attempt, and Django counts attempts by their workers.
UNKNOWN_WORKER = "unknown"
_STATUSES: dict[str, TaskResultStatus] = {
    Status.RUNNING: TaskResultStatus.RUNNING,
    Status.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
    Status.FAILED: TaskResultStatus.FAILED,
    Status.CANCELLED: TaskResultStatus.FAILED,
}


def of_row(row: "Task", task: DjangoTask, alias: str) -> Result:
    args, kwargs = codec.decode_call(row.payload, fetch=False)
    return _new(
        task=task,
        id=str(row.id),
        status=_status(row),
        finished_at=row.finished_at,
        args=list(args),
        kwargs=kwargs,
        backend=alias,
        _return_value=row.result,
        **history_of(row),
    )


def _status(row: "Task") -> TaskResultStatus:
    # A success with an error in the same attempt lost its result, and None would pass for that.
    from django_bgtasks.models import TaskError

    if row.status == Status.SUCCEEDED and row.error_type and row.encoded_result is None:
        if TaskError.objects.filter(
            task_id=row.id, attempt=row.attempts, type="Unstorable"
        ).exists():
            return TaskResultStatus.FAILED
    return _STATUSES.get(row.status, TaskResultStatus.READY)


def history_of(row: "Task | ClaimedRow") -> dict[str, Any]:
    """Return the fields of a result that only the database knows."""
    from django_bgtasks.models import TaskError

    errors, starts = [], [row.started_at] if row.started_at else []
    if row.error_type:
        history = list(TaskError.objects.filter(task_id=row.id))
        errors = [as_error(each.type, each.traceback or str(each)) for each in history]
        starts += [each.started_at for each in history if each.started_at]
    if row.status == Status.CANCELLED and row.error_type != "TaskCancelled":
        errors.append(as_error("TaskCancelled", "TaskCancelled: The task was cancelled."))
    worker_ids = [UNKNOWN_WORKER] * row.attempts
    if worker_ids and row.worker_id is not None:
        worker_ids[-1] = str(row.worker_id)
    return {
        "enqueued_at": row.created_at,
        "started_at": min(starts) if starts else None,
        "last_attempted_at": max(starts) if starts else None,
        "errors": errors,
        "worker_ids": worker_ids,
    }


def of_attempt(attempt: Attempt, task: DjangoTask, args: Any, kwargs: dict[str, Any]) -> Result:
    """What can be told without a query."""
    now = timezone.now()
    return _new(
        task=task,
        id=str(attempt.id),
        status=TaskResultStatus.RUNNING,
        enqueued_at=None,
        started_at=now,
        last_attempted_at=now,
        finished_at=None,
        args=list(args),
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[UNKNOWN_WORKER] * attempt.number,
        _return_value=None,
    )


def _new(**values: Any) -> Result:
    """Skip the constructor's check for JSON: a schedule or the admin may have stored more."""
    result = object.__new__(Result)
    change(result, **values)
    return result


def change(result: Result, **changes: Any) -> None:
    """Results are frozen for their readers. Django's own backends update them this way too."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)


def as_error(kind: str, traceback: str) -> DjangoError:
    """Give the stored type a path that `TaskError.exception_class` can import."""
    if "." in kind:
        path = kind
    elif hasattr(builtins, kind):
        path = f"builtins.{kind}"
    else:
        # A crash or an expiry raised nothing, and has no class of its own.
        path = f"{exceptions.__name__}.{kind if hasattr(exceptions, kind) else 'Interruption'}"
    return DjangoError(exception_class_path=path, traceback=traceback)
