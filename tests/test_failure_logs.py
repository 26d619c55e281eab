"""What the log and the row say of a failure."""

import logging
import threading
import traceback
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

from django_bgtasks import Retry, Snooze, current_task
from django_bgtasks.signals import task_failed
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, fresh, in_coroutine, raising

pytestmark = [pytest.mark.django_db, pytest.mark.once]

both_kinds = pytest.mark.parametrize("kind", [lambda body: body, in_coroutine])
request_id = ContextVar("request_id", default=None)
local = threading.local()


class Labels:
    @contextmanager
    def wrap(self, task, captured):
        token, local.tenant = request_id.set("r1"), "acme"
        try:
            yield
        except BlockingIOError:
            raise Snooze(60) from None
        finally:
            request_id.reset(token)
            del local.tenant


@pytest.fixture
def lines(settings, caplog):
    """The level of each failure's line, with the request id and tenant that a filter finds."""
    settings.BGTASKS = {"MIDDLEWARE": [f"{__name__}.Labels"]}
    found = []

    def note(record):
        if record.levelno >= logging.WARNING:
            found.append((record.levelname, request_id.get(), getattr(local, "tenant", None)))
        return True

    caplog.handler.addFilter(note)
    yield found
    caplog.handler.removeFilter(note)


def test_a_failure_is_logged_once_inside_the_middleware(lines):
    enqueue(raising(ValueError("no")), retries=1)
    run_tasks(delayed=True)

    assert lines == [("WARNING", "r1", "acme"), ("ERROR", "r1", "acme")]


def test_an_async_failure_is_logged_once_in_the_middlewares_context(lines):
    enqueue(in_coroutine(raising(ValueError("no"))), retries=1)
    run_tasks(delayed=True)

    assert [line[:2] for line in lines] == [("WARNING", "r1"), ("ERROR", "r1")]


@both_kinds
@pytest.mark.usefixtures("lines")
def test_middleware_still_decides_the_outcome_by_raising_something_else(kind):
    task = enqueue(kind(raising(BlockingIOError())))
    run_tasks()

    assert fresh(task).status == "scheduled"


@both_kinds
def test_a_retry_keeps_its_cause(kind, caplog):
    def body():
        raise Retry(60) from ConnectionError("The bank is down.")

    task = enqueue(kind(body), retries=1)
    run_tasks()

    [record] = [each for each in caplog.records if each.levelname == "WARNING"]
    assert "ConnectionError: The bank is down." in record.getMessage()
    assert isinstance(record.exc_info[1].__cause__, ConnectionError)
    assert str(fresh(task).error) == "ConnectionError: The bank is down."
    assert "The task asked to be retried." in task.error.traceback


def test_repeats_of_one_error_are_all_stored_but_not_all_logged(caplog):
    tasks = [enqueue(raising(ValueError(number))) for number in range(25)]
    enqueue(raising(KeyError("another")))
    run_tasks()

    *repeats, other = [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]
    assert (len(repeats), "KeyError" in other) == (20, True)
    assert "stored, but not logged" in repeats[-1]
    assert [fresh(task).error.message for task in tasks] == [str(number) for number in range(25)]


def test_each_stored_traceback_is_the_one_that_python_would_print():
    def body():
        number = current_task().id
        try:
            try:
                {"a": 1}[number] if number % 2 else int(f"x{number}")
            except Exception as error:
                error.add_note(f"Note {number}")
                raise ExceptionGroup(f"Group {number}", [error, OSError()]) from None
        except Exception as group:
            raise RuntimeError(number) from group

    def note(task, error, **kwargs):
        printed[task.id] = "".join(traceback.format_exception(error))

    printed, tasks = {}, [enqueue(body) for _ in range(4)]
    task_failed.connect(note)
    try:
        run_tasks()
    finally:
        task_failed.disconnect(note)

    assert {task.id: fresh(task).error.traceback for task in tasks} == printed
