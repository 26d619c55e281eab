"""Keeps each worker's row and heartbeat, and takes back the tasks of workers that have died."""

from collections.abc import Callable, Collection, Mapping

from django_bgtasks.conf import settings
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import among, batches, delete_where_in, distinct_sql, fetch_by_index
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.models import Task, TaskError, WorkerProcess
from django_bgtasks.status import Status
from django_bgtasks.store import complete, transitions
from django_bgtasks.store.attempt import Outcome, Problem, Verdict
from django_bgtasks.store.complete import Failure
from django_bgtasks.store.transitions import LockedTask

# Says which outcome to record for a task that is taken from its worker.
OutcomeOf = Callable[[LockedTask], Outcome]


def register(worker_id: int, details: Mapping[str, object]) -> None:
    """Insert a worker's row, with its first heartbeat."""
    row = WorkerProcess(id=worker_id, started_at=Now(), heartbeat_at=Now(), **details)
    # A conflict means that the reply to an earlier try was lost.
    WorkerProcess.objects.bulk_create([row], ignore_conflicts=True)


def beat(worker_ids: Collection[int]) -> set[int]:
    """Renew heartbeats. Return the workers whose rows were removed, as they seemed dead."""
    rows = WorkerProcess.objects.filter(pk__in=among(worker_ids))
    if rows.update(heartbeat_at=Now()) == len(worker_ids):
        return set()
    return set(worker_ids) - set(rows.values_list("pk", flat=True))


def mark_stopping(worker_ids: Collection[int]) -> None:
    WorkerProcess.objects.filter(pk__in=among(worker_ids)).update(is_stopping=True)


def unregister(worker_id: int) -> None:
    WorkerProcess.objects.filter(pk=worker_id).delete()


@transactional
def remove_silent(is_trusted: Callable[[], bool] = lambda: True) -> list[str]:
    """Remove the workers whose heartbeat is older than `DEAD_AFTER`. Return their names.

    None is removed unless `is_trusted()`, since after an outage every heartbeat looks old. It is
    called after the query, which may itself have waited out an outage.
    """
    silent = list(locking(WorkerProcess.objects.filter(heartbeat_at__lt=Now(-settings.DEAD_AFTER))))
    if not is_trusted():
        return []
    delete_where_in(WorkerProcess.objects.all(), "id", [worker.pk for worker in silent])
    return [str(worker) for worker in silent]


def vanished() -> list[int]:
    """Return the workers that have running tasks but no row."""
    busy = distinct_sql("worker_id", "status = 'running' AND worker_id IS NOT NULL")
    sql = f"SELECT value FROM ({busy}) AS busy WHERE value NOT IN (SELECT id FROM bgtasks_worker)"
    return [worker_id for (worker_id,) in fetch_by_index(sql)]


def crashed(reason: str) -> Outcome:
    """Return the outcome for a task whose worker has died."""
    problem = Problem(complete.CRASH, reason)
    return Outcome(Verdict.CRASHED, problem=problem, delay=settings.RECOVERY_DELAY)


def release(
    worker_id: int,
    outcome_of: OutcomeOf,
    keep: Collection[tuple[int, int]] = (),
    failed: list[Failure] | None = None,
) -> tuple[int, bool]:
    """Take a worker's running tasks from it, except those whose id and token are in `keep`.

    Return how many, and whether locked rows are left for another try.
    Failures are added to `failed` before each commit, so the caller has them even if this raises.
    """
    failed = [] if failed is None else failed
    running = Task.rows.filter(status=Status.RUNNING, worker_id=worker_id)
    claims = sorted(set(running.values_list("id", "claim")) - set(keep))
    count = skipped = 0
    for batch in batches(claims):
        settled, locked = _release(dict(batch), outcome_of, failed)
        count, skipped = count + settled, skipped + locked
    return count, bool(skipped)


@transactional
def _release(
    claims: dict[int, int | None], outcome_of: OutcomeOf, failed: list[Failure]
) -> tuple[int, int]:
    """Return how many tasks were taken, and how many were skipped as locked."""
    tasks = transitions.lock(claims)
    outcomes = [(task, outcome_of(task)) for task in tasks if task.claim == claims[task.id]]
    failed += complete.settle(outcomes)
    return len(outcomes), len(claims) - len(tasks)


def committed(failures: Collection[Failure]) -> list[Failure]:
    """Return those of the failures whose transaction did commit, without repeats."""
    by_error = {(task.id, task.attempts, why.type): (task, why) for task, why in failures}
    errors = TaskError.objects.filter(task_id__in=among(task.id for task, _ in failures))
    stored = set(errors.values_list("task_id", "attempt", "type"))
    return [failure for error, failure in by_error.items() if error in stored]


def mark_stalled(stalled: Collection[int], *, of: Collection[int]) -> None:
    """Mark the `stalled` workers, and clear the mark of the rest `of` these."""
    rows = WorkerProcess.objects.filter(pk__in=of)
    rows.filter(pk__in=stalled).update(is_stalled=True)
    rows.exclude(pk__in=stalled).update(is_stalled=False)
