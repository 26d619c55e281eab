"""What a project gets when it sets nothing, and what the rarer options and settings change."""

import pytest
from asgiref.sync import async_to_sync
from django.db import connection

from django_bgtasks import (
    Priority,
    TaskCancelled,
    TaskTimeout,
    background_task,
    conf,
    current_task,
    enqueue_many,
)
from django_bgtasks.models import Task
from django_bgtasks.scheduling.backoff import retry_delay
from django_bgtasks.store import claim, transitions, workers
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue
from tests.store.schedules.making import make
from tests.testapp.models import Book
from tests.testapp.tasks.basics import doomed, echo, lenient, note_failure, strict
from tests.testapp.tasks.holds import sync_order
from tests.testapp.tasks.reliability import fragile

pytestmark = pytest.mark.django_db
once = pytest.mark.once

PROMISED = {
    "QUEUES": None,
    "PROCESSES": 1,
    "THREADS": 8,
    "ASYNC_TASKS": 100,
    "PREFETCH": "auto",
    "GRACE": 25,
    "TIMEOUT": None,
    "IDLE_SLEEP": 0.1,
    "MAX_IDLE_SLEEP": 1,
    "DEAD_AFTER": 15,
    "RECOVERY_DELAY": 0,
    "STUCK_AFTER": 600,
    "UNKNOWN_AFTER": 3600,
}


@once
def test_the_defaults_that_other_tests_scale_down_are_the_promised_ones(settings):
    settings.BGTASKS = {}

    assert {key: getattr(conf.settings, key) for key in PROMISED} == PROMISED
    assert [Priority.LOW, Priority.MEDIUM, Priority.HIGH] == [-50, 0, 50]


@once
def test_except_exception_catches_neither_a_timeout_nor_a_cancel():
    assert not issubclass(TaskTimeout, Exception)
    assert not issubclass(TaskCancelled, Exception)


@once
def test_tasks_that_fail_together_do_not_retry_together():
    delays = {retry_delay(30, 1) for _ in range(50)}

    assert len(delays) > 25
    assert all(30 <= delay <= 33 for delay in delays)


@once
@pytest.mark.parametrize("how", ["retry", "false"])
def test_asking_for_a_retry_spends_one(how):
    task = strict.using(retries=2).enqueue(how)
    run_tasks(delayed=True)

    assert (task.join().status, task.attempts) == ("failed", 3)


@once
@pytest.mark.parametrize(("options", "attempts"), [({}, 1), ({"retries": 1}, 2)])
def test_a_task_that_may_not_crash_has_only_the_retries_that_it_asks_for(options, attempts):
    @background_task(on_crash="fail", **options)
    def pay():
        raise ConnectionError

    task = pay.enqueue()
    run_tasks(delayed=True)

    assert (task.join().status, task.attempts) == ("failed", attempts)


def test_a_task_that_may_not_crash_is_never_prefetched():
    task = fragile.enqueue()

    batch = claim.claim(claim.Request(queue_name="default", limit=9))

    assert (batch.attempts, batch.met_never_prefetch) == ([], True)
    assert Task.objects.get(pk=task.pk).status == "ready"


def test_a_task_that_was_in_a_crash_is_no_longer_prefetched():
    echo.enqueue()
    workers.register(7, {"hostname": "here", "pid": 7, "threads": 1, "async_tasks": 1})
    request = claim.Request(queue_name="default", limit=9, worker_id=7)
    assert len(claim.claim(request).attempts) == 1

    workers.release(7, lambda row: workers.crashed("It died."))

    assert (Task.objects.get().status, claim.claim(request).attempts) == ("ready", [])


def test_a_failure_and_its_hook_are_recorded_together_or_not_at_all(monkeypatch):
    def die_after_the_hook(*args, **kwargs):
        end(*args, **kwargs)
        assert Task.objects.filter(name=note_failure.name).exists()
        raise ConnectionError

    task, end = doomed.using(retries=0).enqueue(), transitions.end
    monkeypatch.setattr(transitions, "end", die_after_the_hook)

    with pytest.raises(ConnectionError):
        run_tasks()

    assert list(Task.objects.values_list("pk", "status")) == [(task.pk, "running")]


def test_a_retry_runs_beside_its_newer_unique_twin():
    unique = lenient.using(unique=True, retries=1)
    old = unique.enqueue("error")
    run_tasks()
    new = unique.enqueue("error")

    run_tasks(delayed=True)

    assert new != old
    assert [(task.join().status, task.attempts) for task in (old, new)] == [("failed", 2)] * 2


def test_a_plain_enqueue_is_one_statement(django_assert_num_queries):
    with django_assert_num_queries(1 if connection.features.can_return_columns_from_insert else 2):
        echo.enqueue(7)


@once
def test_enqueue_many_stores_calls_before_it_has_read_them_all():
    def calls():
        yield from (echo.prepare() for _ in range(5_001))
        stored.append(Task.objects.count())

    stored = []

    assert len(enqueue_many(calls())) == 5_001
    assert stored[0] > 0


@once
def test_progress_in_a_tight_loop_makes_no_query(django_assert_num_queries):
    def body():
        with django_assert_num_queries(0):
            for done in range(1_000):
                current_task().set_progress(done + 1, 1_000)

    task = enqueue(body)
    run_tasks(raise_failures=True)

    assert task.join().progress.done == 1_000


@once
def test_an_instance_that_the_default_manager_hides_still_arrives(monkeypatch):
    book = Book.objects.create(title="Withdrawn")
    monkeypatch.setattr(Book.objects, "get_queryset", Book._base_manager.none)
    assert not Book._default_manager.exists()

    assert sync_order.enqueue(book).args[0].title == "Withdrawn"


@once
def test_the_async_twins_do_what_their_siblings_do():
    def body():
        current_task().set_progress(1, 2)
        raise ValueError("went wrong")

    failed, schedule = enqueue(body), make()
    run_tasks()
    failed.refresh_from_db()
    one, other = (echo.using(run_after=60).enqueue() for _ in range(2))

    async def use_them():
        assert (await failed.aerror()).message == "went wrong"
        assert (await failed.aprogress()).done == 1
        assert (await failed.aretry(), failed.status) == (True, "ready")
        assert (await failed.acancel(), failed.status) == (True, "cancelled")
        assert (await one.arun_now(), one.status) == (True, "ready")
        assert await Task.objects.filter(pk=other.pk).arun_now() == 1
        assert await Task.objects.all().acancel() == 2
        assert (await schedule.adisable(), schedule.status) == (True, "off")
        assert (await schedule.arun_now()).name == echo.name

    async_to_sync(use_them)()
