"""Reports the current state of the queues, the workers, and the failed and stuck tasks."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from django.db.models import Count as CountOf
from django.db.models import Exists, Min, OuterRef, QuerySet

from django_bgtasks.conf import settings
from django_bgtasks.db import queue_dialect
from django_bgtasks.db.fields import Now, SecondsUntil
from django_bgtasks.db.sql import LONGEST_UNION, among, batches, fetch_by_index, tasks_by
from django_bgtasks.models import Checkpoint, Progress, Queue, Tally, Task, WorkerProcess
from django_bgtasks.scheduling.served_queues import ServedQueues
from django_bgtasks.status import IN_STATUS_INDEX, Status
from django_bgtasks.store.reports import scans
from django_bgtasks.store.reports.listing import HEAVY_FIELDS
from django_bgtasks.store.reports.search import Redact, last_message
from django_bgtasks.store.stats import ALL_TIME

# Counting stops after this many tasks of one status.
COUNT_CAP = 50_000
_LEAST_CAP_PER_QUEUE = 100
_LONGEST_MESSAGE = 300
# Otherwise PostgreSQL may read every scheduled task through their other index, and sort them.
_IN_INDEX_ORDER = {"enable_sort": "off"}


class Count(NamedTuple):
    """Holds a number of rows. If it is capped, counting stopped early and there may be more."""

    value: int = 0
    is_capped: bool = False

    def __str__(self) -> str:
        return f"{self.value:,}{'+' * self.is_capped}"


_ZERO = Count()


@dataclass
class QueueState:
    """Describes a queue: its tasks by status, and the workers that serve it."""

    name: str
    paused: bool = False
    waiting: Count = _ZERO
    scheduled: Count = _ZERO
    ready: Count = _ZERO
    running: Count = _ZERO
    failed: Count = _ZERO
    # Those of the waiting tasks that are due, and wait only to be admitted.
    blocked: Count = _ZERO
    # For how many seconds the oldest ready task has been due.
    oldest_age: float | None = None
    # The live worker processes that serve it.
    workers: int = 0

    @property
    def due(self) -> Count:
        """Count the tasks that a pause, or the lack of a worker, keeps from running."""
        value = self.ready.value + self.blocked.value
        return Count(value, self.ready.is_capped or self.blocked.is_capped)

    @property
    def is_unserved(self) -> bool:
        """Return whether tasks are due that no worker will take."""
        return bool(self.due.value and not self.workers and not self.paused)


class Activity(NamedTuple):
    """Sums up the tasks of one name that a worker has claimed, whether begun or prefetched."""

    name: str
    held: int
    first_id: int
    # Seconds since the earliest of them was claimed.
    seconds: float


@dataclass
class WorkerState:
    """Describes a worker process: whether it is alive, and what it runs."""

    process: WorkerProcess
    # Seconds since its last heartbeat.
    silent_for: float
    running: list[Activity] = field(default_factory=list)

    @property
    def is_alive(self) -> bool:
        return self.silent_for <= settings.DEAD_AFTER

    @property
    def held(self) -> int:
        return sum(activity.held for activity in self.running)

    @cached_property
    def queues(self) -> ServedQueues:
        return ServedQueues(self.process.queues)

    def serves(self, queue_name: str) -> bool:
        return self.is_alive and not self.process.is_stopping and queue_name in self.queues


class FailureGroup(NamedTuple):
    """Sums up the failed tasks that have one name and one type of error."""

    name: str
    error_type: str | None
    tasks: Count
    newest_id: int
    # Seconds since the first of them failed, and since the last.
    first_age: float
    last_age: float


def queues(*, cap: int | None = None) -> list[QueueState]:
    """Return each queue that has tasks, has had some, or is known to a worker, sorted by name."""
    cap = cap or COUNT_CAP
    ready = _ready_counts(cap)
    running_rows = scans.running().rows().order_by().values_list("queue_name")
    running = dict(scans.read(running_rows.annotate(CountOf("id"))))
    paused = dict(Queue.objects.values_list("name", "paused"))
    (waiting, blocked), (scheduled, _), (failed, _) = (
        _counts_by_queue(status, cap)
        for status in (Status.WAITING, Status.SCHEDULED, Status.FAILED)
    )
    all_workers = processes()
    names = {*ready, *running, *paused, *waiting, *scheduled, *failed}
    names.update(name for worker in all_workers for name in worker.queues.names)
    past = Tally.objects.filter(period=ALL_TIME)
    names.update(past.values_list("queue_name", flat=True).distinct())
    states = []
    for name in sorted(names):
        ready_count, oldest_age = ready.get(name, (_ZERO, None))
        state = QueueState(
            name,
            paused=paused.get(name, False),
            waiting=waiting[name],
            blocked=blocked[name],
            scheduled=scheduled[name],
            ready=ready_count,
            running=Count(running.get(name, 0)),
            failed=failed[name],
            oldest_age=oldest_age if ready_count.value else None,
            workers=sum(worker.serves(name) for worker in all_workers),
        )
        states.append(state)
    return states


def workers() -> list[WorkerState]:
    """Return every worker process with what it runs, the longest running first."""
    running = scans.running().rows().order_by().values_list("worker_id", "name")
    rows = running.annotate(
        held=CountOf("id"), first=Min("id"), began_in=SecondsUntil(Min("started_at"))
    )
    activities = defaultdict(list)
    for worker_id, name, held, first_id, began_in in scans.read(rows):
        activities[worker_id].append(Activity(name, held, first_id, _age(began_in)))
    states = processes()
    for state in states:
        state.running = sorted(activities[state.process.pk], key=lambda each: -each.seconds)
    return states


def stuck() -> QuerySet[Task]:
    """Return the tasks that have run for `STUCK_AFTER` without progress or a checkpoint."""
    since = Now(-settings.STUCK_AFTER)
    recent = {"task": OuterRef("pk"), "updated_at__gt": since}
    return (
        Task.rows.filter(status=Status.RUNNING, started_at__lte=since)
        .exclude(Exists(Progress.objects.filter(**recent)))
        .exclude(Exists(Checkpoint.objects.filter(**recent)))
        .defer(*HEAVY_FIELDS)
        .order_by("started_at")
    )


def slot_holders(limit_key: str, count: int) -> list[tuple[int, str, str]]:
    """Return the id, status and queue of a few tasks that use the slots of a limit's key."""
    return fetch_by_index(
        f"""SELECT id, status, queue_name FROM {tasks_by("bgtasks_limited")}
        WHERE limit_key = %s AND status IN ('ready', 'running') AND finished_at IS NULL
        ORDER BY limit_key, status, waiting_for, claim_order, id LIMIT {count:d}""",
        [limit_key],
    )


