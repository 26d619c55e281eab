from contextlib import suppress
from decimal import Decimal

import pytest
from django.db import connection, transaction

from django_bgtasks import current_task
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.models import Checkpoint, Task
from tests.context.scripts import Flaky, Work, shelve
from tests.testapp.models import Book


def test_a_later_attempt_finds_the_last_checkpoint_as_it_was_stored(script):
    seen = []

    def body(task):
        seen.append((task.attempt, task.last_checkpoint))
        if task.attempt == 1:
            task.checkpoint("first")
            task.checkpoint({1: (Decimal("1.0"), "\0")})
            seen.append(task.last_checkpoint)
            raise Flaky
        return task.id

    run = script(body)
    assert run.result() == run.task.pk
    assert seen == [(1, None), {1: (Decimal(1), "\0")}, (2, {1: (Decimal(1), "\0")})]


def test_an_async_task_reads_its_checkpoint_on_the_event_loop(script):
    shelve("a")
    book = Book.objects.get()

    async def body(task):
        if task.last_checkpoint is None:
            await task.acheckpoint(book)
            assert task.last_checkpoint == book
            raise Flaky
        return task.last_checkpoint.title, (await task.alast_checkpoint()).title

    assert script(body).result() == ("a", "a")


def test_a_task_that_keeps_advancing_outlives_its_retries(script):
    def body(task):
        task.checkpoint((task.last_checkpoint or 0) + 1)
        if task.last_checkpoint < 6:
            raise Flaky
        return task.attempt

    assert script(body, retries=1).result() == 6


def test_advancing_forgives_crashes_too(script):
    run = script(lambda task: task.checkpoint(1))
    Task.objects.update(crashes=1)
    assert run.to_the_end().crashes == 0


@pytest.mark.parametrize("values", [["same"], ["a", "b"]])
def test_a_task_that_only_repeats_its_checkpoints_runs_out_of_retries(script, values):
    def body(task):
        for value in values:
            task.checkpoint(value)
        raise Flaky

    task = script(body, retries=2).to_the_end()
    assert (task.status, task.attempts) == ("failed", 3)


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
@pytest.mark.parametrize("alias", ["default", "other"])
def test_a_checkpoint_shares_the_fate_of_the_transaction_around_it(script, alias):
    seen = []

    def body(task):
        seen.append(task.last_checkpoint)
        if task.attempt == 1:
            with transaction.atomic(alias):
                task.checkpoint("committed")
        with suppress(Flaky), transaction.atomic(alias):
            task.checkpoint(task.attempt)
            seen.append(task.last_checkpoint)
            raise Flaky
        seen.append(task.last_checkpoint)
        raise Flaky

    assert script(body, retries=1).to_the_end().status == "failed"
    assert seen == [None, 1, "committed", "committed", 2, "committed"]


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
@pytest.mark.parametrize("alias", ["default", "other"])
def test_a_rolled_back_savepoint_is_noticed_while_the_transaction_goes_on(script, alias):
    """This fails if Django changes `run_on_commit`, which it does not document."""

    def body(task):
        task.checkpoint("kept")
        with transaction.atomic(alias):
            with suppress(Flaky), transaction.atomic(alias):
                task.checkpoint("undone")
                inside = task.last_checkpoint
                raise Flaky
            return inside, task.last_checkpoint

    assert script(body).result() == ("undone", "kept")


def test_an_operators_retry_keeps_the_checkpoint(script):
    def body(task):
        if task.last_checkpoint is None:
            task.checkpoint("half")
            raise Flaky
        return task.last_checkpoint

    run = script(body, retries=0)
    assert run.to_the_end().retry()
    assert run.result() == "half"


USES = {
    "checkpoint": lambda task: task.checkpoint(1),
    "step": lambda task: task.step("one", int),
    "iterate": lambda task: sum(task.iterate([1])),
}


@pytest.mark.parametrize("use", USES)
def test_resuming_is_refused_in_an_atomic_task(script, use):
    assert "atomic=True" in script(USES[use], atomic=True).refusal()


@pytest.mark.parametrize("use", USES)
def test_an_attempt_that_lost_its_claim_stores_nothing(script, use):
    raised = Work()

    def body(task):
        Task.objects.update(claim=1)
        try:
            USES[use](task)
        except ClaimLost:
            raised(use)

    script(body).attempt()
    assert raised == [use]
    assert not Checkpoint.objects.exists()


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_a_connection_that_dropped_during_a_step_does_not_lose_its_result(script, database_server):
    def drop_connection():
        is_postgres = connection.vendor == "postgresql"
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()" if is_postgres else "SELECT CONNECTION_ID()")
            kill = "SELECT pg_terminate_backend({}, 10000)" if is_postgres else "KILL {}"
            database_server.execute(kill.format(cursor.fetchone()[0]))
        return "sent"

    run = script(lambda task: task.step("send", drop_connection))
    assert (run.result(), run.task.attempts) == ("sent", 1)


def test_progress_shows_on_the_task(script):
    progress = script(lambda task: task.set_progress(3, Decimal(4), "a\0")).to_the_end().progress
    assert (progress.done, progress.total, progress.message) == (3, 4, "a\\x00")


@pytest.mark.once
@pytest.mark.parametrize("figures", [("3", 4), (-1, 4), (1, float("nan")), (10**400,), (None,)])
def test_progress_that_is_not_a_count_is_refused(figures):
    with pytest.raises(ValueError, match="numbers from 0 up"):
        current_task().set_progress(*figures)


@pytest.mark.django_db
def test_in_a_plain_call_everything_runs_and_nothing_is_stored():
    shelve("ba")
    task = current_task()
    task.set_progress(1, 2)
    task.checkpoint("x")

    assert (task.id, task.attempt, list(task.upstream)) == (None, 1, [])
    assert task.step("sum", sum, [1, 2]) == task.step("sum", sum, [3]) == 3
    assert [book.title for book in task.iterate(Book.objects.order_by("title"))] == ["a", "b"]
    assert (task.last_checkpoint, current_task().last_checkpoint) == ("x", None)
    assert not Checkpoint.objects.exists()
