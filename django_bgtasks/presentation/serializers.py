"""Declares the JSON form of each row, with its secrets masked.

The REST API, its OpenAPI schema and `bgtasks --json` all use these structs. They are not DRF
serializers, because the command must work without the `api` extra.
"""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from django_bgtasks.codec import Placeholder, annotations
from django_bgtasks.db import clock
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Dependency, Progress, Task
from django_bgtasks.models import Schedule as ScheduleRow
from django_bgtasks.presentation import masking, redaction
from django_bgtasks.store.reports import overview

# These keep a response small however long a task's history is.
MAX_ERRORS = 20
MAX_DEPENDENCIES = 100
# Python refuses to write longer integers in decimal.
_MAX_INT_BITS = 14_000

TaskStatus = Literal["waiting", "scheduled", "ready", "running", "succeeded", "failed", "cancelled"]
WorkerId = Annotated[str, Meta(description="A string, because JavaScript would round it.")]
# A value of the user's, as `plain()` returns it.
JSON = Any
Time = Annotated[datetime, Meta(tz=True)]
R = TypeVar("R", bound=Struct)


class TaskSummary(Struct):
    """A task as lists show it, without its arguments and result."""

    id: int
    name: str
    title: str | None
    status: TaskStatus
    waiting_for: Literal["tasks", "limit", "sleep", "value"] | None
    cancel_requested: bool
    queue_name: str
    priority: int
    attempts: int
    error_type: str | None
    ref: str | None
    schedule_id: int | None
    worker_id: WorkerId | None
    created_at: Time
    run_after: Time
    expires_at: Time | None
    started_at: Time | None
    finished_at: Time | None


class TaskProgress(Struct):
    """The progress that a task last reported."""

    done: float
    total: float | None
    percent: float | None
    message: str
    updated_at: Time


class TaskError(Struct):
    """The error that ended one attempt."""

    attempt: int
    type: str
    message: str
    traceback: str
    created_at: Time


class TaskWait(Struct):
    """The sleep or the `wait_for()` that a task is suspended at."""

    name: str
    due_at: Annotated[Time | None, Meta(description="When it ends or times out, if ever.")]


class TaskDetail(TaskSummary):
    """A task with its arguments, result, progress and errors."""

    description: str | None
    args: Annotated[list[JSON] | None, Meta(description="Null if they cannot be decoded.")]
    kwargs: dict[str, JSON] | None
    result: JSON
    progress: TaskProgress | None
    wait: TaskWait | None
    error: Annotated[TaskError | None, Meta(description="The last error.")]
    errors: Annotated[list[TaskError], Meta(description=f"The last {MAX_ERRORS}, oldest first.")]
    depends_on: Annotated[list[int], Meta(description=f"The first {MAX_DEPENDENCIES}.")]


class Queue(Struct):
    """A queue with the counts of its tasks."""

    name: str
    paused: bool
    depth: Annotated[int, Meta(description="Tasks that are ready to run.")]
    running: int
    scheduled: int
    waiting: int
    failed: int
    capped: Annotated[list[str], Meta(description="The counts that are only a lower bound.")]
    oldest_age: Annotated[
        float | None, Meta(description="Seconds since the oldest ready task was due.")
    ]
    workers: Annotated[int, Meta(description="Live worker processes that serve it.")]


class Activity(Struct):
    """The tasks of one name that a worker holds, running or prefetched."""

    name: str
    held: int
    first_id: int
    seconds: float


class Worker(Struct):
    """A worker process with the tasks that it holds."""

    id: WorkerId
    hostname: str
    pid: int
    queues: Annotated[
        dict[str, int] | None,
        Meta(description="Names or patterns, and weights. 0 means excluded. Null means all."),
    ]
    threads: int
    async_tasks: int
    is_alive: bool
    is_stopping: bool
    started_at: Time
    heartbeat_at: Time
    running: list[Activity]