def failure_groups(*, cap: int | None = None) -> list[FailureGroup]:
    """Group the newest `cap` failed tasks by name and error type, the latest failure first."""
    cap = cap or COUNT_CAP
    dialect = queue_dialect()
    ages = [dialect.until_sql(f"{end}(finished_at)") for end in ("MIN", "MAX")]
    figures = f"name, error_type, COUNT(*), MAX(id), {', '.join(ages)}"
    rows = _newest(
        Status.FAILED, cap, "id name error_type finished_at", figures, "name, error_type"
    )
    is_capped = sum(row[2] for row in rows) >= cap
    groups = [
        FailureGroup(name, error_type, Count(count, is_capped), newest, _age(first), _age(last))
        for name, error_type, count, newest, first, last in rows
    ]
    return sorted(groups, key=lambda group: (group.last_age, -group.newest_id))


def with_messages(groups: list[FailureGroup], redact: Redact) -> list[tuple[FailureGroup, str]]:
    """Pair each group with the start of its newest task's last error message."""
    tasks = Task.rows.filter(pk__in=among(group.newest_id for group in groups))
    rows = tasks.values_list("id", "name", "payload", last_message())
    messages = {id: redact(name, payload, text or "") for id, name, payload, text in rows}
    return [(group, messages.get(group.newest_id, "")[:_LONGEST_MESSAGE]) for group in groups]


