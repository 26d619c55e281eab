"""What the end of a task's body means: the outcome to record, the log line and the signal."""

import logging
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from django.conf import settings as django_settings

from django_bgtasks import backoff, codec, registry, signals
from django_bgtasks.calls import Terms
from django_bgtasks.conf import settings
from django_bgtasks.context import context_of
from django_bgtasks.definition import Policy
from django_bgtasks.exceptions import (
    Fail,
    Interruption,
    Retry,
    Snooze,
    TaskTimeout,
    Undecodable,
)
from django_bgtasks.job import SUCCEEDED, Job, Outcome, Problem, Verdict
from django_bgtasks.worker.logs import logger

_FALLBACK_BACKOFF = 30.0
_UNKNOWN_DELAY = 5.0


def success_level() -> int:
    """A line for each task is welcome in development, and noise in production."""
    return logging.INFO if django_settings.DEBUG else logging.DEBUG


def of_result(job: Job, result: Any) -> Outcome:
    if job.was_forced:
        # The body swallowed what was raised into it, which changes nothing.
        job.safe_point()
    if result is None:
        return SUCCEEDED
    if result is False and job.definition.policy.retry_on_false:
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
        if job.announcer is not None:
            # Django's tasks have no way to succeed without their result.
            raise Fail(f"The result is lost: {error}") from error
        logger.warning("%s #%d succeeded, but its result is lost: %s", job.name, job.id, error)
        return Outcome(Verdict.SUCCEEDED, problem=Problem.of(error))


def of_error(job: Job, error: BaseException) -> Outcome:
    """Return the outcome of an attempt that raised `error`, and announce it."""
    error = job.reason_for(error)
    line = (job.name, job.id, job.attempt)
    if isinstance(error, Snooze):
        logger.log(success_level(), "%s #%d snoozes for %g s", job.name, job.id, error.delay)
        return Outcome(Verdict.SNOOZED, delay=error.delay)
    problem = Problem.of(error)
    if isinstance(error, Interruption) and not isinstance(error, TaskTimeout):
        logger.info("%s #%d was stopped on attempt %d: %s", *line, problem.message)
        return Outcome(Verdict.INTERRUPTED, problem=problem)

    is_expected = isinstance(error, Fail | Retry)
    cause = f"{problem.type}: {problem.message}"
    trace = None if is_expected else error
    task, context = job.definition.task, context_of(job)
    if _is_passing(job, error) and job.failures < retries(job):
        delay = error.delay if isinstance(error, Retry) else None
        delay = retry_delay(job) if delay is None else delay
        message = "%s #%d failed on attempt %d, and runs again in %.3g s: %s"
        logger.warning(message, *line, delay, cause, exc_info=trace)
        signals.task_retrying.send_robust(task, task=context, error=error, delay=delay)
        return Outcome(Verdict.RETRY, problem=problem, delay=delay)
    # An error tracker must see each failure once.
    level = logging.WARNING if job.announcer and job.announcer.logs_failure else logging.ERROR
    logger.log(level, "%s #%d failed on attempt %d: %s", *line, cause, exc_info=trace)
    if job.announcer is not None:
        job.announcer.failed(error, problem)
    signals.task_failed.send_robust(task, task=context, error=error)
    return Outcome(Verdict.FAILED, problem=problem)


def of_unknown(job: Job) -> Outcome:
    """The task waits for a worker with newer code. The store decides when to give up."""
    problem = Problem("UnknownTask", registry.unknown_advice(job.name))
    delay = backoff.retry_delay(min(_UNKNOWN_DELAY, settings.UNKNOWN_AFTER / 4), 1)
    return Outcome(Verdict.UNKNOWN, problem=problem, delay=delay)


def retries(job: Job) -> int:
    return job.definition.retries_under(Terms.decode(job.terms))  # type: ignore[no-any-return]


def retry_delay(job: Job) -> float:
    try:
        return _policy(job).retry_delay(job.failures + 1)
    except Exception:
        logger.exception("The `backoff` of %s is broken, so the default applies.", job.name)
        return backoff.retry_delay(_FALLBACK_BACKOFF, job.failures + 1)


def _is_passing(job: Job, error: BaseException) -> bool:
    if isinstance(error, Fail | Undecodable):
        return False
    return isinstance(error, (Retry, TaskTimeout, *_policy(job).retry_on))


def _policy(job: Job) -> Policy:
    return job.definition.policy_under(Terms.decode(job.terms))  # type: ignore[no-any-return]