class Schedule(Struct):
    """A rule that enqueues a task repeatedly, or once at a set time."""

    id: int
    name: str
    task_name: str
    args: list[JSON] | None
    kwargs: dict[str, JSON] | None
    options: dict[str, JSON]
    cron: str | None
    every: Annotated[float | None, Meta(description="In seconds.")]
    at: Time | None
    timezone: str
    start_at: Time | None
    end_at: Time | None
    max_runs: int | None
    overlap: bool
    status: Literal["on", "off", "finished", "expired"]
    rule: Annotated[str, Meta(description="When it runs, in words.")]
    next_run_at: Time | None
    run_count: int
    last_run_at: Time | None
    last_task_id: int | None
    skip_count: int
    last_skipped_at: Time | None
    problem: Annotated[str | None, Meta(description="Why it cannot run.")]
    is_declared: Annotated[
        bool, Meta(description="It is declared in code, so only `status` can be changed.")
    ]
    is_dormant: Annotated[bool, Meta(description="No running code declares it any more.")]


def summary(task: Task) -> TaskSummary:
    return _build(TaskSummary, task, worker_id=_str_or_none(task.worker_id))


def detail(task: Task) -> TaskDetail:
    errors = []
    if task.error_type:
        newest = redaction.last_errors(task, MAX_ERRORS)
        errors = [_build(TaskError, error) for error in newest][::-1]
    progress = Progress.objects.filter(task=task).first() if task.attempts else None
    parents = Dependency.objects.filter(task=task).order_by("id")
    try:
        result = plain(masking.stored(task.encoded_result))
    except Undecodable:
        result = None
    return _build(
        TaskDetail,
        task,
        worker_id=_str_or_none(task.worker_id),
        **_call(task.name, task.payload),
        result=result,
        progress=progress and _build(TaskProgress, progress),
        wait=(wait := task.wait) and _build(TaskWait, wait),
        error=errors[-1] if errors else None,
        errors=errors,
        depends_on=list(parents.values_list("parent_id", flat=True)[:MAX_DEPENDENCIES]),
    )


def schedule(row: ScheduleRow) -> Schedule:
    every = None if row.every is None else row.every.total_seconds()
    call = _call(row.task_name, row.payload)
    return _build(Schedule, row, every=every, rule=row.describe(), **call)


def queue(state: overview.QueueState) -> Queue:
    counts = {name: getattr(state, name) for name in ("running", "scheduled", "waiting", "failed")}
    counts["depth"] = state.ready
    capped = [name for name, count in counts.items() if count.is_capped]
    return _build(Queue, state, capped=capped, **{name: counts[name].value for name in counts})


def worker(state: overview.WorkerState) -> Worker:
    running = [_build(Activity, activity) for activity in state.running]
    row = state.process
    return _build(Worker, row, id=str(row.pk), is_alive=state.is_alive, running=running)


def _build(kind: type[R], row: object, /, **given: object) -> R:
    """Fill the fields that are not `given` from `row`. Times have an offset even without USE_TZ."""
    values = (given[n] if n in given else getattr(row, n) for n in kind.__struct_fields__)
    return kind(*(clock.aware(v) if isinstance(v, datetime) else v for v in values))


def plain(value: object) -> JSON:
    """Return a stored value in the JSON form that its annotation would read back."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Mapping):
        return {_key(key): plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, Placeholder):
        cls = annotations.find(value.name, may_import=False)
        if cls and annotations.is_named_tuple(cls) and isinstance(value.value, dict):
            return plain(list(value.value.values()))
        return plain(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, int) and value.bit_length() > _MAX_INT_BITS:
        return hex(value)
    return msgspec.to_builtins(value, enc_hook=lambda path: plain(str(path)))


def _call(task_name: str, payload: str) -> dict[str, JSON]:
    try:
        args, kwargs = plain(masking.call(task_name, payload))
    except Undecodable:
        args = kwargs = None
    return {"args": args, "kwargs": kwargs}


def _key(key: object) -> str:
    shown = plain(key)
    return shown if isinstance(shown, str) else msgspec.json.encode(shown).decode()


def _str_or_none(number: int | None) -> str | None:
    return None if number is None else str(number)
