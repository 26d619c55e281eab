"""Recording how attempts ended. Only the holder of the claim can."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import F, FloatField, TextField
from django.db.models.functions import Coalesce

from django_bgtasks.calls import Terms
from django_bgtasks.conf import settings
from django_bgtasks.job import ISOLATE_AFTER, Job, Outcome, Problem, Verdict
from django_bgtasks.status import Status
from django_bgtasks.store import flow, limits, postgres, progress, tables
from django_bgtasks.store.clock import Now
from django_bgtasks.store.flow import Locked
from django_bgtasks.store.sql import among, batches, by_id, fetch, for_update, id_list, tasks_by
from django_bgtasks.store.transactions import transactional

EXPIRED = Problem("TaskExpired", "The task expired before it could start.")
_NEVER_BEGAN = (Verdict.HANDED_BACK, Verdict.EXPIRED, Verdict.UNKNOWN)


Failure = tuple[Locked, Problem]


class Report(NamedTuple):
    # Another transaction holds the row, so try again.
    locked: list[Job]
    # The claim is no longer good, so nothing was written.
    lost: list[Job]
    # Failed for a reason that the attempt itself could not know, such as a third crash.
    condemned: list[Failure]


def record(jobs: Sequence[Job], *, wait: bool = False) -> Report:
    """Write each job's outcome. Unless told to `wait`, leave out rows that are locked."""
    report = Report([], [], [])
    if readings := {job: job.progress for job in jobs if job.progress is not None}:
        progress.write(readings)
    if tables.connection().vendor == "postgresql":
        jobs = postgres.succeed(jobs, wait=wait)
    for batch in batches(jobs):
        condemned, unheld = _record(batch, wait)
        report.condemned.extend(condemned)
        if wait:
            # A second look could come from the caller's old snapshot, and find the claim good.
            report.lost.extend(unheld)
        else:
            _sort_out(unheld, report)
    return report


@transactional
def _record(jobs: list[Job], wait: bool) -> tuple[list[Failure], list[Job]]:
    if tables.connection().vendor != "postgresql":
        jobs = _record_plain_successes(jobs, wait)
    if not jobs:
        return [], []
    rows = {row.id: row for row in flow.lock([job.id for job in jobs], wait=wait)}
    held, unheld = [], []
    for job in jobs:
        if (row := rows.get(job.id)) and row.claim == job.claim.token:
            held.append((row, job.outcome))
        else:
            unheld.append(job)
    return settle(held), unheld


def _record_plain_successes(jobs: list[Job], wait: bool) -> list[Job]:
    """Record the successes that nothing else hangs on. Return the other jobs."""
    plain = {(job.id, job.claim.token): job for job in jobs if job.outcome.is_plain_success}
    if not plain:
        return jobs
    held = fetch(f"""
        SELECT id, claim FROM {tasks_by("PRIMARY")}
        WHERE id IN ({id_list(task_id for task_id, _ in plain)})
          AND NOT has_dependants AND limit_key IS NULL {for_update(skip_locked=not wait)}""")
    if recorded := {plain[each] for each in held if each in plain}:
        results = {job.id: job.outcome.result for job in recorded}
        flow.mark_ended(
            sorted(results), Status.SUCCEEDED, encoded_result=by_id(results, TextField())
        )
    return [job for job in jobs if job not in recorded]


def check_writable() -> None:
    """Raise if the database takes no write at all, changing nothing if it does."""
    flow.update([0], claim=None)


def _sort_out(unheld: list[Job], report: Report) -> None:
    if not unheld:
        return
    tasks = tables.tasks().filter(pk__in=among(job.id for job in unheld))
    rows = {row[0]: row[1:] for row in tasks.values_list("id", "claim", "status", "attempts")}
    for job in unheld:
        claim, status, attempts = rows.get(job.id, (None, None, None))
        if claim == job.claim.token:
            report.locked.append(job)
        # Otherwise this is a second try at a write whose reply was lost.
        elif (status, attempts) != (Status.SUCCEEDED, job.attempt):
            report.lost.append(job)


def settle(attempts: Sequence[tuple[Locked, Outcome]]) -> list[Failure]:
    """Apply outcomes to running tasks that the caller has locked. Return the condemned ones."""
    condemned = []
    groups: dict[tuple[Verdict, Status], list[tuple[Locked, Outcome]]] = defaultdict(list)
    problems = {}
    for row, outcome in attempts:
        status, problem = _judge(row, outcome)
        groups[outcome.verdict, status].append((row, outcome))
        if problem is not None:
            problems[row.id] = problem
            if status == Status.FAILED and outcome.verdict != Verdict.FAILED:
                condemned.append((row, problem))
    flow.add_errors(problems)
    for (verdict, status), group in groups.items():
        _move(group, verdict, status)
    return condemned


def _judge(row: Locked, outcome: Outcome) -> tuple[Status, Problem | None]:
    """Decide where a task goes, and what its history says of the attempt."""
    verdict, problem = outcome.verdict, outcome.problem
    if verdict == Verdict.SUCCEEDED:
        return Status.SUCCEEDED, problem
    if verdict == Verdict.EXPIRED:
        return Status.CANCELLED, EXPIRED
    if row.cancel_requested:
        return Status.CANCELLED, problem
    if verdict == Verdict.UNKNOWN:
        if -(row.unknown_in or 0) >= settings.UNKNOWN_AFTER:
            return Status.FAILED, problem
        return Status.SCHEDULED, None
    is_cut_short = verdict in (Verdict.INTERRUPTED, Verdict.CRASHED)
    if (
        verdict == Verdict.FAILED
        or (is_cut_short and Terms.decode(row.terms).fail_on_crash)
        or (verdict == Verdict.CRASHED and row.crashes >= ISOLATE_AFTER)
    ):
        return Status.FAILED, problem
    return Status.SCHEDULED if outcome.delay else Status.READY, problem


def _move(group: list[tuple[Locked, Outcome]], verdict: Verdict, status: Status) -> None:
    changes: dict[str, Any] = {}
    if verdict in _NEVER_BEGAN:
        changes |= {"attempts": F("attempts") - 1, "started_at": None}
        limits.refund_starts(row for row, _ in group)
    if verdict == Verdict.UNKNOWN:
        changes["unknown_since"] = Coalesce("unknown_since", Now())
    elif verdict not in _NEVER_BEGAN:
        changes["unknown_since"] = None
    if verdict in (Verdict.RETRY, Verdict.FAILED):
        changes["failures"] = F("failures") + 1
    if verdict == Verdict.CRASHED:
        changes |= {"crashes": F("crashes") + 1, "never_prefetch": True}
    if status == Status.SUCCEEDED:
        changes["encoded_result"] = by_id({r.id: o.result for r, o in group}, TextField())
    if status == Status.SCHEDULED or verdict in (Verdict.RETRY, Verdict.SNOOZED):
        changes["run_after"] = Now(by_id({r.id: o.delay for r, o in group}, FloatField()))

    rows = [row for row, _ in group]
    if status in (Status.READY, Status.SCHEDULED):
        flow.send_on(rows, later=status == Status.SCHEDULED, **changes)
    else:
        flow.end(rows, status, **changes)
