from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial

import pytest
from django.db import IntegrityError, close_old_connections, connection, connections, transaction
from django.test import TestCase
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation

from django_bgtasks import Snooze, current_task, pause_queue
from django_bgtasks.models import Task
from django_bgtasks.testing import aassert_enqueued, arun_tasks, run_tasks
from tests import bodies
from tests.bodies import enqueue, fresh, raising
from tests.testapp.models import Note
from tests.testapp.tasks.basics import awrite_note, doomed, echo, lenient, write_note

pytestmark = pytest.mark.django_db


def notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


class InATestCase(TestCase):
    def test_sync_and_async_tasks_share_the_tests_connection(self):
        session = connection.connection
        write_note.enqueue("sync")
        awrite_note.enqueue("async")

        assert run_tasks() == 2
        assert notes() == ["sync", "async"]
        assert connection.connection is session

    async def test_the_async_twin_does_too(self):
        await write_note.aenqueue("sync")
        task = await awrite_note.aenqueue("async")
        assert await aassert_enqueued(awrite_note, text="async") == task

        assert await arun_tasks() == 2
        assert await Note.objects.acount() == 2

    def test_the_tests_own_callbacks_are_left_to_it(self):
        with self.captureOnCommitCallbacks(execute=True):
            transaction.on_commit(partial(write_note.enqueue, "once"))
            assert run_tasks() == 0

        assert run_tasks() == 1
        assert notes() == ["once"]


def test_a_task_cannot_close_the_tests_connection():
    Note.objects.create(text="kept")
    task = enqueue(lambda: (close_old_connections(), connection.close(), notes())[-1])
    run_tasks()

    assert fresh(task).result == notes() == ["kept"]


@pytest.mark.parametrize("mode", ["db", "transactional_db"])
def test_callbacks_run_when_they_would_in_a_worker(request, mode):
    request.getfixturevalue(mode)
    seen = []

    def body():
        transaction.on_commit(lambda: seen.append("at once"))
        with transaction.atomic(durable=True):
            transaction.on_commit(lambda: seen.append("committed"))
            with suppress(KeyError), transaction.atomic():
                transaction.on_commit(lambda: seen.append("rolled back"))
                raise KeyError
            seen.append("inside")
        seen.append("after")

    enqueue(body)
    enqueue(lambda: transaction.on_commit(partial(write_note.enqueue, "next")), bodies.atomic)
    run_tasks(raise_failures=True)

    assert seen == ["at once", "inside", "committed", "after"]
    assert notes() == ["next"]


@pytest.mark.parametrize(("task", "kept"), [(bodies.plain, ["first"]), (bodies.atomic, [])])
def test_a_database_error_undoes_only_what_it_would_in_a_worker(task, kept):
    failing = enqueue(lambda: Note.objects.create(pk=Note.objects.create(text="first").pk), task)
    write_note.enqueue("next")
    run_tasks()

    assert fresh(failing).error.type.endswith("IntegrityError")
    assert notes() == [*kept, "next"]


def test_a_task_may_catch_a_database_error_and_go_on():
    note = Note.objects.create(text="first")

    def body():
        with suppress(IntegrityError):
            Note.objects.create(pk=note.pk)
        return [note.text for note in Note.objects.iterator()]

    task = enqueue(body)
    run_tasks(raise_failures=True)

    assert fresh(task).result == ["first"]


@pytest.mark.django_db(databases=["default", "other"])
def test_other_databases_are_treated_alike():
    def body():
        transaction.on_commit(partial(Note.objects.using("other").create, pk=1), using="other")
        Note.objects.using("other").create(pk=1)

    task = enqueue(body)
    run_tasks()

    assert fresh(task).status == "failed"
    assert Note.objects.using("other").count() == 1
    assert connections["other"].in_atomic_block


def test_a_transaction_left_open_is_undone_and_fails_the_task():
    def body():
        transaction.atomic().__enter__()
        Note.objects.create(text="lost")

    task = enqueue(body)
    write_note.enqueue("next")
    run_tasks()

    assert "left a transaction open" in fresh(task).error.message
    assert notes() == ["next"]


def test_the_tests_query_counts_and_wrappers_see_a_tasks_queries():
    wrapped = []

    def watch(execute, sql, *rest):
        wrapped.append(sql)
        return execute(sql, *rest)

    enqueue(lambda: connection.cursor().execute("SELECT 42") and None)
    with CaptureQueriesContext(connection) as counted, connection.execute_wrapper(watch):
        run_tasks(raise_failures=True)

    assert [query["sql"] for query in counted].count("SELECT 42") == 1
    assert wrapped.count("SELECT 42") == 1


