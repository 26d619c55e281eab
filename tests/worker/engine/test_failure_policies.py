import logging
from datetime import timedelta

import pytest
from django.db.models import F

from django_bgtasks import background_task
from django_bgtasks.db import clock
from django_bgtasks.models import Task
from django_bgtasks.scheduling.backoff import IdleSleep, retry_delay
from django_bgtasks.store import prune
from django_bgtasks.testing import run_tasks
from tests.testapp.models import Note
from tests.testapp.tasks.basics import alenient, doomed, echo, lenient, strict

pytestmark = pytest.mark.django_db


def attempt(task):
    """Run the task once more, and return the seconds until it is due again."""
    task.run_now()
    before = clock.now()
    run_tasks()
    task.refresh_from_db()
    return (task.run_after - before).total_seconds(), (clock.now() - before).total_seconds()


def assert_waits(task, seconds):
    delay, elapsed = attempt(task)
    assert task.status == "scheduled"
    assert seconds - 0.01 <= delay <= seconds * 1.1 + elapsed + 0.01


@pytest.mark.parametrize("function", [lenient, alenient])
def test_by_default_an_exception_retries_after_30_60_and_120_seconds_and_then_fails(function):
    task = function.enqueue("error")

    for seconds in (30, 60, 120):
        assert_waits(task, seconds)
    attempt(task)

    assert (task.status, task.attempts) == ("failed", 4)
    assert [error.attempt for error in task.errors.all()] == [1, 2, 3, 4]
    assert (task.error.type, task.error.message) == ("ValueError", "went wrong")
    assert "in act" in task.error.traceback


def test_by_default_false_is_a_result():
    task = lenient.enqueue("false")
    attempt(task)

    assert (task.status, task.result, task.error) == ("succeeded", False, None)


def test_strictly_an_exception_needs_a_person_at_once():
    task = strict.enqueue("error")
    attempt(task)

    assert (task.status, task.attempts) == ("failed", 1)


@pytest.mark.parametrize("how", ["false", "retry"])
def test_strictly_false_or_retry_tries_again_with_growing_delay(how):
    task = strict.enqueue(how)

    assert_waits(task, 30)
    assert_waits(task, 60)


def test_strictly_success_removes_the_row_after_a_minute():
    task = strict.enqueue()
    attempt(task)
    prune.prune()
    assert Task.objects.exists()

    Task.objects.update(prune_at=F("prune_at") - timedelta(seconds=61))
    prune.prune()

    assert not Task.objects.exists()


def test_retry_may_name_its_delay():
    assert_waits(lenient.enqueue("retry in 5"), 5)


@pytest.mark.parametrize("how", ["fail", "exit"])
def test_fail_and_exit_are_final(how):
    task = lenient.enqueue(how)
    attempt(task)

    assert (task.status, task.attempts) == ("failed", 1)


def test_a_snooze_spends_nothing():
    task = lenient.using(retries=0).enqueue("snooze")

    for _ in range(2):
        assert_waits(task, 90)

    assert (task.failures, task.error) == (0, None)


def test_backoff_may_be_a_function_of_the_attempt():
    @background_task(backoff=lambda attempt: timedelta(minutes=attempt), retry_on=KeyError)
    def lookup():
        raise KeyError

    task = lookup.enqueue()

    assert_waits(task, 60)
    assert_waits(task, 120)


def test_a_broken_backoff_loses_nothing():
    @background_task(backoff=lambda attempt: "soon")
    def lookup():
        raise KeyError

    assert_waits(lookup.enqueue(), 30)


def test_backoff_stops_growing_at_an_hour():
    assert all(3600 <= retry_delay(30, failures) <= 3960 for failures in (8, 100, 10**6))


def test_the_idle_sleep_doubles_up_to_its_limit():
    sleep = IdleSleep(0.1, 0.45)

    assert [sleep.next() for _ in range(5)] == [0.1, 0.2, 0.4, 0.45, 0.45]


def test_on_failure_is_enqueued_once_with_the_failed_task():
    task = doomed.enqueue()
    run_tasks()

    assert [note.text for note in Note.objects.all()] == [f"{task.pk} failed ValueError"]


def test_an_error_with_unstorable_text_is_escaped(caplog):
    # xdist cannot report a captured traceback that holds a lone surrogate.
    caplog.set_level(logging.CRITICAL, "django_bgtasks")
    task = lenient.using(retries=0).enqueue("nul")
    attempt(task)

    assert (task.status, task.error.message) == ("failed", r"a\x00b \ud800")


def test_an_unstorable_result_never_reruns_finished_work():
    task = lenient.enqueue("unstorable")
    attempt(task)

    assert (task.status, task.attempts, task.result) == ("succeeded", 1, None)
    assert task.error.type == "Unstorable"


def test_a_coroutine_that_a_sync_wrapper_hides_is_not_taken_for_success():
    async def body(): ...

    @background_task
    def wrapper():
        return body()

    task = wrapper.enqueue()
    attempt(task)

    assert (task.status, task.error.type) == ("failed", "Fail")


def test_a_failure_never_blocks_the_next_task():
    lenient.enqueue("error")
    task = echo.enqueue(1)
    run_tasks()

    assert task.join().result == 1


@pytest.mark.parametrize(("how", "has_traceback"), [("error", True), ("fail", False)])
def test_only_a_final_failure_is_logged_as_an_error(caplog, how, has_traceback):
    task = lenient.using(retries=1).enqueue(how)
    attempt(task)
    attempt(task)

    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert (record.bgtask_name, record.bgtask_id) == (lenient.name, task.pk)
    assert bool(record.exc_info) == has_traceback
