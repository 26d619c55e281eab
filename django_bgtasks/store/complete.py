"""Records how attempts ended. An outcome is written only while its claim still holds.

`next_status.after_attempt` decides which status each outcome leads to.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from django.db.models import F, FloatField, TextField
from django.db.models.functions import Coalesce

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import among, batches, by_id
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Task, TaskError
from django_bgtasks.status import ENDED, Status
from django_bgtasks.store import next_status, progress, transitions, waits
from django_bgtasks.store.attempt import SUCCEEDED, Attempt, Outcome, Problem, Verdict
from django_bgtasks.store.blocking import admission, dependencies, limits, rechecks
from django_bgtasks.store.calls import ON_END_KEY
from django_bgtasks.store.claim import Offer
from django_bgtasks.store.transitions import LockedTask

logger = logging.getLogger(__name__)

# The type of the error that a task gets when it is taken from a worker that seems dead.
CRASH = "WorkerCrashed"
EXPIRED = Problem("TaskExpired", "The task expired before it could start.")
_NEVER_BEGAN = (Verdict.HANDED_BACK, Verdict.EXPIRED, Verdict.UNKNOWN)

# A task that has failed for good, and why.
Failure = tuple[LockedTask, Problem]

# The attempts for which `record` raised. The write may have committed with only its reply lost,
# so each is kept, with the failure that the write would have made, until a later call finds out.
_in_doubt: dict[Attempt, Failure | None] = {}
# The attempts whose row was locked at the last try. In a batch statement, each would hold up
# the whole batch again.
_were_locked: set[Attempt] = set()
# The names of the tasks whose latest success in this process freed a limit's slot.
_limited_names: set[str] = set()
# The names of the tasks that have succeeded in this process with dependants.
_parent_names: set[str] = set()


class Report(NamedTuple):
    """What the caller of `record` still has to deal with."""

    # Another transaction has locked the row, so try again.
    locked: list[Attempt]
    # The claim no longer holds, so nothing was written.
    lost: list[Attempt]
    # The final failures that the runner has not logged, such as a third crash.
    new_failures: list[Failure]


def record(
    attempts: Sequence[Attempt],
    *,
    wait: bool = False,
    has_room: bool = False,
    offer: Offer | None = None,
) -> Report:
    """Write each attempt's outcome. Unless told to `wait`, skip the rows that are locked.

    If this raises, call it again. An outcome that was stored after all is reported as written.
    With `has_room`, this process can begin as many tasks again at once, so others need no waking.
    With an `offer`, the tasks that get their slots may be claimed for it too.
    """
    failures: dict[Attempt, Failure] = {}
    if wait:
        # Nothing was skipped. Reading the rows again could give the caller's old snapshot.
        return Report([], _write(attempts, failures, wait), list(failures.values()))
    try:
        unwritten = _write(attempts, failures, wait, has_room, offer)
        locked, lost = _locked_and_lost(unwritten, failures)
    except Exception:
        for attempt in attempts:
            _in_doubt[attempt] = failures.get(attempt) or _in_doubt.get(attempt)
        raise
    if _in_doubt:
        for attempt in set(attempts).difference(locked):
            _in_doubt.pop(attempt, None)
    if _were_locked:
        _were_locked.difference_update(attempts)
    _were_locked.update(locked)
    return Report(locked, lost, list(failures.values()))


def are_awaited(attempts: Sequence[Attempt]) -> bool:
    """Return whether other tasks are likely to wait for these to be recorded."""
    names = _limited_names | _parent_names
    return bool(names) and any(attempt.name in names for attempt in attempts)


def may_hand_on(attempts: Sequence[Attempt]) -> bool:
    """Return whether `record` is likely to have a use for an offer."""
    if not (_limited_names and queue_dialect().has_batch_statements):
        return False
    return any(attempt.name in _limited_names for attempt in attempts)


def check_writable() -> None:
    """Raise if the database accepts no writes at all. This changes nothing."""
    transitions.update([0], claim=None)


def settle(outcomes: Sequence[tuple[LockedTask, Outcome]]) -> list[Failure]:
    """Apply outcomes to running tasks that the caller has locked. Return those that failed."""
    groups: dict[tuple[Verdict, Status], list[tuple[LockedTask, Outcome]]] = defaultdict(list)
    problems, failures = {}, []
    for task, outcome in outcomes:
        status = next_status.after_attempt(
            outcome,
            cancel_requested=task.cancel_requested,
            fail_on_crash=task.options.fail_on_crash,
            earlier_crashes=task.crashes,
            seconds_unknown=-(task.unknown_in or 0),
        )
        groups[outcome.verdict, status].append((task, outcome))
        problem = EXPIRED if outcome.verdict == Verdict.EXPIRED else outcome.problem
        # An unknown task is put off many times, and gets an error only when it ends.
        if problem is None or (outcome.verdict == Verdict.UNKNOWN and status not in ENDED):
            continue
        problems[task.id] = problem
        if status == Status.FAILED:
            failures.append((task, problem))
    transitions.add_errors(problems)
    for (verdict, status), group in groups.items():
        _apply(group, verdict, status)
    return failures


def _apply(group: list[tuple[LockedTask, Outcome]], verdict: Verdict, status: Status) -> None:
    """Write the new status and the counters of tasks whose attempts ended in the same way."""
    tasks = [task for task, _ in group]
    changes: dict[str, object] = {}
    if verdict in _NEVER_BEGAN:
        changes |= {"attempts": F("attempts") - 1, "started_at": None}
        for task in tasks:
            limits.refund_start(task.limit_key, task.id, task.claim)
    else:
        changes["unknown_since"] = None
    if verdict == Verdict.UNKNOWN:
        changes["unknown_since"] = Coalesce("unknown_since", Now())
    if verdict in (Verdict.RETRY, Verdict.FAILED):
        changes["failures"] = F("failures") + 1
    if verdict == Verdict.CRASHED:
        changes |= {"crashes": F("crashes") + 1, "never_prefetch": True}
    if status == Status.SUCCEEDED:
        results = {task.id: outcome.result for task, outcome in group}
        changes["encoded_result"] = by_id(results, TextField())
    if status == Status.SCHEDULED or verdict in (Verdict.RETRY, Verdict.SNOOZED):
        delays = {task.id: outcome.delay for task, outcome in group}
        changes["run_after"] = Now(by_id(delays, FloatField()))

    if status in ENDED:
        transitions.end(tasks, status, **changes)
    elif status == Status.WAITING:
        waits.suspend({task: outcome.wait for task, outcome in group if outcome.wait}, **changes)
    else:
        transitions.advance(tasks, is_due=status == Status.READY, has_parents=False, **changes)


def _write(
    attempts: Sequence[Attempt],
    failures: dict[Attempt, Failure],
    wait: bool,
    has_room: bool = False,
    offer: Offer | None = None,
) -> list[Attempt]:
    """Write the outcomes, adding to `failures`. Return the attempts that were not written."""
    unwritten: list[Attempt] = []
    if readings := {attempt: attempt.progress for attempt in attempts if attempt.progress}:
        written = progress.write(readings)
        if not wait and (skipped := readings.keys() - written):
            # If the lock ended just now, the outcome would be stored without its last progress.
            unwritten += skipped
            attempts = [attempt for attempt in attempts if attempt not in skipped]
    if queue_dialect().has_batch_statements:
        again = _were_locked.intersection(attempts) if _were_locked else ()
        fresh = [attempt for attempt in attempts if attempt not in again] if again else attempts
        left: list[Attempt] = []
        for names, succeed in (
            (_limited_names, partial(transitions.succeed_and_hand_on, offer=offer)),
            (_parent_names, transitions.succeed_and_free),
        ):
            if names and not wait:
                awaited = [attempt for attempt in fresh if attempt.name in names]
                fresh = [attempt for attempt in fresh if attempt.name not in names]
                queues = {attempt.claim.queue_name for attempt in awaited} if has_room else ()
                left += _write_plain_successes(awaited, partial(succeed, own_queues=queues))
        fresh = _write_plain_successes(fresh, partial(transitions.succeed_in_bulk, wait=wait))
        attempts = [*fresh, *left, *again]
    for batch in batches(attempts):
        unwritten += _write_batch(batch, failures, wait)
    return unwritten


@transactional
def _write_batch(
    attempts: Sequence[Attempt], failures: dict[Attempt, Failure], wait: bool
) -> list[Attempt]:
    if not queue_dialect().has_batch_statements:
        attempts = _write_plain_successes(attempts, partial(transitions.succeed_in_bulk, wait=wait))
    locked = transitions.lock([attempt.id for attempt in attempts], wait=wait)
    by_claim = {(task.id, task.claim): task for task in locked}
    tasks = {
        attempt: task
        for attempt in attempts
        if (task := by_claim.get((attempt.id, attempt.claim.token)))
    }
    outcomes = [(task, attempt.outcome) for attempt, task in tasks.items()]
    # A caller's transaction may be long, or see an old snapshot, so it leaves the rest to others.
    failed = dict(settle(outcomes) if wait else _settle_and_free(outcomes))
    for attempt, task in tasks.items():
        if task in failed and attempt.outcome.verdict != Verdict.FAILED:
            failures[attempt] = task, failed[task]
    # An atomic task's snapshot may be older than some of the dependencies on it.
    rechecks.add_reminders(
        [task.id for attempt, task in tasks.items() if attempt.is_atomic and task.has_dependants]
    )
    return [attempt for attempt in attempts if attempt not in tasks]


def _settle_and_free(outcomes: Sequence[tuple[LockedTask, Outcome]]) -> list[Failure]:
    """Do `settle`, and at once free the tasks that wait for the successes or for their slots."""
    succeeded = [task for task, outcome in outcomes if outcome.verdict == Verdict.SUCCEEDED]
    freed = {task.limit_key: task.name for task in succeeded if task.limit_key}
    _limited_names.difference_update(task.name for task in succeeded)
    _limited_names.update(task.name for task in succeeded if task.limit_key)
    with admission.refilling(freed) as keys:
        # Without its key, a task makes no request for admission.
        keyless = {
            task: task._replace(limit_key=None) for task in succeeded if task.limit_key in keys
        }
        failures = settle([(keyless.get(task, task), outcome) for task, outcome in outcomes])
    if parents := [task for task in succeeded if task.has_dependants]:
        _parent_names.update(task.name for task in parents)
        dependencies.check_edges_to([task.id for task in parents])
    return failures


def _write_plain_successes(
    attempts: Sequence[Attempt], write: Callable[[dict[int, int], dict[int, str]], list[int]]
) -> Sequence[Attempt]:
    """Write the successes that need no more than their own row updated. Return the others."""
    tokens, results = {}, {}
    for attempt in attempts:
        outcome = attempt.outcome
        # An attempt whose claim was lost may end together with a newer one at the same task.
        if (
            (outcome is SUCCEEDED or outcome.is_plain_success)
            and attempt.id not in tokens
            and (attempt.terms is None or ON_END_KEY not in attempt.terms)
        ):
            tokens[attempt.id] = attempt.claim.token
            if outcome.result is not None:
                results[attempt.id] = outcome.result
    ids = write(tokens, results) if tokens else []
    if len(ids) == len(attempts):
        return []
    written = {(task_id, tokens[task_id]) for task_id in ids}
    return [attempt for attempt in attempts if (attempt.id, attempt.claim.token) not in written]


def _locked_and_lost(
    unwritten: list[Attempt], failures: dict[Attempt, Failure]
) -> tuple[list[Attempt], list[Attempt]]:
    """Return the locked attempts and the lost ones. The rest were written by an earlier call."""
    if not unwritten:
        return [], []
    ids = among(attempt.id for attempt in unwritten)
    tasks = Task.rows.filter(pk__in=ids)
    rows = {row[0]: row[1:] for row in tasks.values_list("id", "claim", "status", "attempts")}
    # A live worker's claim is ended by its own write or by a reaper's, which leaves this error.
    # The status cannot tell which it was, as the task may have run again since.
    crashes = TaskError.objects.filter(task_id__in=ids, type=CRASH)
    reaped = set(crashes.values_list("task_id", "attempt"))
    locked, lost = [], []
    for attempt in unwritten:
        token, status, number = rows.get(attempt.id, (None, None, None))
        has_succeeded = (status, number) == (Status.SUCCEEDED, attempt.number)
        if token == attempt.claim.token:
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
            failures[attempt] = failure
    return locked, lost
