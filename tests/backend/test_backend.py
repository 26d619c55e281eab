import logging
import pickle
import sys
from datetime import datetime, timedelta
from logging.handlers import BufferingHandler
from unittest.mock import patch

import django
import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, transaction
from django.utils import timezone
from django.utils.log import RequireDebugTrue

from django_bgtasks.backend import Backend
from django_bgtasks.backend.declarations import Declaration
from django_bgtasks.exceptions import InvalidOption, TaskCancelled
from django_bgtasks.models import Task
from django_bgtasks.store import running_rows
from django_bgtasks.testing import assert_enqueued, run_tasks
from tests.backend import django_tasks as tasks
from tests.backend.framework import (
    NAME,
    InvalidTask,
    TaskResultDoesNotExist,
    TaskResultMismatch,
    default_task_backend,
    signals,
    task,
)
from tests.bodies import enqueue, in_coroutine, raising
from tests.testapp.models import Note
from tests.testapp.tasks import basics
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db

OURS = {"BACKEND": "django_bgtasks.backend.Backend"}
IMMEDIATE = {"BACKEND": f"{NAME}.backends.immediate.ImmediateBackend", "QUEUES": []}
needs_options = pytest.mark.skipif(django.VERSION[:2] == (6, 0), reason="Django 6.0 takes none")
both_kinds = pytest.mark.parametrize(
    ("runner", "kind"), [(tasks.plain, lambda body: body), (tasks.coroutine, in_coroutine)]
)


def ran(result, **options):
    run_tasks(**options)
    result.refresh()
    return result


@pytest.fixture
def declare():
    """Make a task of one function, with options that differ from test to test."""
    yield lambda **options: task(**options)(tasks.undecorated)
    Declaration.by_function.pop(tasks.undecorated, None)


@pytest.fixture
def heard():
    """What receivers that use the ORM saw of Django's three signals."""
    events = []

    def receiver(signal, sender, task_result, **more):
        Note.objects.exists()
        error = sys.exc_info()[1]
        events.append((signal, sender, task_result.status, more, error, task_result))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(receiver)
    return events, receiver


def test_a_result_goes_from_ready_to_successful():
    result = tasks.echo.enqueue(value={"a": (1, b"x")})
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    assert (result.args, result.kwargs) == ([], {"value": {"a": [1, "x"]}})
    assert result == tasks.echo.get_result(result.id)

    assert ran(result).return_value == {"a": [1, "x"]}
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert (result.attempts, result.errors, result.backend) == (1, [], "default")


def test_the_async_methods_work():
    result = async_to_sync(tasks.echo.aenqueue)(3)
    run_tasks()

    assert async_to_sync(tasks.echo.aget_result)(result.id).return_value == 3


def test_a_rolled_back_task_was_never_queued():
    with transaction.atomic():
        tasks.echo.enqueue()
        transaction.set_rollback(True)

    assert run_tasks() == 0


@both_kinds
def test_a_failure_is_final_whatever_the_queues_own_default(runner, kind):
    result = ran(enqueue(kind(raising(OperationalError("down"))), runner), delayed=True)

    [error] = result.errors
    assert (result.status, result.attempts) == ("FAILED", 1)
    assert error.exception_class is OperationalError
    assert "OperationalError: down" in error.traceback


def test_only_json_goes_in_or_comes_out():
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.echo.enqueue(datetime(2027, 1, 1))

    result = ran(enqueue(lambda: datetime(2027, 1, 1), tasks.plain))
    assert (result.status, result.errors[0].exception_class) == ("FAILED", TypeError)


def test_priority_queue_and_time_reach_the_queue_and_come_back():
    later = timezone.now() + timedelta(hours=1)
    changed = tasks.echo.using(priority=-3, queue_name="any name", run_after=later)
    results = [tasks.declared.enqueue(), changed.enqueue()]

    assert list(Task.objects.order_by("id").values_list("queue_name", "priority", "status")) == [
        ("mail", 7, "ready"),
        ("any name", -3, "scheduled"),
    ]
    assert [default_task_backend.get_result(each.id).task for each in results] == [
        tasks.declared,
        changed,
    ]


def test_a_task_that_was_moved_to_a_queue_that_django_refuses_still_runs(settings):
    result = tasks.echo.enqueue(1)
    Task.objects.update(queue_name="elsewhere", priority=5)
    settings.TASKS = {"default": OURS | {"QUEUES": ["default"]}}

    assert ran(result).return_value == 1
    moved = default_task_backend.get_result(result.id).task
    assert (moved.queue_name, moved.priority, moved.func) == ("elsewhere", 5, tasks.echo.func)


