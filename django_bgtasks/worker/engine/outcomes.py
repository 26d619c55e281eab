"""Turns the end of a task's body into an outcome. A failed attempt becomes a retry here."""

import logging
from types import AsyncGeneratorType, CoroutineType, GeneratorType

from django.conf import settings as django_settings

from django_bgtasks import codec, registry, signals, tracing
from django_bgtasks.conf import settings
from django_bgtasks.context import context_of
from django_bgtasks.db import errors
from django_bgtasks.exceptions import (
    Fail,
    Interruption,
    Retry,
    Snooze,
    Suspended,
    TaskTimeout,
    Undecodable,
)
from django_bgtasks.scheduling import backoff
from django_bgtasks.store.attempt import SUCCEEDED, Attempt, Outcome, Problem, RunOptions, Verdict
from django_bgtasks.worker.logs import log_failure, logger
from django_bgtasks.worker.reused_connection import NoConnection

# Stands in for a `backoff` function that is broken, or that a killed process could not call.
FALLBACK_BACKOFF = 30.0
_UNKNOWN_DELAY = 5.0
# After this many attempts a conflict spends a retry, so that a task cannot conflict for ever.
_FREE_CONFLICTS = 100


def retry_or_fail(*, failures: int, retries: int) -> Verdict:
    """Decide whether a failed attempt becomes a retry or the task's final failure.

    `failures` counts the task's earlier failed attempts, and `retries` is how many it may spend.
    """
    return Verdict.RETRY if failures < retries else Verdict.FAILED


def of_result(attempt: Attempt, result: object) -> Outcome:
    """Return the outcome of a body that returned `result`, or raise if that is no success."""
    if attempt.was_forced or attempt.suspension is not None:
        # The body swallowed its timeout, cancellation or suspension, so raise that again.
        attempt.safe_point()
    if result is None:
        return SUCCEEDED
    if result is False and attempt.definition.resolved.retry_on_false:
        raise Retry
    if type(result) is CoroutineType:
        result.close()
        raise Fail(
            "The task returned a coroutine, which nobody would await. "
            "A decorator has hidden that it is async: make the wrapper `async def`."
        )
    if type(result) in (GeneratorType, AsyncGeneratorType):
        raise Fail("The task returned a generator, which nobody would run. Return a list.")
    try:
        return Outcome(Verdict.SUCCEEDED, codec.encode(result))
    except Exception as error:
        # The work is done, so it must not run again.
        if attempt.announcer is not None:
            # Django's tasks have no way to succeed without their result.
            raise Fail(f"The result is lost: {error}") from error
        message = "%s #%d succeeded, but its result is lost: %s"
        logger.warning(message, attempt.name, attempt.id, error)
        return Outcome(Verdict.SUCCEEDED, problem=Problem.of(error))


def of_error(attempt: Attempt, error: BaseException) -> Outcome:
    """Return the outcome of an attempt that raised `error`. Log it, and announce it."""
    outcome = decide(attempt, error)
    announce(attempt, error, outcome)
    return outcome


def decide(attempt: Attempt, error: BaseException) -> Outcome:
    """Return the outcome of an attempt that raised `error`, and log it."""
    error = attempt.reason_for(error)
    if isinstance(error, Snooze):
        message = "%s #%d snoozes for %g s"
        logger.log(success_level(), message, attempt.name, attempt.id, error.delay)
        return Outcome(Verdict.SNOOZED, delay=error.delay)
    if isinstance(error, Suspended):
        logger.log(success_level(), "%s #%d %s", attempt.name, attempt.id, error.wait.activity)
        return Outcome(Verdict.SNOOZED, wait=error.wait)
    problem = Problem.of(error)
    if _spends_no_retry(attempt, error):
        message = "%s #%d was stopped on attempt %d: %s"
        logger.info(message, attempt.name, attempt.id, attempt.number, problem.message)
        return Outcome(Verdict.INTERRUPTED, problem=problem)
    allowed = retries(attempt) if _is_retryable(attempt, error) else 0
    if retry_or_fail(failures=attempt.failures, retries=allowed) is Verdict.RETRY:
        return _retry(attempt, error, problem)
    return _fail(attempt, error, problem)


