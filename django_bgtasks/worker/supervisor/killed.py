"""Sends the signals of attempts that timed out and were killed with their process.

The receivers are the project's code, which the supervisor never runs. It starts a child for this.
"""

import logging
from collections.abc import Iterable
from contextvars import copy_context

from django_bgtasks import registry, signals
from django_bgtasks.context import context_of
from django_bgtasks.exceptions import TaskTimeout
from django_bgtasks.models import Task
from django_bgtasks.store.attempt import Attempt, Claim, Problem, current_attempt
from django_bgtasks.worker.engine.lifecycle import worker_signals
from django_bgtasks.worker.engine.shared_state import Deadline
from django_bgtasks.worker.logs import log_failure


@worker_signals()
def announce(deadlines: Iterable[Deadline]) -> None:
    for deadline in deadlines:
        if (attempt := _attempt_of(deadline)) is not None:
            copy_context().run(_announce, attempt, deadline)


def _announce(attempt: Attempt, deadline: Deadline) -> None:
    current_attempt.set(attempt)
    sender, task = attempt.definition.task, context_of(attempt)
    error, delay = TaskTimeout(deadline.message), deadline.retry_delay
    if deadline.will_retry:
        problem = Problem("TaskTimeout", deadline.message)
        log_failure(
            logging.WARNING, attempt.name, attempt.id, attempt.number, problem, retry_delay=delay
        )
        signals.task_retrying.send_robust(sender, task=task, error=error, delay=delay)
    else:
        # The supervisor logs a final failure, once it is stored.
        signals.task_failed.send_robust(sender, task=task, error=error)


def _attempt_of(deadline: Deadline) -> Attempt | None:
    """Rebuild the attempt, without its claim. Return None if its row or its code has gone."""
    row = Task.rows.filter(pk=deadline.task_id).first()
    if row is None or (definition := registry.lookup(row.name)) is None:
        return None
    return Attempt(
        claim=Claim(0, row.queue_name),
        claim_order=0,
        id=row.pk,
        name=row.name,
        payload=row.payload,
        terms=row.terms,
        number=deadline.attempt,
        failures=deadline.failures,
        due_in=0,
        expires_in=None,
        size=0,
        definition=definition,
    )
