"""Runs one attempt, and leaves its outcome on the job."""

from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from time import monotonic
from typing import Any

from asgiref.sync import sync_to_async
from django.db.transaction import TransactionManagementError

from django_bgtasks import middleware, signals
from django_bgtasks.calls import Terms
from django_bgtasks.codec import decode_call, needs_database
from django_bgtasks.context import context_of
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.job import HANDED_BACK, Job, Outcome, Problem, Verdict, current_job
from django_bgtasks.store import keepalives, outcomes, progress, tables
from django_bgtasks.store.transactions import write_transaction
from django_bgtasks.worker import blame, event_loops, force, logs, verdicts
from django_bgtasks.worker.database import OUTAGES
from django_bgtasks.worker.logs import logger
from django_bgtasks.worker.loop import news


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

    def run(self, job: Job, tidy: Callable[[], None] = _leave_alone) -> BaseException | None:
        """`tidy` puts the thread's connections in order, before anything else may use them."""
        current_job.set(job)
        call = self._call_atomically if job.definition.is_atomic else self._call
        began = monotonic()
        try:
            if self.has_middleware or signals.task_started.receivers:
                with self._wrappers(job):
                    result = call(job)
            else:
                result = call(job)
            tidy()
        except BaseException as error:
            with suppress(TransactionManagementError):
                tidy()
            job.duration = monotonic() - began
            self._fail(job, error)
            return error
        job.duration = monotonic() - began
        if job.before_end is not None:
            job.before_end()
        if signals.task_succeeded.receivers or logger.isEnabledFor(self.success_level):
            self._announce_success(job, result)
        if job.announcer is not None:
            job.announcer.succeeded(result)
        return None

    async def arun(self, job: Job) -> BaseException | None:
        current_job.set(job)
        began = monotonic()
        try:
            if self.has_middleware or signals.task_started.receivers:
                async with AsyncExitStack() as stack:
                    captured = Terms.decode(job.terms).captured
                    await middleware.aenter_all(stack, context_of(job), captured)
                    if signals.task_started.receivers:
                        await sync_to_async(self._announce_start)(job)
                    result = await self._acall(job)
            else:
                result = await self._acall(job)
        except BaseException as error:
            job.duration = monotonic() - began
            # Receivers and log handlers may use the ORM, which the event loop's thread cannot.
            await sync_to_async(self._fail)(job, error)
            return error
        job.duration = monotonic() - began
        if job.before_end is not None:
            await sync_to_async(job.before_end)()
        if signals.task_succeeded.receivers or logger.isEnabledFor(self.success_level):
            await sync_to_async(self._announce_success)(job, result)
        if (announcer := job.announcer) is not None:
            if announcer.may_query:
                await sync_to_async(announcer.succeeded)(result)
            else:
                announcer.succeeded(result)
        return None

    def _call(self, job: Job) -> Any:
        args, kwargs = decode_call(job.payload)
        loop = event_loops.running()
        try:
            job.in_body = True
            result = job.definition.function(*args, **kwargs)
        finally:
            job.in_body = False
            if job.interruption is not None:
                force.let_land()
            if event_loops.running() is not loop:
                event_loops.restore(loop)
        job.outcome = verdicts.of_result(job, result)
        return result

    async def _acall(self, job: Job) -> Any:
        if needs_database(job.payload):
            args, kwargs = await sync_to_async(decode_call)(job.payload)
        else:
            args, kwargs = decode_call(job.payload)
        if job.terms is not None and Terms.decode(job.terms).has_checkpoint:
            # Read now, so that the property needs no query on the event loop.
            await context_of(job).alast_checkpoint()
        try:
            job.in_body = True
            result = await job.definition.function(*args, **kwargs)
        finally:
            job.in_body = False
        job.outcome = verdicts.of_result(job, result)
        return result

    def _call_atomically(self, job: Job) -> Any:
        """The body's writes and the record of its success commit together, or not at all."""
        job.is_atomic = True
        db = tables.connection()
        with ExitStack() as stack:
            try:
                stack.enter_context(write_transaction())
                keepalives.demand(db)
            except OUTAGES as error:
                raise _NeverBegan from error
            # First in line, so that an error in one of the body's own callbacks cannot hide it.
            db.on_commit(lambda: setattr(job, "is_recorded", True))
            result = self._call(job)
            # Under REPEATABLE READ, writing it here would clash with the worker's earlier writes.
            reading, job.progress = job.progress, None
            if outcomes.record([job], wait=True).lost:
                raise ClaimLost("Another worker has taken the task over.")
        job.is_recorded = True
        if reading is not None:
            progress.write({job: reading})
        return result

    def _wrappers(self, job: Job) -> ExitStack:
        with ExitStack() as stack:
            middleware.enter_all(stack, context_of(job), Terms.decode(job.terms).captured)
            self._announce_start(job)
            return stack.pop_all()

    def _announce_start(self, job: Job) -> None:
        signals.task_started.send_robust(job.definition.task, task=context_of(job))

    def _announce_success(self, job: Job, result: Any) -> None:
        logger.log(self.success_level, "%s #%d succeeded in %.3f s", job.name, job.id, job.duration)
        signals.task_succeeded.send_robust(job.definition.task, task=context_of(job), result=result)

    def _fail(self, job: Job, error: BaseException) -> None:
        # The task may have configured logging anew, if only by importing the project's wsgi.py.
        logs.enable()
        if job.before_end is not None:
            job.before_end()
        if isinstance(error, _NeverBegan):
            if news.is_fresh(_NeverBegan):
                logger.warning("%s #%d goes back unstarted: %s", job.name, job.id, error.__cause__)
            job.outcome = HANDED_BACK
        elif job.is_recorded:
            message = "%s #%d committed, but what ran after the commit failed."
            logger.error(message, job.name, job.id, exc_info=error)
        elif blame.is_blameless(job, error):
            problem = Problem.of(error)
            message = "%s #%d was stopped on attempt %d, and spends no retry: %s"
            logger.info(message, job.name, job.id, job.attempt, problem.message)
            job.outcome = Outcome(Verdict.INTERRUPTED, problem=problem)
        else:
            job.outcome = verdicts.of_error(job, error)
