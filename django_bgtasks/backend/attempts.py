"""Django's signals for one attempt in a worker."""

import logging
from typing import Any

from django.dispatch import Signal
from django.tasks import TaskResultStatus, signals
from django.utils import timezone
from django.utils.json import normalize_json

from django_bgtasks.backend import results
from django_bgtasks.backend.results import Result
from django_bgtasks.exceptions import Fail
from django_bgtasks.store.attempt import Attempt, Problem
from django_bgtasks.worker.engine import verdicts

_LOGGING_RECEIVERS = (id(signals.log_task_started), id(signals.log_task_finished))
_django_logger = logging.getLogger("django.tasks")


def _is_watched() -> bool:
    """Whether anything listens besides Django's own receivers, which log an id and a status."""
    for signal in (signals.task_started, signals.task_finished):
        for receiver in signal.receivers:
            if receiver[0][0] not in _LOGGING_RECEIVERS:
                return True
    return False


def _is_connected(signal: Signal, function: object) -> bool:
    return any(receiver[0][0] == id(function) for receiver in signal.receivers)


class TaskSignals:
    """The attempt's `Announcer`."""

    def __init__(self, attempt: Attempt, sender: type, result: Result) -> None:
        self.attempt, self.sender, self.result = attempt, sender, result
        self.may_query = _is_watched()

    def announce_start(self) -> None:
        self.attempt.announcer = self
        self._send(signals.task_started)

    def normalised(self, value: Any) -> Any:
        """Django fails a task whose result is not JSON. Its work is done, so it is not retried."""
        try:
            return value if value is None else normalize_json(value)
        except (TypeError, ValueError, RecursionError) as error:
            if self.attempt.failures < verdicts.retries(self.attempt):
                raise Fail(f"The result is not JSON: {error}") from error
            raise

    def succeeded(self, value: Any) -> None:
        self._finish(TaskResultStatus.SUCCESSFUL, _return_value=value)

    @property
    def logs_failure(self) -> bool:
        return _django_logger.isEnabledFor(logging.ERROR) and _is_connected(
            signals.task_finished, signals.log_task_finished
        )

    def failed(self, error: BaseException, problem: Problem) -> None:
        errors = [*self.result.errors, results.as_error(problem.type, problem.traceback)]
        try:
            raise error
        except BaseException:
            # Receivers find the exception in `sys.exc_info()`.
            self._finish(TaskResultStatus.FAILED, errors=errors)

    def _finish(self, status: TaskResultStatus, **changes: Any) -> None:
        results.change(self.result, status=status, finished_at=timezone.now(), **changes)
        self._send(signals.task_finished)

    def _send(self, signal: Signal) -> None:
        signal.send_robust(self.sender, task_result=self.result)
