"""A timeout or a cancellation ends a task wherever it is stuck, and costs no other task a thing."""

import pytest
from django.utils import timezone

from django_bgtasks.models import Task
from tests.processes import is_alive
from tests.testapp.tasks.announced import HEARING, blocked
from tests.testapp.tasks.memory import timed
from tests.testapp.tasks.reliability import abystander, ahang, bystander, hang, session
from tests.waiting import wait_until
from tests.worker.watching import ended, errors

once = pytest.mark.once
on_postgres = pytest.mark.only_on("postgres")
LIMIT = 0.5


def assert_timed_out(task, times=1):
    assert (ended(task).status, errors(task)) == ("failed", ["TaskTimeout"] * times)
    assert "timeout of" in task.error.message


@on_postgres
def test_safe_points_and_coroutines_time_out_with_no_harm_to_the_process(start_worker, ledger):
    tasks = [
        hang.using(timeout=LIMIT, retries=1).enqueue("safe points"),
        ahang.using(timeout=LIMIT, retries=1).enqueue("sleep"),
    ]
    start_worker()

    for task in tasks:
        assert_timed_out(task, times=2)
    assert ledger.count("cleaned up") == 4
    assert {entry.pid for entry in ledger.entries()} == {ended(session.enqueue()).result[0]}


@once
def test_a_timeout_is_raised_into_a_thread_whose_process_then_retires(start_worker, ledger):
    beside = bystander.enqueue()
    tasks = [hang.using(timeout=LIMIT).enqueue(how) for how in ("loop", "disguising", "program")]
    start_worker()

    for task in tasks:
        assert_timed_out(task)
        assert "in block" in task.error.traceback
    assert ledger.count("cleaned up") == 3
    [started] = ledger.entries("program")
    wait_until(lambda: not is_alive(started.program))
    # The successor is at work while the old process lets its other task finish.
    assert ended(session.enqueue()).result[0] != started.pid
    ledger.record("go bystander")
    assert (ended(beside).result, beside.attempts) == (started.pid, 1)
    wait_until(lambda: not is_alive(started.pid))


def assert_announced_once(task, worker, ledger):
    """The first attempt was announced as a retry, and the second as the final failure."""
    ledger.wait_for("task_retrying")
    ledger.wait_for("task_failed")
    worker.stop()
    [retrying], [failed] = ledger.entries("task_retrying"), ledger.entries("task_failed")
    for attempt, heard in enumerate([retrying, failed], 1):
        assert (heard.id, heard.name, heard.attempt) == (task.pk, task.name, attempt)
        assert task.name.endswith(heard.sender)
        assert heard.error.startswith("TaskTimeout('The attempt took longer")
        assert worker.log.count(f"#{task.pk} failed on attempt {attempt}") == 1
    assert retrying.delay == 0
    [logged] = ledger.entries("retry logged")
    assert (logged.id, logged.error) == (task.pk, "TaskTimeout")


@once
def test_with_one_thread_a_sleep_or_a_read_is_interrupted(start_worker, ledger):
    worker = start_worker("--threads", 1, env=HEARING)

    task = blocked.using(timeout=LIMIT, retries=1).enqueue()
    assert_timed_out(task, times=2)
    assert "silent.recv(1)" in task.error.traceback

    cancelled = blocked.enqueue()
    ledger.wait_for("start", 3)
    cancelled.cancel()
    assert ended(cancelled).status == "cancelled"

    assert_announced_once(task, worker, ledger)
    assert ledger.count("cleaned up") == 3
    assert "is stuck" not in worker.log


# mysqlclient is interrupted between a query and the reading of its result, and stays out of step.
@pytest.mark.only_on("postgres", "sqlite")
def test_with_one_thread_a_task_can_still_query_after_its_query_timed_out(start_worker, ledger):
    task = blocked.using(timeout=1).enqueue("query")
    start_worker("--threads", 1)

    assert_timed_out(task)
    assert ledger.count("cleaned up") == 1


@once
@pytest.mark.parametrize(
    ("task", "how", "threads", "grace", "line"),
    [
        (hang, "socket", 2, 600, "silent.recv(1)"),
        (hang, "swallowing", 1, 600, "in block"),
        (ahang, "socket", 2, 600, "silent.recv(1)"),
        (hang, "gil", 2, 0, "hold_the_gil(FOREVER)"),
    ],
)
def test_a_stuck_task_is_killed_and_announced_and_no_retry_overlaps_it(
    start_worker, ledger, task, how, threads, grace, line
):
    task = task.using(timeout=LIMIT, retries=1).enqueue(how)
    worker = start_worker("--threads", threads, "--grace", grace, env=HEARING)

    [first, _] = ledger.wait_for("start", 2)

    assert not is_alive(first.pid)
    assert_timed_out(task, times=2)
    assert all(line in error.traceback for error in task.errors.all())
    assert how == "gil" or f"hang #{task.pk} is stuck" in worker.log
    assert_announced_once(task, worker, ledger)


