"""Runs tasks with the worker's own code, but on a test's thread and connections."""

import threading
from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from asgiref.sync import async_to_sync
from django.db.models import Q, QuerySet
from django.db.transaction import TransactionManagementError

from django_bgtasks import registry, validators
from django_bgtasks.db.sql import among
from django_bgtasks.db.travel import moved_time
from django_bgtasks.exceptions import Interruption
from django_bgtasks.models import Queue, Task
from django_bgtasks.scheduling.served_queues import ServedQueues
from django_bgtasks.status import SUSPENDED, Status, WaitingFor
from django_bgtasks.store import claim, complete, next_due, skipping
from django_bgtasks.store.attempt import Attempt, Outcome, Verdict
from django_bgtasks.store.schedules import declarations
from django_bgtasks.store.stats import Tallies
from django_bgtasks.testing import savepoints
from django_bgtasks.worker import logs
from django_bgtasks.worker.engine import outcomes
from django_bgtasks.worker.engine.runner import Runner
from django_bgtasks.worker.supervisor.housekeeping import HOUSEKEEPING_STEPS
from django_bgtasks.worker.thread_connections import blank_context

# Anything else is meant for the test run: Ctrl-C, `pytest.fail()`, a test's timeout.
_TASK_ERRORS = (Exception, Interruption, SystemExit, CancelledError)
# Each of many eager tasks may use its retries and hooks without counting as endless.
_EAGER_ATTEMPTS = 10
_EAGER_STEPS = {name: step for name, step in HOUSEKEEPING_STEPS.items() if name != "schedules"}


class _Running(threading.local):
    """Holds the names of the tasks that this thread is inside of, outermost first."""

    def __init__(self) -> None:
        self.names: list[str] = []


_running = _Running()


@savepoints.autocommit()
def drain(
    queues: str | Iterable[str] | None, delayed: bool, raise_failures: bool, max_attempts: int
) -> int:
    """Run the tasks that are due, as `run_tasks()` describes."""
    registry.discover()
    # A pattern may match a queue that one of the tasks starts, so this is asked anew each time.
    unfinished = partial(_unfinished_in, queues if queues is None else _served(queues))
    skipping.rewind_limits()
    # On the real clock, whether a declared schedule fires would depend on when the test runs.
    if moved_time() is not None:
        declarations.store_declared(declarations.LocalRelease(), own_id=0)
        skipping.rewind_schedules()
    due = _due_tasks(unfinished, HOUSEKEEPING_STEPS, SUSPENDED if delayed else None)
    # The claim knows whose turn it is in the queue.
    in_turns = ((None, queue_name) for _, queue_name in due)
    return _run_all(in_turns, unfinished().count() + max_attempts, raise_failures)


@savepoints.autocommit()
def drain_from(ids: list[int], max_attempts: int) -> None:
    """Run these tasks and all that they lead to, skipping every wait. Older tasks are left."""
    registry.discover()
    newest = Task.objects.order_by("id").values_list("id", flat=True).last() or 0
    unfinished = _unfinished_in(None).filter(Q(pk__in=among(ids)) | Q(pk__gt=newest))
    # A task that enqueues itself would overflow the stack, so the outer call runs the new one.
    unfinished = unfinished.exclude(name__in=_running.names)
    # A value can be sent only once `enqueue()` has returned, so no wait for one times out.
    due = _due_tasks(unfinished.all, _EAGER_STEPS, skipped=[WaitingFor.SLEEP])
    _run_all(due, len(ids) * _EAGER_ATTEMPTS + max_attempts, raise_failures=False)


def _run_all(due: Iterable[tuple[int | None, str]], allowed: int, raise_failures: bool) -> int:
    """Claim, run and record one task after another. Return how many attempts that took."""
    runner, tallies = Runner(), Tallies()
    attempts: Counter[str] = Counter()
    for task_id, queue_name in due:
        if attempts.total() >= allowed:
            raise _too_many_attempts(attempts)
        request = claim.Request(queue_name=queue_name, limit=1, only_id=task_id, choose=list)
        for attempt in claim.claim(request).attempts:
            attempts[attempt.name] += 1
            _running.names.append(attempt.name)
            try:
                error = _run(runner, attempt)
            finally:
                _running.names.pop()
            ends_test = error is not None and not isinstance(
                attempt.reason_for(error), _TASK_ERRORS
            )
            if ends_test:
                # It has begun, so it cannot be handed back. A snooze spends nothing either.
                attempt.outcome = Outcome(Verdict.SNOOZED)
            _record(attempt, tallies)
            has_failed = attempt.outcome.verdict is Verdict.FAILED
            if error is not None and (ends_test or (raise_failures and has_failed)):
                raise error
    tallies.write()
    return attempts.total()


def _served(queues: str | Iterable[str]) -> ServedQueues:
    names = queues.split(",") if isinstance(queues, str) else queues
    return ServedQueues({validators.queue_name(name, "queues"): 1 for name in names})


def _unfinished_in(queues: ServedQueues | None) -> QuerySet[Task]:
    """Return the tasks that have not ended, in those of `queues` that are not paused."""
    paused = Queue.objects.filter(paused=True).values("name")
    tasks = Task.objects.filter(finished_at=None).exclude(queue_name__in=paused)
    if queues is None:
        return tasks
    present = tasks.order_by().values_list("queue_name", flat=True).distinct()
    return tasks.filter(queue_name__in=[name for name in present if name in queues])


def _due_tasks(
    unfinished: Callable[[], QuerySet[Task]],
    steps: Mapping[str, Callable[[], int]],
    skipped: Collection[WaitingFor] | None,
) -> Iterator[tuple[int, str]]:
    """Do the housekeeping that is due, yield the most urgent task of all queues, and repeat.

    Unless `skipped` is None, skip delays, rates, and those kinds of wait.
    """
    while True:
        due_in = next_due.read()._asdict()
        if sum(step() for name, step in steps.items() if due_in[name] <= 0):
            continue
        ready = unfinished().filter(status=Status.READY).order_by("-priority", "id")
        if first := ready.values_list("id", "queue_name").first():
            yield first
        elif skipped is None or not skipping.skip_next_wait(unfinished(), skipped):
            return


def _run(runner: Runner, attempt: Attempt) -> BaseException | None:
    """Run one attempt in a fresh context, and return what it raised, if anything."""
    if (definition := registry.by_name.get(attempt.name)) is None:
        attempt.outcome = outcomes.of_unknown(attempt)
        return None
    attempt.definition = definition
    if not definition.is_async:
        return blank_context().run(runner.run, attempt, savepoints.roll_back_leftovers)
    error = blank_context().run(async_to_sync(runner.arun), attempt)
    with suppress(TransactionManagementError):
        savepoints.roll_back_leftovers()
    return error


def _record(attempt: Attempt, tallies: Tallies) -> None:
    if not attempt.is_recorded:
        logs.report_failures(complete.record([attempt], wait=True).new_failures, tallies)
    tallies.count([attempt])


def _too_many_attempts(attempts: Counter[str]) -> AssertionError:
    [(name, count)] = attempts.most_common(1)
    return AssertionError(
        f"Gave up after {attempts.total():,} attempts, {count:,} of them at {name}. "
        "A task that snoozes or enqueues itself for ever never lets the queue drain: leave out "
        "delayed=True or EAGER, and end one wait at a time with run_now(). If the work does end, "
        "raise the max_attempts of run_tasks()."
    )
