"""Runs one attempt, and leaves its outcome on the attempt."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from time import monotonic

from asgiref.sync import sync_to_async
from django.db.transaction import TransactionManagementError

from django_bgtasks import middleware, tracing
from django_bgtasks.codec import decode_call, needs_database
from django_bgtasks.context import context_of
from django_bgtasks.signals import task_started, task_succeeded
from django_bgtasks.store.attempt import HANDED_BACK, Attempt, Outcome, current_attempt
from django_bgtasks.worker import logs
from django_bgtasks.worker.engine import atomic, event_loops, force, outcomes
from django_bgtasks.worker.logs import logger
from django_bgtasks.worker.loop import log_throttle


class Runner:
    """Runs one attempt: calls the task's function inside its middleware, and sets the outcome.

    Call `run` or `arun` in a fresh context. Each returns what the attempt raised, if anything.
    Both end in `_succeed` or `_fail`.
    """

    def __init__(self) -> None:
        logs.enable()
        logs.label_records()
        logs.repeats.reset()
        self._has_middleware = bool(middleware.installed())
        self._success_level = outcomes.success_level()
        # What was logged inside an attempt's middleware, which may yet raise something else.
        self._logged: dict[Attempt, tuple[BaseException, Outcome]] = {}
        # Chosen once, so that a project without Sentry pays nothing for each attempt.
        self.run, self.arun = self._run, self._arun
        if tracing.is_sentry_imported():
            if sentry := tracing.active_sentry():
                sentry.keep_project_scope()
            self.run, self.arun = self._run_traced, self._arun_traced

    def _run_traced(self, attempt: Attempt, tidy: Callable[[], None]) -> BaseException | None:
        with tracing.wrap(attempt):
            return self._run(attempt, tidy)

    async def _arun_traced(self, attempt: Attempt) -> BaseException | None:
        with tracing.wrap(attempt):
            return await self._arun(attempt)

    def _run(self, attempt: Attempt, tidy: Callable[[], None]) -> BaseException | None:
        """Run a sync task. `tidy` cleans up the thread's connections before receivers use them."""
        current_attempt.set(attempt)
        call = _call_atomically if attempt.definition.is_atomic else _call
        began = monotonic()
        try:
            if self._has_middleware or task_started.receivers:
                with ExitStack() as stack:
                    try:
                        middleware.enter_all(stack, context_of(attempt), attempt.stored.captured)
                        _announce_start(attempt)
                        result = call(attempt)
                    except BaseException as error:
                        self._log_in_middleware(attempt, error)
                        raise
            else:
                result = call(attempt)
            tidy()
        except BaseException as error:
            with suppress(TransactionManagementError):
                tidy()
            return self._fail(attempt, monotonic() - began, error)
        self._succeed(attempt, monotonic() - began, result)
        return None

    async def _arun(self, attempt: Attempt) -> BaseException | None:
        """Run an async task. Whatever may use the ORM runs on a thread, off the event loop."""
        current_attempt.set(attempt)
        began = monotonic()
        try:
            if self._has_middleware or task_started.receivers:
                async with AsyncExitStack() as stack:
                    try:
                        await middleware.aenter_all(
                            stack, context_of(attempt), attempt.stored.captured
                        )
                        if task_started.receivers:
                            await sync_to_async(_announce_start)(attempt)
                        result = await _acall(attempt)
                    except BaseException as error:
                        await sync_to_async(self._log_in_middleware)(attempt, error)
                        raise
            else:
                result = await _acall(attempt)
        except BaseException as error:
            return await sync_to_async(self._fail)(attempt, monotonic() - began, error)
        duration = monotonic() - began
        if (
            attempt.before_end is not None
            or task_succeeded.receivers
            or logger.isEnabledFor(self._success_level)
            or (attempt.announcer is not None and attempt.announcer.may_query)
        ):
            await sync_to_async(self._succeed)(attempt, duration, result)
        else:
            self._succeed(attempt, duration, result)
        return None

    def _succeed(self, attempt: Attempt, duration: float, result: object) -> None:
        attempt.duration = duration
        if attempt.before_end is not None:
            attempt.before_end()
        if logger.isEnabledFor(self._success_level):
            message = "%s #%d succeeded in %.3f s"
            logger.log(self._success_level, message, attempt.name, attempt.id, duration)
        if task_succeeded.receivers:
            sender = attempt.definition.task
            task_succeeded.send_robust(sender, task=context_of(attempt), result=result)
        if attempt.announcer is not None:
            attempt.announcer.succeeded(result)

    def _log_in_middleware(self, attempt: Attempt, error: BaseException) -> None:
        """Log a failure while the middleware's request id or tenant is still set."""
        if self._has_middleware and not (
            attempt.is_recorded or isinstance(error, atomic.NeverBegan)
        ):
            logs.enable()
            self._logged[attempt] = error, outcomes.decide(attempt, error)

    def _fail(self, attempt: Attempt, duration: float, error: BaseException) -> BaseException:
        attempt.duration = duration
        logged = self._logged.pop(attempt, None)
        # The task may have configured logging again, if only by importing the project's wsgi.py.
        logs.enable()
        if attempt.before_end is not None:
            attempt.before_end()
        if isinstance(error, atomic.NeverBegan):
            if log_throttle.allows(atomic.NeverBegan):
                message = "%s #%d could not begin its transaction, and goes back to its queue: %s"
                logger.warning(message, attempt.name, attempt.id, error.__cause__)
            attempt.outcome = HANDED_BACK
        elif attempt.is_recorded:
            message = "%s #%d committed, but code that ran after the commit failed."
            logger.error(message, attempt.name, attempt.id, exc_info=error)
        elif logged is not None and logged[0] is error:
            attempt.outcome = logged[1]
            outcomes.announce(attempt, *logged)
        else:
            attempt.outcome = outcomes.of_error(attempt, error)
        return error


def _call(attempt: Attempt) -> object:
    args, kwargs = decode_call(attempt.payload)
    loop = event_loops.running()
    try:
        attempt.in_body = True
        result = attempt.definition.function(*args, **kwargs)
    finally:
        attempt.in_body = False
        if attempt.interruption is not None:
            force.await_injection()
        # Not left to `tidy`, as middleware and an atomic task's commit use the ORM before that.
        if event_loops.running() is not loop:
            event_loops.restore(loop)
    attempt.outcome = outcomes.of_result(attempt, result)
    return result


_call_atomically = partial(atomic.call, _call)


async def _acall(attempt: Attempt) -> object:
    args: Sequence[object]
    if needs_database(attempt.payload):
        # Through the context, so that its `args` and `kwargs` need no query on the event loop.
        task = context_of(attempt)
        args, kwargs = await sync_to_async(lambda: (task.args, task.kwargs))()
    else:
        args, kwargs = decode_call(attempt.payload)
    if attempt.terms is not None and attempt.stored.has_checkpoint:
        # Read it now, so that `last_checkpoint` needs no query on the event loop.
        await context_of(attempt).alast_checkpoint()
    try:
        attempt.in_body = True
        result = await attempt.definition.function(*args, **kwargs)
    finally:
        attempt.in_body = False
    attempt.outcome = outcomes.of_result(attempt, result)
    return result


def _announce_start(attempt: Attempt) -> None:
    task_started.send_robust(attempt.definition.task, task=context_of(attempt))