@once
def test_a_burst_announces_a_killed_task_before_it_ends(start_worker, ledger):
    task = hang.using(timeout=LIMIT).enqueue("socket")

    assert start_worker("--burst", env=HEARING).wait() == 0

    assert [heard.id for heard in ledger.entries("task_failed")] == [task.pk]


@on_postgres
def test_a_stuck_process_waits_for_its_other_tasks_until_the_grace_ends(start_worker, ledger):
    short, long = bystander.enqueue("short"), bystander.enqueue("long")
    stuck = hang.using(timeout=LIMIT).enqueue("socket")
    worker = start_worker("--grace", 3.5)
    worker.wait_for_log(r"is stuck at .*reliability.py:\d+")

    ledger.record("go short")
    assert_timed_out(stuck)
    ledger.record("go long")

    assert (ended(short).status, short.attempts) == ("succeeded", 1)
    assert (ended(long).status, long.failures, errors(long)) == ("succeeded", 0, ["WorkerStopped"])


@once
def test_a_backoff_function_is_called_once_for_a_failed_attempt_only(start_worker, ledger):
    start_worker()
    assert (ended(timed.enqueue("return")).status, ledger.count("backoff")) == ("succeeded", 0)

    for calls, how in enumerate(["raise", "safe points", "socket"], 1):
        assert 900 < delay_of(timed.using(timeout=LIMIT).enqueue(how)) <= 1000
        assert ledger.count("backoff", failures=1) == calls


@on_postgres
def test_a_task_that_holds_the_gil_past_its_timeout_waits_the_usual_backoff(start_worker, ledger):
    start_worker("--grace", 0)

    assert 15 < delay_of(timed.using(timeout=LIMIT).enqueue("gil")) <= 33
    assert ledger.count("backoff") == 0


def delay_of(task):
    """Wait until the task is to be retried, and return in how many seconds."""
    scheduled = wait_until(Task.objects.filter(pk=task.pk, status="scheduled").first)
    return (scheduled.run_after - timezone.now()).total_seconds()


def test_a_timeout_cancels_the_running_query(start_worker, ledger):
    tasks = [each.using(timeout=1).enqueue("query") for each in (hang, ahang)]
    worker = start_worker()

    for task in tasks:
        assert_timed_out(task)
    assert ledger.count("cleaned up") == 2
    assert "is stuck" not in worker.log


@on_postgres
def test_the_supervisor_times_out_a_task_that_holds_the_gil(start_worker, ledger):
    beside = bystander.enqueue()
    worker = start_worker("--grace", 0)
    ledger.wait_for("start")

    stuck = hang.using(timeout=LIMIT).enqueue("gil")

    assert_timed_out(stuck)
    ledger.record("go bystander")
    assert (ended(beside).status, beside.failures) == ("succeeded", 0)
    assert f"timeout of task #{stuck.pk}" in worker.log


@on_postgres
def test_a_coroutine_that_blocks_the_loop_costs_the_others_no_retry(start_worker, ledger):
    beside = abystander.using(timeout=1.5).enqueue(1.4)
    stuck = ahang.using(timeout=1).enqueue("loop")
    ledger.record("block the loop")

    start_worker("--grace", 2)

    assert (ended(beside).status, beside.failures) == ("succeeded", 0)
    assert (ended(stuck).status, errors(stuck)[-1]) == ("failed", "TaskTimeout")


@once
def test_a_timeout_ends_the_program_that_a_coroutine_started(start_worker, ledger):
    task = ahang.using(timeout=1).enqueue("program")
    start_worker()
    [started] = ledger.wait_for("program")

    assert_timed_out(task)
    wait_until(lambda: not is_alive(started.program))


def test_a_cancelled_task_shows_as_cancelled_once_its_body_has_stopped(start_worker, ledger):
    kinds = [(hang, "safe points"), (ahang, "sleep"), (hang, "loop"), (hang, "socket")]
    tasks = [task.using(retries=5).enqueue(how) for task, how in kinds]
    start_worker()
    [first, *_] = ledger.wait_for("start", len(kinds))

    for task, (_, how) in zip(tasks, kinds, strict=True):
        assert task.cancel()
        assert (ended(task).status, task.attempts, task.failures) == ("cancelled", 1, 0)
        assert ledger.count("cleaned up", label=how) or not is_alive(first.pid)