def test_a_task_may_commit_and_roll_back_by_hand():
    def body():
        transaction.set_autocommit(False)
        for text, end in [("kept", transaction.commit), ("lost", transaction.rollback)]:
            Note.objects.create(text=text)
            end()
        transaction.set_autocommit(True)

    enqueue(body)
    run_tasks(raise_failures=True)

    assert notes() == ["kept"]


def test_each_task_starts_clean_and_leaves_the_test_alone():
    variable = ContextVar("variable", default="unset")

    def state():
        return [translation.get_language(), timezone.get_current_timezone_name(), variable.get()]

    def pollute():
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        variable.set("task")
        raise ValueError

    enqueue(pollute)
    task = enqueue(state)
    variable.set("test")
    with translation.override("fr"):
        run_tasks()
        assert state() == ["fr", "UTC", "test"]

    assert fresh(task).result == ["en-us", "UTC", "unset"]


def test_priorities_hold_across_queues():
    for text, queue_name, priority in [("3", "a", 0), ("1", "z", 9), ("4", "z", 0), ("2", "m", 5)]:
        write_note.using(queue_name=queue_name, priority=priority).enqueue(text)
    run_tasks()

    assert notes() == ["1", "2", "3", "4"]


@pytest.mark.parametrize("queues", [["mail", "paused"], " Mail, paused"])
def test_only_the_named_queues_run_unless_paused(queues):
    pause_queue("paused")
    tasks = [
        echo.using(queue_name=name, run_after=60).enqueue() for name in ("mail", "paused", "x")
    ]

    assert run_tasks(queues=queues, delayed=True) == 1
    assert [fresh(task).status for task in tasks] == ["succeeded", "scheduled", "scheduled"]


def test_delayed_skips_waits_in_the_order_of_time():
    last = write_note.using(run_after=86400, priority=100).enqueue("day")
    write_note.using(depends_on=last, run_after=5).enqueue("dependant")
    write_note.using(run_after=60).enqueue("minute")
    too_soon = timezone.now() + timedelta(seconds=90)
    expiring = write_note.using(run_after=120, expires=too_soon).enqueue("never")
    assert run_tasks() == 0

    run_tasks(delayed=True)

    assert notes() == ["minute", "day", "dependant"]
    assert fresh(expiring).status == "cancelled"


def test_delayed_goes_through_retries_and_rates():
    failing = lenient.enqueue("error")
    for _ in range(3):
        enqueue(lambda: None, bodies.hourly)

    assert run_tasks() == 2
    assert run_tasks(delayed=True) == 5
    assert (fresh(failing).status, failing.attempts) == ("failed", 4)


def test_delayed_fails_a_task_that_nobody_knows():
    task = echo.enqueue()
    Task.objects.filter(pk=task.pk).update(name="gone")
    run_tasks(delayed=True)

    assert (fresh(task).status, task.error.type) == ("failed", "UnknownTask")


@pytest.mark.parametrize(
    "body", [raising(Snooze(3600)), lambda: bodies.plain.enqueue(len(bodies.BODIES) - 1).pk]
)
def test_an_endless_task_ends_the_run_with_its_name(body):
    enqueue(body)

    with pytest.raises(AssertionError, match=r"6 of them at tests\.bodies\.plain"):
        run_tasks(delayed=True, max_attempts=5)


def test_tasks_that_were_there_do_not_count_as_endless():
    for _ in range(4):
        echo.enqueue()

    assert run_tasks(max_attempts=1) == 4


@pytest.mark.parametrize("kind", [lambda body: body, bodies.in_coroutine])
@pytest.mark.parametrize("error", [KeyboardInterrupt, pytest.fail.Exception])
def test_what_is_meant_for_the_test_run_gets_out(kind, error):
    task = enqueue(kind(raising(error())))

    with pytest.raises(error):
        run_tasks()

    assert fresh(task).status == "ready"
    assert connection.in_atomic_block


def test_a_task_that_a_test_has_interrupted_keeps_its_steps():
    def body():
        current_task().step("once", steps.append, 1)
        if errors:
            raise errors.pop()

    steps, errors = [], [KeyboardInterrupt]
    task = enqueue(body)
    with pytest.raises(KeyboardInterrupt):
        run_tasks()

    run_tasks()

    assert (fresh(task).status, steps) == ("succeeded", [1])


def test_raise_failures_raises_only_a_final_failure():
    task = doomed.enqueue()

    with pytest.raises(ValueError, match="went wrong"):
        run_tasks(raise_failures=True)

    assert (fresh(task).status, task.attempts) == ("failed", 2)


def test_a_checkpoint_outlives_a_failed_attempt():
    def body():
        if (saved := current_task().last_checkpoint) is None:
            current_task().checkpoint("half")
            raise ValueError
        return saved

    task = enqueue(body, retries=1)
    run_tasks(delayed=True)

    assert fresh(task).result == "half"
