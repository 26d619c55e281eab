"""Makes Django's `TaskResult` from a task's row, or from its running attempt."""

import builtins
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from django_bgtasks import codec, exceptions
from django_bgtasks.backend import framework
from django_bgtasks.backend.framework import TaskResultStatus
from django_bgtasks.models import Task, TaskError
from django_bgtasks.status import Status
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.running_rows import RunningRow

# These are generic only in the type stubs.
if TYPE_CHECKING:
    DjangoTask: TypeAlias = framework.Task[..., Any]
    Result: TypeAlias = framework.TaskResult[..., object]
else:
    DjangoTask, Result = framework.Task, framework.TaskResult

# A row names only the worker of its latest attempt, and Django counts attempts by their workers.
UNKNOWN_WORKER = "unknown"
_STATUSES: dict[str, TaskResultStatus] = {
    Status.RUNNING: TaskResultStatus.RUNNING,
    Status.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
    Status.FAILED: TaskResultStatus.FAILED,
    Status.CANCELLED: TaskResultStatus.FAILED,
}


class Results:
    """Makes the results of one task on one backend. `queue_name` is its own, as it is stored."""

    def __init__(self, task: DjangoTask, alias: str, queue_name: str) -> None:
        self._task, self._queue_name = _copy(task, backend=alias, run_after=None), queue_name

    def of_row(self, row: Task, task: DjangoTask | None = None) -> Result:
        args, kwargs = codec.decode_call(row.payload, fetch=False)
        result = Result(
            task=task or self._task_of(row),
            id=str(row.id),
            status=_status(row),
            finished_at=row.finished_at,
            args=[],
            kwargs={},
            backend=self._task.backend,
            **_history(row),
        )
        change(result, _return_value=row.result)
        return _with_arguments(result, args, kwargs)

    def of_attempt(
        self, attempt: Attempt, args: Sequence[object], kwargs: dict[str, object], began: datetime
    ) -> Result:
        """Return what is known without a query. `fill_in` adds the rest."""
        result = Result(
            task=self._task_in(attempt.claim.queue_name, -attempt.claim_order),
            id=str(attempt.id),
            status=TaskResultStatus.RUNNING,
            enqueued_at=None,
            started_at=began,
            last_attempted_at=began,
            finished_at=None,
            args=[],
            kwargs={},
            backend=self._task.backend,
            errors=[],
            worker_ids=[UNKNOWN_WORKER] * attempt.number,
        )
        return _with_arguments(result, args, kwargs)

    def fill_in(self, result: Result, row: RunningRow) -> None:
        """Add the times, and the earlier errors, which take a query if there are any."""
        change(result, task=self._task_of(row), **_history(row))

    def _task_of(self, row: Task | RunningRow) -> DjangoTask:
        task = self._task_in(row.queue_name, row.priority)
        return task if row.run_after == row.created_at else _copy(task, run_after=row.run_after)

    def _task_in(self, queue_name: str, priority: int) -> DjangoTask:
        task = self._task
        if queue_name != self._queue_name:
            return _copy(task, queue_name=queue_name, priority=priority)
        return task if priority == task.priority else _copy(task, priority=priority)


def change(result: Result, **changes: object) -> None:
    """Update a frozen result. Django offers no other way, and its own backends do the same."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)


def as_error(kind: str, traceback: str) -> framework.TaskError:
    """Give the stored type a path that `TaskError.exception_class` can import."""
    if "." in kind:
        path = kind
    elif hasattr(builtins, kind):
        path = f"builtins.{kind}"
    else:
        # A crash or an expiry raised nothing, and has no class of its own.
        path = f"{exceptions.__name__}.{kind if hasattr(exceptions, kind) else 'Interruption'}"
    return framework.TaskError(exception_class_path=path, traceback=traceback)


def _with_arguments(result: Result, args: Sequence[object], kwargs: dict[str, object]) -> Result:
    # The constructor takes only JSON, and a schedule or the admin may have stored more.
    result.args.extend(args)
    result.kwargs.update(kwargs)
    return result


def _status(row: Task) -> TaskResultStatus:
    # A success with this error in the same attempt lost its result, and None would pass for it.
    if row.status == Status.SUCCEEDED and row.error_type and row.encoded_result is None:
        errors = TaskError.objects.filter(task_id=row.id, attempt=row.attempts, type="Unstorable")
        if errors.exists():
            return TaskResultStatus.FAILED
    return _STATUSES.get(row.status, TaskResultStatus.READY)


def _history(row: Task | RunningRow) -> dict[str, Any]:
    """Return the fields of a result that only the database knows."""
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


def _copy(task: DjangoTask, **changes: object) -> DjangoTask:
    # `using()`, `replace()` and `copy()` all validate, and an operator may have moved the task to
    # a queue that is not in QUEUES. A test covers that.
    copy = object.__new__(type(task))
    for field in fields(task):
        object.__setattr__(copy, field.name, changes.get(field.name, getattr(task, field.name)))
    return copy
