"""Recording how attempts ended. Only the holder of the claim can."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import F, FloatField, TextField
from django.db.models.functions import Coalesce

from django_bgtasks.conf import settings
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import among, batches, by_id, fetch, for_update, id_list, tasks_by
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Task, TaskError
from django_bgtasks.status import Status
from django_bgtasks.store import postgres, progress, transitions
from django_bgtasks.store.attempt import (
    ISOLATE_AFTER,
    SUCCEEDED,
    Attempt,
    Outcome,
    Problem,
    Verdict,
)
from django_bgtasks.store.blocking import limits
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.transitions import Locked

logger = logging.getLogger(__name__)

# The type of the error that a task gets when it is taken from a worker that seems dead.
CRASH = "WorkerCrashed"
EXPIRED = Problem("TaskExpired", "The task expired before it could start.")
_NEVER_BEGAN = (Verdict.HANDED_BACK, Verdict.EXPIRED, Verdict.UNKNOWN)


Failure = tuple[Locked, Problem]

# The attempts of each `record` that raised, until another says what became of them. Their outcomes
# may have been committed, with only the reply lost. The value is what that write condemned.
_in_doubt: dict[Attempt, Failure | None] = {}
# Attempts whose row was locked at the last try. PostgreSQL's short cut would wait for them again.
_were_locked: set[Attempt] = set()


class Report(NamedTuple):
    # Another transaction holds the row, so try again.
    locked: list[Attempt]
    # The claim is no longer good, so nothing was written.
    lost: list[Attempt]
    # Failed for a reason that the attempt itself could not know, such as a third crash.
    condemned: list[Failure]


def record(attempts: Sequence[Attempt], *, wait: bool = False) -> Report:
    """Write each attempt's outcome. Unless told to `wait`, leave out rows that are locked.

    If this raises, call it again. An outcome that was stored after all is reported as written.
    """
    condemned: dict[Attempt, Failure] = {}
    if wait:
        # A second look could come from the caller's old snapshot, and find the claim good.
        return Report([], _write(attempts, condemned, wait), list(condemned.values()))
    try:
        locked, lost = _sort_out(_write(attempts, condemned, wait), condemned)
    except Exception:
        _in_doubt.update(
            {attempt: condemned.get(attempt) or _in_doubt.get(attempt) for attempt in attempts}
        )
        raise
    if _in_doubt:
        for attempt in set(attempts).difference(locked):
            _in_doubt.pop(attempt, None)
    if _were_locked:
        _were_locked.difference_update(attempts)
    _were_locked.update(locked)
    return Report(locked, lost, list(condemned.values()))


def _write(
    attempts: Sequence[Attempt], condemned: dict[Attempt, Failure], wait: bool
) -> list[Attempt]:
    """Return the attempts whose row is locked, or no longer has their claim."""
    unheld = []
    if readings := {
        attempt: attempt.progress for attempt in attempts if attempt.progress is not None
    }:
        written = progress.write(readings)
        if not wait and (skipped := readings.keys() - written):
            # Should the lock end just now, the outcome would go without its last progress.
            unheld, attempts = (
                list(skipped),
                [attempt for attempt in attempts if attempt not in skipped],
            )
    if queue_connection().vendor == "postgresql":
        again = _were_locked.intersection(attempts) if _were_locked else ()
        fresh = [attempt for attempt in attempts if attempt not in again] if again else attempts
        attempts = [*postgres.succeed(fresh, wait=wait), *again]
    for batch in batches(attempts):
        unheld += _record(batch, condemned, wait)
    return unheld


@transactional
def _record(
    attempts: list[Attempt], condemned: dict[Attempt, Failure], wait: bool
) -> list[Attempt]:
    if queue_connection().vendor != "postgresql":
        attempts = _record_plain_successes(attempts, wait)
    if not attempts:
        return []
    rows = {
        row.id: row for row in transitions.lock([attempt.id for attempt in attempts], wait=wait)
    }
    held = {j.id: j for j in attempts if j.id in rows and rows[j.id].claim == j.claim.token}
    for row, problem in settle([(rows[pk], attempt.outcome) for pk, attempt in held.items()]):
        condemned[held[row.id]] = row, problem
    # The snapshot of an atomic task may be older than some edges to it.
    transitions.recheck_later(
        [pk for pk, attempt in held.items() if attempt.is_atomic and rows[pk].has_dependants]
    )
    return [attempt for attempt in attempts if held.get(attempt.id) is not attempt]


def _record_plain_successes(attempts: list[Attempt], wait: bool) -> list[Attempt]:
    """Record the successes that nothing else hangs on. Return the other attempts."""
    plain = {
        (attempt.id, attempt.claim.token): attempt
        for attempt in attempts
        if attempt.outcome.is_plain_success
    }
    if not plain:
        return attempts
    held = fetch(f"""
        SELECT id, claim FROM {tasks_by("PRIMARY")}
        WHERE id IN ({id_list(task_id for task_id, _ in plain)})
          AND NOT has_dependants AND limit_key IS NULL {for_update(skip_locked=not wait)}""")
    if recorded := {plain[each] for each in held if each in plain}:
        results = {attempt.id: attempt.outcome.result for attempt in recorded}
        transitions.mark_ended(
            sorted(results), Status.SUCCEEDED, encoded_result=by_id(results, TextField())
        )
    return [attempt for attempt in attempts if attempt not in recorded]


def check_writable() -> None:
    """Raise if the database takes no write at all, changing nothing if it does."""
    transitions.update([0], claim=None)


def _sort_out(
    unheld: list[Attempt], condemned: dict[Attempt, Failure]
) -> tuple[list[Attempt], list[Attempt]]:
    """Return the locked attempts and the lost ones. The rest were written earlier."""
    if not unheld:
        return [], []
    ids = among(attempt.id for attempt in unheld)
    tasks = Task.rows.filter(pk__in=ids)
    rows = {row[0]: row[1:] for row in tasks.values_list("id", "claim", "status", "attempts")}
    # A live worker's claim ends by its own write or by a reaper's, which leaves this error.
    # The status cannot tell which, as the task may have run again since.
    crashes = TaskError.objects.filter(task_id__in=ids, type=CRASH)
    reaped = set(crashes.values_list("task_id", "attempt"))
    locked, lost = [], []
    for attempt in unheld:
        claim, status, attempts = rows.get(attempt.id, (None, None, None))
        has_succeeded = (status, attempts) == (Status.SUCCEEDED, attempt.number)
        if claim == attempt.claim.token:
            locked.append(attempt)
        elif status is None or (attempt.id, attempt.number) in reaped:
            lost.append(attempt)
        elif attempt.is_atomic and has_succeeded and attempt.outcome.verdict not in _NEVER_BEGAN:
            message = "%s #%d did commit, and has succeeded. Only the database's reply was lost."
            logger.warning(message, attempt.name, attempt.id)
            attempt.outcome = SUCCEEDED
        elif attempt not in _in_doubt or (attempt.outcome.is_plain_success and not has_succeeded):
            lost.append(attempt)
        elif failure := _in_doubt[attempt]:
            condemned[attempt] = failure
    return locked, lost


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
    transitions.add_errors(problems)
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
        or (is_cut_short and StoredOptions.decode(row.terms).fail_on_crash)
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
        transitions.send_on(rows, later=status == Status.SCHEDULED, **changes)
    else:
        transitions.end(rows, status, **changes)