def status_counts(cap: int) -> dict[str, Count]:
    """Count the tasks of each status that has an index, which is all but succeeded."""
    indexes = {status: scans.with_value("status", status.value) for status in IN_STATUS_INDEX}
    indexes |= {Status.READY: scans.ready(), Status.RUNNING: scans.running()}
    parts = [scans.sql_of(each.rows().values(each.order[0])[:cap]) for each in indexes.values()]
    sql = ", ".join(f"(SELECT COUNT(*) FROM ({part}) AS head)" for part, _ in parts)
    values = [value for _, params in parts for value in params]
    [counts] = fetch_by_index(f"SELECT {sql}", values, _IN_INDEX_ORDER)
    return {status: Count(n, n >= cap) for status, n in zip(indexes, counts, strict=True)}


def processes() -> list[WorkerState]:
    """Return every worker process, without looking up what it runs."""
    rows = WorkerProcess.objects.annotate(beat_in=SecondsUntil("heartbeat_at"))
    return [WorkerState(row, _age(row.beat_in)) for row in rows.order_by("hostname", "pid")]


def _age(seconds_until: float | None) -> float:
    return max(0.0, -float(seconds_until or 0))


def _newest(status: Status, cap: int, columns: str, figures: str, group_by: str) -> list[Any]:
    """Group the newest `cap` tasks of a status, and select the SQL `figures` of each group."""
    newest = (
        scans.with_value("status", status.value).rows(backwards=True).values(*columns.split())[:cap]
    )
    sql, params = scans.sql_of(newest)
    grouped = f"SELECT {figures} FROM ({sql}) AS newest GROUP BY {group_by}"
    return fetch_by_index(grouped, params, _IN_INDEX_ORDER)


def _counts_by_queue(status: Status, cap: int) -> list[defaultdict[str, Count]]:
    """Count the newest `cap` tasks of a status, and those of them that are blocked.

    If there are more tasks, every count is capped.
    """
    figures = "queue_name, COUNT(*), COUNT(CASE WHEN waiting_for = 'limit' THEN 1 END)"
    rows = _newest(status, cap, "queue_name waiting_for", figures, "queue_name")
    is_capped = sum(row[1] for row in rows) >= cap
    return [
        defaultdict(lambda: Count(0, is_capped), {row[0]: Count(row[n], is_capped) for row in rows})
        for n in (1, 2)
    ]


def _ready_counts(cap: int) -> dict[str, tuple[Count, float]]:
    """Count each queue's ready tasks, with the oldest one's age. Each queue has its own cap."""
    # The oldest task may lie beyond the cap, at the head of a lower priority.
    waited: dict[str, float] = defaultdict(float)
    for group in scans.ready_groups():
        waited[group.queue_name] = max(waited[group.queue_name], group.waited)
    if not (names := list(waited)):
        return {}
    dialect = queue_dialect()
    # Many queues share twice the cap between them.
    cap = min(cap, max(_LEAST_CAP_PER_QUEUE, 2 * cap // len(names)))
    head = f"""SELECT {{0}}, COUNT(*), {dialect.until_sql("MIN(run_after)")} FROM (
        SELECT run_after FROM bgtasks_task WHERE status = 'ready' AND queue_name = {{0}}
        ORDER BY claim_order, id LIMIT {cap:d}
    ) AS head"""
    if dialect.has_arrays:
        # With a UNION, planning the part for each queue would cost more than counting.
        each = f"unnest(%s::text[]) AS queue, LATERAL ({head.format('queue')}) AS counted"
        rows = fetch_by_index(f"SELECT counted.* FROM {each}", [names])
    else:
        rows = []
        for batch in batches(names, LONGEST_UNION):
            union = " UNION ALL ".join([head.format("%s")] * len(batch))
            rows += fetch_by_index(union, [name for name in batch for _ in range(2)])
    return {
        name: (Count(count, count >= cap), max(waited[name], _age(due_in)))
        for name, count, due_in in rows
    }
