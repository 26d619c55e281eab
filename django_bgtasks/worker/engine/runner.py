"""Runs one attempt, and leaves its outcome on the attempt."""

from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from time import monotonic
from typing import Any

from asgiref.sync import sync_to_async
from django.db.transaction import TransactionManagementError

from django_bgtasks import middleware, signals
from django_bgtasks.codec import decode_call, needs_database
from django_bgtasks.context import context_of
from django_bgtasks.db import keepalives
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.transactions import write_transaction
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.store import complete, progress
from django_bgtasks.store.attempt import (
    HANDED_BACK,
    Attempt,
    Outcome,
    Problem,
    Verdict,
    current_attempt,
)
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.worker import logs
from django_bgtasks.worker.database import OUTAGES
from django_bgtasks.worker.engine import blame, event_loops, force, verdicts
from django_bgtasks.worker.logs import logger
from django_bgtasks.worker.loop import log_throttle


class _NeverBegan(BaseException):
    """An atomic task could not open its transaction."""


def _leave_alone() -> None:
    pass


class Runner:
    """Runs one attempt: decodes the arguments, calls the function, and sets the outcome.

    Call its methods in a fresh context. Each returns what the attempt raised, if anything.
    """

    def __init__(self) -> None:
        logs.enable()
        logs.label_records()
        self.has_middleware = bool(middleware.installed())
        self.success_level = verdicts.success_level()

    def run(
        self, attempt: Attempt, tidy: Callable[[], None] = _leave_alone
    ) -> BaseException | None:
        """`tidy` puts the thread's connections in order, before anything else may use them."""
        current_attempt.set(attempt)
        call = self._call_atomically if attempt.definition.is_atomic else self._call
        began = monotonic()
        try:
            if self.has_middleware or signals.task_started.receivers:
                with self._wrappers(attempt):
                    result = call(attempt)
            else:
                result = call(attempt)
            tidy()
        except BaseException as error:
            with suppress(TransactionManagementError):
                tidy()
            attempt.duration = monotonic() - began
            self._fail(attempt, error)
            return error
        attempt.duration = monotonic() - began
        if attempt.before_end is not None:
            attempt.before_end()
        if signals.task_succeeded.receivers or logger.isEnabledFor(self.success_level):
            self._announce_success(attempt, result)
        if attempt.announcer is not None:
            attempt.announcer.succeeded(result)
        return None

    async def arun(self, attempt: Attempt) -> BaseException | None:
        current_attempt.set(attempt)
        began = monotonic()
        try:
            if self.has_middleware or signals.task_started.receivers:
                async with AsyncExitStack() as stack:
                    captured = StoredOptions.decode(attempt.terms).captured
                    await middleware.aenter_all(stack, context_of(attempt), captured)
                    if signals.task_started.receivers:
                        await sync_to_async(self._announce_start)(attempt)
                    result = await self._acall(attempt)
            else:
                result = await self._acall(attempt)
        except BaseException as error:
            attempt.duration = monotonic() - began
            # Receivers and log handlers may use the ORM, which the event loop's thread cannot.
            await sync_to_async(self._fail)(attempt, error)
            return error
        attempt.duration = monotonic() - began
        if attempt.before_end is not None:
            await sync_to_async(attempt.before_end)()
        if signals.task_succeeded.receivers or logger.isEnabledFor(self.success_level):
            await sync_to_async(self._announce_success)(attempt, result)
        if (announcer := attempt.announcer) is not None:
            if announcer.may_query:
                await sync_to_async(announcer.succeeded)(result)
            else:
                announcer.succeeded(result)
        return None

    def _call(self, attempt: Attempt) -> Any:
        args, kwargs = decode_call(attempt.payload)
        loop = event_loops.running()
        try:
            attempt.in_body = True
            result = attempt.definition.function(*args, **kwargs)
        finally:
            attempt.in_body = False
            if attempt.interruption is not None:
                force.let_land()
            if event_loops.running() is not loop:
                event_loops.restore(loop)
        attempt.outcome = verdicts.of_result(attempt, result)
        return result

    async def _acall(self, attempt: Attempt) -> Any:
        if needs_database(attempt.payload):
            args, kwargs = await sync_to_async(decode_call)(attempt.payload)
        else:
            args, kwargs = decode_call(attempt.payload)
        if attempt.terms is not None and StoredOptions.decode(attempt.terms).has_checkpoint:
            # Read now, so that the property needs no query on the event loop.
            await context_of(attempt).alast_checkpoint()
        try:
            attempt.in_body = True
            result = await attempt.definition.function(*args, **kwargs)
        finally:
            attempt.in_body = False
        attempt.outcome = verdicts.of_result(attempt, result)
        return result

    def _call_atomically(self, attempt: Attempt) -> Any:
        """The body's writes and the record of its success commit together, or not at all."""
        attempt.is_atomic = True
        db = queue_connection()
        with ExitStack() as stack:
            try:
                stack.enter_context(write_transaction())
                keepalives.demand(db)
            except OUTAGES as error:
                raise _NeverBegan from error
            # First in line, so that an error in one of the body's own callbacks cannot hide it.
            db.on_commit(lambda: setattr(attempt, "is_recorded", True))
            result = self._call(attempt)
            # Under REPEATABLE READ, writing it here would clash with the worker's earlier writes.
            reading, attempt.progress = attempt.progress, None
            if complete.record([attempt], wait=True).lost:
                raise ClaimLost("Another worker has taken the task over.")
        attempt.is_recorded = True
        if reading is not None:
            progress.write({attempt: reading})
        return result

    def _wrappers(self, attempt: Attempt) -> ExitStack:
        with ExitStack() as stack:
            middleware.enter_all(
                stack, context_of(attempt), StoredOptions.decode(attempt.terms).captured
            )
            self._announce_start(attempt)
            return stack.pop_all()

    def _announce_start(self, attempt: Attempt) -> None:
        signals.task_started.send_robust(attempt.definition.task, task=context_of(attempt))

    def _announce_success(self, attempt: Attempt, result: Any) -> None:
        logger.log(
            self.success_level,
            "%s #%d succeeded in %.3f s",
            attempt.name,
            attempt.id,
            attempt.duration,
        )
        signals.task_succeeded.send_robust(
            attempt.definition.task, task=context_of(attempt), result=result
        )

    def _fail(self, attempt: Attempt, error: BaseException) -> None:
        # The task may have configured logging anew, if only by importing the project's wsgi.py.
        logs.enable()
        if attempt.before_end is not None:
            attempt.before_end()
        if isinstance(error, _NeverBegan):
            if log_throttle.allows(_NeverBegan):
                logger.warning(
                    "%s #%d goes back unstarted: %s", attempt.name, attempt.id, error.__cause__
                )
            attempt.outcome = HANDED_BACK
        elif attempt.is_recorded:
            message = "%s #%d committed, but what ran after the commit failed."
            logger.error(message, attempt.name, attempt.id, exc_info=error)
        elif blame.is_blameless(attempt, error):
            problem = Problem.of(error)
            message = "%s #%d was stopped on attempt %d, and spends no retry: %s"
            logger.info(message, attempt.name, attempt.id, attempt.number, problem.message)
            attempt.outcome = Outcome(Verdict.INTERRUPTED, problem=problem)
        else:
            attempt.outcome = verdicts.of_error(attempt, error)