def test_a_result_holds_arguments_that_are_not_json():
    result = tasks.echo.enqueue()
    Task.objects.update(payload=basics.echo.enqueue(datetime(2027, 1, 1)).payload)

    assert default_task_backend.get_result(result.id).args == [datetime(2027, 1, 1)]


def test_only_a_receiver_of_the_projects_own_costs_a_query(monkeypatch):
    """This fails if Django changes `Signal.receivers`, which it does not document."""
    reads = []
    monkeypatch.setattr(running_rows, "read", reads.append)
    ran(tasks.echo.enqueue())
    assert reads == []

    def receiver(**kwargs):
        pass

    signals.task_finished.connect(receiver)
    ran(tasks.echo.enqueue())
    assert len(reads) == 1


def test_queues_in_the_settings_are_enforced(settings):
    with pytest.raises(InvalidTask, match="comma"):
        tasks.echo.using(queue_name="a,b")
    settings.TASKS = {"default": OURS | {"QUEUES": ["default"]}}

    with pytest.raises(InvalidTask, match="not valid"):
        tasks.echo.using(queue_name="other")


@pytest.mark.parametrize("runner", [tasks.with_context, tasks.coroutine_with_context])
def test_the_context_describes_the_running_task(runner):
    result = runner.enqueue("x")
    assert assert_enqueued(runner, value="x").pk == int(result.id)

    assert ran(result).return_value == [
        1,
        result.id,
        "RUNNING",
        result.enqueued_at.isoformat(),
        "x",
    ]


def test_tasks_that_are_claimed_together_each_get_their_own_context(start_worker):
    results = [tasks.with_context.enqueue(number) for number in range(300)]
    start_worker("--burst", "--prefetch", 500, bgtasks={"IMPORTS": [tasks.__name__]}).wait()

    assert [task.result for task in Task.objects.order_by("id")] == [
        [1, each.id, "RUNNING", each.enqueued_at.isoformat(), *each.args] for each in results
    ]


def test_a_decorator_may_supply_arguments():
    assert ran(tasks.decorated.enqueue("given")).return_value == ["supplied", "given"]


@both_kinds
@pytest.mark.parametrize("error", [None, ValueError("went wrong")])
def test_signals_are_those_of_djangos_own_backend(settings, heard, runner, kind, error):
    settings.TASKS = {"default": OURS, "immediate": IMMEDIATE}
    events, _ = heard
    body = kind(raising(error) if error else lambda: (1, 2))
    enqueue(body, runner, backend="immediate")
    result = enqueue(body, runner)
    run_tasks()
    theirs, ours = events[:3], events[3:]

    assert [(each[0], *each[2:5]) for each in ours] == [(each[0], *each[2:5]) for each in theirs]
    assert {each[1] for each in ours} == {Backend}
    last, model = ours[-1][-1], theirs[-1][-1]
    assert (last.id, last.task, last.enqueued_at) == (result.id, runner, result.enqueued_at)
    assert (last.attempts, last._return_value) == (model.attempts, model._return_value)
    assert [e.exception_class for e in last.errors] == [e.exception_class for e in model.errors]


@both_kinds
def test_a_failure_is_one_error_with_its_exception(caplog, runner, kind):
    result = ran(enqueue(kind(raising(error := ValueError())), runner))

    [record] = [each for each in caplog.records if each.levelno >= logging.ERROR]
    assert (record.name, record.exc_info[1]) == (NAME, error)
    assert (record.bgtask_id, record.bgtask_attempt) == (int(result.id), 1)


def test_django_logs_the_start_and_the_end_of_a_task(caplog):
    caplog.set_level(logging.INFO, NAME)
    ran(tasks.echo.enqueue())

    states = [each.args[-1] for each in caplog.records if each.name == NAME]
    assert states == ["RUNNING", "SUCCESSFUL"]


@pytest.mark.parametrize(("debug", "count"), [(True, 2), (False, 0)])
def test_a_handler_that_needs_debug_gets_records_only_then(debug, count, settings, caplog):
    settings.DEBUG = debug
    caplog.set_level(logging.INFO, NAME)
    handler, logger = BufferingHandler(9), logging.getLogger(NAME)
    handler.addFilter(RequireDebugTrue())
    with patch.multiple(logger, handlers=[handler], propagate=False):
        ran(tasks.echo.enqueue())

    assert len(handler.buffer) == count


def test_a_failure_is_one_error_without_djangos_receiver_too(caplog):
    signals.task_finished.disconnect(signals.log_task_finished)
    try:
        ran(tasks.broken.enqueue())
    finally:
        signals.task_finished.connect(signals.log_task_finished)

    assert [each.name for each in caplog.records if each.levelno >= logging.ERROR] == [
        "django_bgtasks.tasks"
    ]


