"""A task that a worker cannot record, or cannot even receive, holds up no other for good."""

import os
from signal import SIGKILL

import pytest
from django.db import connection

from django_bgtasks import Worker, enqueue_many
from django_bgtasks.models import Task
from tests.callers import uncommitted
from tests.testapp.tasks.basics import echo, gated
from tests.waiting import wait_until
from tests.worker.watching import SERVERS, ended, errors

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.only_on(*SERVERS)
@pytest.mark.parametrize(("prefetch", "count"), [(4, 4), (4200, 4200)])
def test_outcomes_whose_rows_a_caller_has_locked_leave_room_for_other_tasks(
    ledger, prefetch, count
):
    ids = [gated.enqueue("first").pk, *enqueue_many(echo.prepare() for _ in range(count - 1))]
    locked = Task.objects.filter(pk__in=ids)

    with Worker(threads=1, prefetch=prefetch):
        wait_until(lambda: locked.filter(status="running").count() == count)
        with uncommitted(lambda: list(locked.select_for_update().values_list("pk"))):
            ledger.record("go first")
            for number in range(3):
                assert ended(echo.enqueue(number)).result == number
        wait_until(lambda: locked.filter(status="succeeded", attempts=1).count() == count)


@pytest.fixture
def kill_receivers(proxy, database_server, ledger):
    """Kill the child that a claimed task is on its way to, as running out of memory would."""
    name = connection.settings_dict["NAME"]
    holders = """
        SELECT pid FROM bgtasks_worker WHERE id IN (
            SELECT worker_id FROM bgtasks_task WHERE status = 'running' AND payload LIKE '%huge%'
        )"""

    def arm(times):
        def on_reply(link, data):
            if b"huge" in data and ledger.count("killed") < times:
                wait_until(lambda: database_server.execute(holders, database=name))
                [(pid,)] = database_server.execute(holders, database=name)
                ledger.record("killed")
                os.kill(pid, SIGKILL)

        proxy.on_reply = on_reply

    return arm


@pytest.mark.only_on("postgres")
def test_a_task_that_kills_every_process_that_receives_it_fails(
    start_worker, proxy, kill_receivers
):
    kill_receivers(times=100)
    task = echo.enqueue("huge")

    start_worker(database={"PORT": proxy.port})

    assert (ended(task).status, errors(task)) == ("failed", ["WorkerCrashed"] * 3)
    assert ended(echo.enqueue(1)).result == 1


@pytest.mark.only_on("postgres")
def test_one_crash_does_not_count_against_a_task_that_was_on_its_way(
    start_worker, ledger, proxy, kill_receivers
):
    kill_receivers(times=1)
    task = echo.enqueue("huge")

    start_worker(database={"PORT": proxy.port})

    assert (ended(task).result, task.attempts, task.crashes) == ("huge", 1, 0)
    assert ledger.count("killed") == 1
