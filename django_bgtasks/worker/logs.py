"""Sets up a worker's logging, and labels each record with the task that it comes from."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from logging.handlers import WatchedFileHandler
from threading import Lock
from typing import TYPE_CHECKING

from django.db.models.signals import class_prepared
from django.dispatch import receiver

from django_bgtasks import tracing
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.store.attempt import Problem, current_attempt

if TYPE_CHECKING:
    from django_bgtasks.store.complete import Failure
    from django_bgtasks.store.stats import Tallies

logger = logging.getLogger("django_bgtasks.tasks")
# Nobody disables this logger by name, so it shows when `disable_existing_loggers` was applied.
_canary = logging.getLogger("django_bgtasks.canary")
# How many failures of one task function, with one type of error, a process logs at each level.
LINES_A_MINUTE = 20


@dataclass
class _Minute:
    """Counts the failures of one kind since a minute began."""

    began: float
    count: int = 0


class Repeats:
    """Keeps one error that fails thousands of tasks from filling the log."""

    def __init__(self) -> None:
        self._minutes: dict[tuple[int, str, str], _Minute] = {}
        self._lock = Lock()

    def reset(self) -> None:
        self._minutes = {}

    def note_for(self, level: int, name: str, error_type: str) -> str | None:
        """Count a failure. Return what to add to its line, or None if it is not to be logged."""
        kind, now, note = (level, name, error_type), real_monotonic(), ""
        with self._lock:
            minute = self._minutes.get(kind)
            if minute is None or now - minute.began >= 60:
                if minute is not None and minute.count > LINES_A_MINUTE:
                    note = f" ({minute.count - LINES_A_MINUTE:,} like it were not logged)"
                minute = self._minutes[kind] = _Minute(now)
            minute.count += 1
            if minute.count == LINES_A_MINUTE:
                return " (more like it in this minute are stored, but not logged)"
            return note if minute.count < LINES_A_MINUTE else None


repeats = Repeats()


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A line break in a task's own text must not pass for a new log line.
        return super().formatMessage(record).replace("\r", "\\r").replace("\n", "\\n")


# Models load after LOGGING is applied, and before a `ready()` can disable a logger on purpose.
@receiver(class_prepared)
def enable(**kwargs: object) -> None:
    """Enable our loggers again, if a configuration disabled all those that it does not name."""
    if _canary.disabled:
        for name, each in logging.root.manager.loggerDict.copy().items():
            if name.partition(".")[0] == "django_bgtasks" and isinstance(each, logging.Logger):
                each.disabled = False


def configure(logfile: str | None, verbosity: int) -> None:
    """Set the level, and add a handler for `logfile`, or for stderr if the project has none."""
    enable()
    ours = logging.getLogger("django_bgtasks")
    if verbosity != 1 or ours.level == logging.NOTSET:
        ours.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
    handler: logging.Handler
    if logfile is not None:
        handler = WatchedFileHandler(logfile, encoding="utf-8", errors="backslashreplace")
        (logging.getLogger() if ours.propagate else ours).addHandler(handler)
    elif not ours.hasHandlers():
        ours.addHandler(handler := logging.StreamHandler())
    else:
        return
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))


@cache
def label_records() -> None:
    """From now on, label each record that a task logs with its name, id and attempt."""
    make_record = logging.getLogRecordFactory()

    def make_labelled_record(*args: object, **kwargs: object) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (attempt := current_attempt.get()) is not None:
            vars(record).update(_labels(attempt.name, attempt.id, attempt.number))
        return record

    logging.setLogRecordFactory(make_labelled_record)


def _labels(name: str, task_id: int, attempt: int) -> dict[str, object]:
    # Prefixed, as `logging` refuses a project's own `extra` of the same name.
    return {"bgtask_name": name, "bgtask_id": task_id, "bgtask_attempt": attempt}


def log_failure(
    level: int,
    name: str,
    task_id: int,
    attempt: int,
    problem: Problem,
    *,
    error: BaseException | None = None,
    traceback: str = "",
    retry_delay: float | None = None,
) -> None:
    """Log a failed attempt, with its `error`, or else the text of a `traceback`."""
    note = repeats.note_for(level, name, problem.type)
    if note is None or not logger.isEnabledFor(level):
        return
    if retry_delay is not None:
        note = f", and runs again in {retry_delay:.3g} s{note}"
    message = "%s #%d failed on attempt %d%s: %s: %s"
    values = name, task_id, attempt, note, problem.type, problem.message
    exc_info = (type(error), error, error.__traceback__) if error is not None else None
    path, line, function, _ = logger.findCaller()
    record = logger.makeRecord(logger.name, level, path, line, message, values, exc_info, function)
    vars(record).update(_labels(name, task_id, attempt), bgtask_error=problem.type)
    # Formatters show this text as they would an exception's traceback.
    record.exc_text = traceback.rstrip() or None
    logger.handle(record)


def report_failures(failures: "Iterable[Failure]", tallies: "Tallies") -> None:
    """Log and count the final failures that the runner did not see, such as crashes."""
    for row, problem in failures:
        log_failure(
            logging.ERROR, row.name, row.id, row.attempts, problem, traceback=problem.traceback
        )
        if sentry := tracing.active_sentry():
            sentry.report_problem(row.name, row.id, row.attempts, problem)
        tallies.count_failures([row])
