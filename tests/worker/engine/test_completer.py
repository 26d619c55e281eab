"""No lost reply, locked row or refused value keeps a task running or reruns finished work."""

from contextlib import contextmanager

import pytest
from django.db import connection, transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task
from tests.testapp.tasks.basics import echo, lenient, mark
from tests.testapp.tasks.reliability import bystander
from tests.waiting import wait_until
from tests.worker.watching import SERVERS, all_ended, ended, errors

on_servers = pytest.mark.only_on(*SERVERS)


@on_servers
def test_a_claim_whose_reply_is_lost_is_handed_back(start_worker, ledger, proxy, database_server):
    def lose_the_reply(link, data):
        running = "SELECT 1 FROM bgtasks_task WHERE status = 'running'"
        is_claim = b"SKIP LOCKED" in link.sent and b"ORDER BY claim_order, id" in link.sent
        is_claim |= b"FROM bgtasks_routine_claim_" in link.sent
        if is_claim and database_server.execute(running, database=name):
            proxy.on_reply = None
            link.cut()

    name = connection.settings_dict["NAME"]
    proxy.on_reply = lose_the_reply
    task = mark.enqueue()

    worker = start_worker(bgtasks={"DEAD_AFTER": 3600}, database={"PORT": proxy.port})

    assert (ended(task).status, task.attempts, ledger.count("start")) == ("succeeded", 1, 1)
    assert "claim was lost on its way" in worker.log


@on_servers
def test_a_connection_that_keeps_breaking_costs_no_result(start_worker, ledger, proxy):
    def cut_five_times(link, data):
        if b"UPDATE" in data.upper() or b"bgtasks_routine_succeed" in data:
            if b"precious" in data and ledger.count("cut") < 5:
                ledger.record("cut")
                link.cut()

    proxy.on_request = cut_five_times
    task = echo.enqueue("precious")

    start_worker(database={"PORT": proxy.port})

    assert (ended(task).result, task.attempts, ledger.count("cut")) == ("precious", 1, 5)


@on_servers
def test_a_locked_row_holds_up_no_other_outcome(start_worker, ledger):
    locked, *others = [bystander.enqueue() for _ in range(4)]
    start_worker()
    ledger.wait_for("start", 4)

    with transaction.atomic():
        Task.objects.select_for_update().get(pk=locked.pk)
        ledger.record("go bystander")
        wait_until(lambda: Task.objects.filter(status="succeeded").count() == len(others))

    assert (ended(locked).status, locked.attempts) == ("succeeded", 1)


@contextmanager
def refusing(condition):
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute(
                f"CREATE TRIGGER picky BEFORE UPDATE ON bgtasks_task WHEN NEW.{condition} "
                "BEGIN SELECT RAISE(ABORT, 'picky'); END"
            )
            undo = "DROP TRIGGER picky"
        else:
            cursor.execute(f"ALTER TABLE bgtasks_task ADD CONSTRAINT picky CHECK (NOT {condition})")
            undo = "ALTER TABLE bgtasks_task DROP CONSTRAINT picky"
        try:
            yield
        finally:
            cursor.execute(undo)


def test_an_outcome_that_cannot_be_stored_holds_up_no_other_and_runs_once(start_worker):
    with refusing("encoded_result = '13'"):
        enqueue_many(echo.prepare(n) for n in range(30))
        nul, unstorable = lenient.using(retries=0).enqueue("nul"), lenient.enqueue("unstorable")
        assert start_worker("--burst", "--prefetch", 50).wait() == 0

    tasks = all_ended()
    assert [task.result for task in tasks[:30]] == [None if n == 13 else n for n in range(30)]
    assert {task.attempts for task in tasks} == {1}
    assert (tasks[13].status, errors(tasks[13])) == ("succeeded", ["OutcomeRefused"])
    assert (ended(nul).status, nul.error.message) == ("failed", r"a\x00b \ud800")
    assert (ended(unstorable).status, errors(unstorable)) == ("succeeded", ["Unstorable"])


@pytest.mark.only_on("postgres")
def test_a_result_outlives_a_time_in_which_no_outcome_can_be_stored(start_worker):
    with refusing("status = 'succeeded'"):
        task = echo.enqueue("precious")
        start_worker().wait_for_log("The worker keeps trying")

    assert (ended(task).result, errors(task)) == ("precious", [])
