"""What the end of a task's body means: the outcome to record, the log line and the signal."""

import logging
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from django.conf import settings as django_settings

from django_bgtasks import codec, registry, signals
from django_bgtasks.conf import settings
from django_bgtasks.context import context_of
from django_bgtasks.exceptions import (
    Fail,
    Interruption,
    Retry,
    Snooze,
    TaskTimeout,
    Undecodable,
)
from django_bgtasks.scheduling import backoff
from django_bgtasks.store.attempt import SUCCEEDED, Attempt, Outcome, Problem, Verdict
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.task.definition import ResolvedOptions
from django_bgtasks.worker.logs import logger

_FALLBACK_BACKOFF = 30.0
_UNKNOWN_DELAY = 5.0


def success_level() -> int:
    """A line for each task is welcome in development, and noise in production."""
    return logging.INFO if django_settings.DEBUG else logging.DEBUG


def retry_or_fail(*, failures: int, retries: int) -> Verdict:
    """Decide whether a failed attempt becomes a retry or the task's final failure.

    `failures` counts the task's earlier failed attempts, and `retries` is how many it may spend.
    """
    return Verdict.RETRY if failures < retries else Verdict.FAILED


def of_result(attempt: Attempt, result: Any) -> Outcome:
    if attempt.was_forced:
        # The body swallowed what was raised into it, which changes nothing.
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
        logger.warning(
            "%s #%d succeeded, but its result is lost: %s", attempt.name, attempt.id, error
        )
        return Outcome(Verdict.SUCCEEDED, problem=Problem.of(error))


def of_error(attempt: Attempt, error: BaseException) -> Outcome:
    """Return the outcome of an attempt that raised `error`, and announce it."""
    error = attempt.reason_for(error)
    line = (attempt.name, attempt.id, attempt.number)
    if isinstance(error, Snooze):
        logger.log(
            success_level(), "%s #%d snoozes for %g s", attempt.name, attempt.id, error.delay
        )
        return Outcome(Verdict.SNOOZED, delay=error.delay)
    problem = Problem.of(error)
    if isinstance(error, Interruption) and not isinstance(error, TaskTimeout):
        logger.info("%s #%d was stopped on attempt %d: %s", *line, problem.message)
        return Outcome(Verdict.INTERRUPTED, problem=problem)

    is_expected = isinstance(error, Fail | Retry)
    cause = f"{problem.type}: {problem.message}"
    trace = None if is_expected else error
    task, context = attempt.definition.task, context_of(attempt)
    allowed = retries(attempt) if _is_passing(attempt, error) else 0
    if retry_or_fail(failures=attempt.failures, retries=allowed) is Verdict.RETRY:
        delay = error.delay if isinstance(error, Retry) else None
        delay = retry_delay(attempt) if delay is None else delay
        message = "%s #%d failed on attempt %d, and runs again in %.3g s: %s"
        logger.warning(message, *line, delay, cause, exc_info=trace)
        signals.task_retrying.send_robust(task, task=context, error=error, delay=delay)
        return Outcome(Verdict.RETRY, problem=problem, delay=delay)
    # An error tracker must see each failure once.
    level = (
        logging.WARNING if attempt.announcer and attempt.announcer.logs_failure else logging.ERROR
    )
    logger.log(level, "%s #%d failed on attempt %d: %s", *line, cause, exc_info=trace)
    if attempt.announcer is not None:
        attempt.announcer.failed(error, problem)
    signals.task_failed.send_robust(task, task=context, error=error)
    return Outcome(Verdict.FAILED, problem=problem)


def of_unknown(attempt: Attempt) -> Outcome:
    """The task waits for a worker with newer code. The store decides when to give up."""
    problem = Problem("UnknownTask", registry.unknown_advice(attempt.name))
    delay = backoff.retry_delay(min(_UNKNOWN_DELAY, settings.UNKNOWN_AFTER / 4), 1)
    return Outcome(Verdict.UNKNOWN, problem=problem, delay=delay)


def retries(attempt: Attempt) -> int:
    return attempt.definition.retries_under(StoredOptions.decode(attempt.terms))  # type: ignore[no-any-return]


def retry_delay(attempt: Attempt) -> float:
    try:
        return _policy(attempt).retry_delay(attempt.failures + 1)
    except Exception:
        logger.exception("The `backoff` of %s is broken, so the default applies.", attempt.name)
        return backoff.retry_delay(_FALLBACK_BACKOFF, attempt.failures + 1)


def _is_passing(attempt: Attempt, error: BaseException) -> bool:
    if isinstance(error, Fail | Undecodable):
        return False
    return isinstance(error, (Retry, TaskTimeout, *_policy(attempt).retry_on))


def _policy(attempt: Attempt) -> ResolvedOptions:
    return attempt.definition.policy_under(StoredOptions.decode(attempt.terms))  # type: ignore[no-any-return]