def announce(attempt: Attempt, error: BaseException, outcome: Outcome) -> None:
    """Send the signal of a retry or a final failure, and tell Sentry of the latter."""
    error, sender = attempt.reason_for(error), attempt.definition.task
    if outcome.verdict is Verdict.RETRY:
        task = context_of(attempt)
        signals.task_retrying.send_robust(sender, task=task, error=error, delay=outcome.delay)
    elif outcome.verdict is Verdict.FAILED and outcome.problem is not None:
        # First, so that Sentry takes the line that `django.tasks` logs for a duplicate.
        if sentry := tracing.active_sentry():
            sentry.report_error(error)
        if attempt.announcer is not None:
            attempt.announcer.failed(error, outcome.problem)
        signals.task_failed.send_robust(sender, task=context_of(attempt), error=error)


def of_unknown(attempt: Attempt) -> Outcome:
    """Return the outcome of a task that this worker has no code for. It waits for one that has."""
    problem = Problem("UnknownTask", registry.unknown_advice(attempt.name))
    delay = backoff.retry_delay(min(_UNKNOWN_DELAY, settings.UNKNOWN_AFTER / 4), 1)
    return Outcome(Verdict.UNKNOWN, problem=problem, delay=delay)


def retries(attempt: Attempt) -> int:
    """Return how many retries the attempt's task may spend in all."""
    return attempt.definition.retries_for(attempt.stored)


def has_retries_left(attempt: Attempt) -> bool:
    """Return whether a failure of this attempt could still become a retry."""
    return retry_or_fail(failures=attempt.failures, retries=retries(attempt)) is Verdict.RETRY


def retry_delay(attempt: Attempt) -> float:
    """Return the seconds to wait before a retry. This calls the task's `backoff` function."""
    try:
        return _options(attempt).retry_delay(attempt.failures + 1)
    except Exception:
        logger.exception("The `backoff` of %s is broken, so the default applies.", attempt.name)
        return backoff.retry_delay(FALLBACK_BACKOFF, attempt.failures + 1)


def success_level() -> int:
    """Return the log level of a success, which is welcome in development and noise elsewhere."""
    return logging.INFO if django_settings.DEBUG else logging.DEBUG


def _retry(attempt: Attempt, error: BaseException, problem: Problem) -> Outcome:
    delay = error.delay if isinstance(error, Retry) else None
    if delay is None:
        delay = retry_delay(attempt)
    _log_failure(logging.WARNING, attempt, error, problem, delay)
    return Outcome(Verdict.RETRY, problem=problem, delay=delay)


def _fail(attempt: Attempt, error: BaseException, problem: Problem) -> Outcome:
    # An error tracker must see each failure once.
    is_logged_elsewhere = attempt.announcer is not None and attempt.announcer.logs_failure
    _log_failure(logging.WARNING if is_logged_elsewhere else logging.ERROR, attempt, error, problem)
    return Outcome(Verdict.FAILED, problem=problem)


def _log_failure(
    level: int, attempt: Attempt, error: BaseException, problem: Problem, delay: float | None = None
) -> None:
    shown = None if isinstance(error, Fail | Retry) and error.__cause__ is None else error
    log_failure(
        level, attempt.name, attempt.id, attempt.number, problem, error=shown, retry_delay=delay
    )


def _is_retryable(attempt: Attempt, error: BaseException) -> bool:
    if isinstance(error, Fail | Undecodable):
        return False
    return isinstance(error, (Retry, TaskTimeout, *_options(attempt).retry_on))


def _spends_no_retry(attempt: Attempt, error: BaseException) -> bool:
    """Return whether the attempt was stopped, got no connection, or is atomic and met a conflict.

    An atomic task's transaction includes the queue's own write. The server may report a conflict
    with that at any later statement of any task, so it cannot be told from the task's own.
    """
    if isinstance(error, Interruption):
        return not isinstance(error, TaskTimeout)
    # With on_crash="fail", a body that has begun runs again only by the task's own `retries`.
    # A Celery task, which has a message, follows Celery's own rules.
    stored = attempt.stored
    if isinstance(error, Fail | Retry) or stored.fail_on_crash or stored.message is not None:
        return False
    may_conflict = attempt.is_atomic and attempt.number - attempt.failures <= _FREE_CONFLICTS
    return any(
        isinstance(cause, NoConnection) or (may_conflict and errors.is_conflict(cause))
        for cause in _with_causes(error)
    )


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        if any(cause is seen for seen in chain):
            break
        chain.append(cause)
    return chain


def _options(attempt: Attempt) -> RunOptions:
    return attempt.definition.options_for(attempt.stored)
