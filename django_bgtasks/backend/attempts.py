"""Runs the function of a Django task in a worker, and sends Django's signals around it."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import Error
from django.utils import timezone
from django.utils.log import RequireDebugTrue

from django_bgtasks import tracing
from django_bgtasks.backend.framework import (
    LOGGER_NAME,
    TaskContext,
    TaskResultStatus,
    normalize_json,
    signals,
)
from django_bgtasks.backend.results import DjangoTask, Result, Results, as_error, change
from django_bgtasks.exceptions import Fail
from django_bgtasks.store import running_rows
from django_bgtasks.store.attempt import Attempt, Problem
from django_bgtasks.worker.engine import outcomes

_LOGGING_RECEIVERS = {id(signals.log_task_started), id(signals.log_task_finished)}
_django_logger = logging.getLogger(LOGGER_NAME)


class Caller:
    """Calls one task's function for the attempts that were sent to one backend, the `sender`."""

    def __init__(self, task: DjangoTask, sender: type, alias: str, queue_name: str) -> None:
        self.results = Results(task, alias, queue_name)
        self._function, self._takes_context, self._sender = task.func, task.takes_context, sender

    def call(self, attempt: Attempt, args: Sequence[object], kwargs: dict[str, object]) -> object:
        announcer = Announcer(attempt, self._sender, self.results, args, kwargs)
        if self._takes_context or announcer.may_query:
            self._fill_in_and_start(announcer)
        else:
            announcer.started()
        if self._takes_context:
            args = (TaskContext(task_result=announcer.result), *args)
        return announcer.as_json(self._function(*args, **kwargs))

    async def acall(
        self, attempt: Attempt, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        announcer = Announcer(attempt, self._sender, self.results, args, kwargs)
        if announcer.may_query or (self._takes_context and not self._fill_in_from_cache(announcer)):
            await sync_to_async(self._fill_in_and_start)(announcer)
        else:
            announcer.started()
        if self._takes_context:
            args = (TaskContext(task_result=announcer.result), *args)
        return announcer.as_json(await self._function(*args, **kwargs))

    def _fill_in_and_start(self, announcer: "Announcer") -> None:
        with suppress(Error):  # An outage leaves the result incomplete, and the task still runs.
            if row := running_rows.read(announcer.attempt):
                self.results.fill_in(announcer.result, row)
        announcer.started()

    def _fill_in_from_cache(self, announcer: "Announcer") -> bool:
        """Return False if that needs a query, which the event loop's thread cannot make."""
        if (row := running_rows.cached(announcer.attempt)) is None or row.error_type:
            return False
        self.results.fill_in(announcer.result, row)
        return True


class Announcer:
    """Sends Django's signals for one attempt. The worker calls `succeeded` or `failed`."""

    def __init__(
        self,
        attempt: Attempt,
        sender: type,
        results: Results,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> None:
        self.attempt, self._sender, self._results = attempt, sender, results
        self._args, self._kwargs, self._started_at = args, kwargs, timezone.now()
        self._result: Result | None = None
        self.may_query = _has_other_receivers()
        # Sending a signal takes longer than a short task, so one that reaches nobody is not sent.
        self._is_heard = self.may_query or _is_info_logged()

    @property
    def result(self) -> Result:
        """Made on first use, as it takes longer to make than a short task takes to run."""
        # Not a `cached_property`, which before Python 3.12 has one lock for all threads.
        if self._result is None:
            self._result = self._results.of_attempt(
                self.attempt, self._args, self._kwargs, self._started_at
            )
        return self._result

    def started(self) -> None:
        self.attempt.announcer = self
        if self._is_heard:
            signals.task_started.send_robust(self._sender, task_result=self.result)

    def as_json(self, value: object) -> object:
        """Return the result as JSON, or fail as Django does. The work is done, so do not retry."""
        try:
            return value if value is None else normalize_json(value)
        except (TypeError, ValueError, RecursionError) as error:
            if outcomes.has_retries_left(self.attempt):
                raise Fail(f"The result is not JSON: {error}") from error
            raise

    def succeeded(self, value: object) -> None:
        is_heard = self._is_heard or _has_other_receivers()
        if is_heard or self._result is not None:
            status = TaskResultStatus.SUCCESSFUL
            change(self.result, status=status, finished_at=timezone.now(), _return_value=value)
        if is_heard:
            signals.task_finished.send_robust(self._sender, task_result=self.result)

    @property
    def logs_failure(self) -> bool:
        logger_id = id(signals.log_task_finished)
        is_connected = any(each[0][0] == logger_id for each in signals.task_finished.receivers)
        return is_connected and _django_logger.isEnabledFor(logging.ERROR)

    def failed(self, error: BaseException, problem: Problem) -> None:
        errors = [*self.result.errors, as_error(problem.type, problem.traceback)]
        change(
            self.result, status=TaskResultStatus.FAILED, finished_at=timezone.now(), errors=errors
        )
        try:
            raise error
        except BaseException:
            # Receivers find the exception in `sys.exc_info()`.
            signals.task_finished.send_robust(self._sender, task_result=self.result)


def _is_info_logged() -> bool:
    """Return whether Django's INFO records may get anywhere. By default they need `DEBUG`."""
    if not _django_logger.isEnabledFor(logging.INFO):
        return False
    # Sentry takes records before any handler does.
    if _django_logger.filters or tracing.is_sentry_imported():
        return True
    logger: logging.Logger | None = _django_logger
    while logger is not None:
        for handler in logger.handlers:
            if handler.level <= logging.INFO and (
                RequireDebugTrue not in map(type, handler.filters) or settings.DEBUG
            ):
                return True
        logger = logger.parent if logger.propagate else None
    return False


def _has_other_receivers() -> bool:
    """Return whether anything listens besides Django's loggers, which need no complete result."""
    # `receivers` is undocumented, but `has_listeners()` is always true, because of those loggers.
    # tests/backend/test_backend.py fails if its layout changes.
    for receiver in signals.task_started.receivers + signals.task_finished.receivers:
        if receiver[0][0] not in _LOGGING_RECEIVERS:
            return True
    return False