@pytest.mark.parametrize("wrong", ["", "abc", "-1", "1.5", "999999", "9" * 19, "9" * 5000, None])
def test_an_unknown_id_does_not_exist(wrong):
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result(wrong)


def test_a_result_belongs_to_its_own_task():
    with pytest.raises(TaskResultMismatch):
        tasks.broken.get_result(tasks.echo.enqueue().id)
    with pytest.raises(TaskResultDoesNotExist, match="not made with @task"):
        default_task_backend.get_result(str(basics.echo.enqueue().pk))


def test_cancelled_and_expired_tasks_have_failed_with_an_importable_error():
    cancelled, expired = tasks.echo.enqueue(), tasks.echo.enqueue()
    Task.objects.get(pk=cancelled.id).cancel()
    Task.objects.filter(pk=expired.id).update(expires_at=timezone.now() - timedelta(hours=1))

    for result in (ran(cancelled), ran(expired)):
        assert result.status == "FAILED"
        assert [error.exception_class for error in result.errors][-1] is TaskCancelled


def test_a_stored_path_is_never_imported_or_run():
    result = enqueue(lambda: Note.objects.create().pk, tasks.plain)
    Task.objects.update(name="tests.backend.django_tasks.describe")
    run_tasks(delayed=True)

    assert Task.objects.get().error.type == "UnknownTask"
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_the_backends_options_are_defaults(settings, declare):
    settings.TASKS = {"default": OURS | {"OPTIONS": {"retries": 2}}}

    assert ran(enqueue(raising(ValueError()), declare()), delayed=True).attempts == 3


def test_a_wrong_backend_option_fails_the_checks(settings):
    settings.TASKS = {"default": OURS | {"OPTIONS": {"retrys": 2}}}

    [error] = default_task_backend.check()
    assert "Did you mean 'retries'?" in error.msg


@needs_options
def test_retries_start_again_and_finish_once(declare, heard, caplog):
    events, _ = heard
    result = enqueue(raising(ValueError()), declare(retries=1), priority=5)
    assert (ran(result).status, result.attempts) == ("READY", 1)

    assert (ran(result, delayed=True).status, len(result.errors)) == ("FAILED", 2)
    assert [each[2] for each in events] == ["READY", "RUNNING", "RUNNING", "FAILED"]
    assert (events[-1][-1].attempts, len(events[-1][-1].errors)) == (2, 2)
    assert [each.levelname for each in caplog.records].count("ERROR") == 1


@needs_options
def test_finished_work_is_not_retried_for_its_result(declare):
    result = ran(enqueue(object, declare(retries=3)), delayed=True)

    assert (result.status, result.attempts) == ("FAILED", 1)


@needs_options
def test_options_such_as_unique_and_atomic_apply(declare):
    runner = declare(unique=True, atomic=True, name="renamed")
    first = enqueue(lambda: [Note.objects.create(), 1 / 0], runner)

    assert runner.enqueue(*first.args).id == first.id
    assert assert_enqueued(runner, *first.args).name == "renamed"
    assert (ran(first).status, Note.objects.count()) == ("FAILED", 0)


@needs_options
def test_wrong_or_conflicting_options_are_refused(declare):
    with pytest.raises(InvalidOption, match="Did you mean 'retries'"):
        declare(retrys=1)
    declare(retries=1)
    with pytest.raises(InvalidTask, match="other options"):
        declare(retries=2)


@pytest.mark.skipif(django.VERSION < (6, 1), reason="Tasks can be pickled from Django 6.1")
def test_a_result_can_be_pickled():
    result = ran(tasks.echo.using(priority=4).enqueue(1))

    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize(
    "backends", [{"default": OURS}, {"default": IMMEDIATE, "queue": OURS}], ids=["own", "adopted"]
)
def test_a_real_worker_runs_them(start_worker, backends):
    results = [tasks.coroutine_with_context.enqueue(1), tasks.echo.enqueue(2)]
    failing = tasks.broken.enqueue()
    worker = start_worker(bgtasks={"IMPORTS": [tasks.__name__]}, settings={"TASKS": backends})
    wait_until(lambda: not Task.objects.filter(finished_at=None).exists())

    for result in (*results, failing):
        result.refresh()
    assert [results[0].return_value[-1], results[1].return_value] == [1, 2]
    assert results[1].worker_ids == [str(Task.objects.get(pk=results[1].id).worker_id)]
    assert failing.errors[0].exception_class is ValueError
    worker.wait_for_log("ValueError: went wrong")
