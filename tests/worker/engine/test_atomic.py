"""Enqueuing is part of the caller's transaction, and an atomic task's writes happen once."""

import os
from contextlib import suppress
from signal import SIGKILL

import pytest
from django.db import connection, transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Progress, Task
from tests.testapp.models import Note
from tests.testapp.tasks.basics import mark
from tests.testapp.tasks.commits import pay, pay_once
from tests.testapp.tasks.leftovers import insert, update_both
from tests.testapp.tasks.reliability import broken_transfer, fan_out, transfer
from tests.waiting import wait_until
from tests.worker.watching import SERVERS, all_ended, complaints, ended, errors

on_servers = pytest.mark.only_on(*SERVERS)


def notes():
    return sorted(Note.objects.values_list("text", flat=True))


def isolated_at(level):
    if level == "server's serializable":
        if connection.vendor == "postgresql":
            return {"OPTIONS": {"options": "-c default_transaction_isolation=serializable"}}
        level = "serializable"
    if connection.vendor == "postgresql":
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        level = IsolationLevel[level.upper().replace(" ", "_")]
    return {"OPTIONS": {"isolation_level": level}}


def test_a_task_runs_only_if_and_when_its_transaction_commits(start_worker, ledger, commands):
    start_worker()
    with suppress(ZeroDivisionError), transaction.atomic():
        mark.enqueue("rolled back")
        raise ZeroDivisionError
    with transaction.atomic():
        kept = mark.enqueue("kept")
        with suppress(ZeroDivisionError), transaction.atomic():
            enqueue_many([mark.prepare("savepoint rolled back")])
            raise ZeroDivisionError
        if connection.vendor != "sqlite":
            # The worker takes a later task, and so has looked since.
            script = "from tests.testapp.tasks.basics import mark; mark.enqueue('later').join(60)"
            assert commands.run("shell", "--command", script).returncode == 0
        assert ledger.count(label="kept") == 0

    assert ended(kept).status == "succeeded"
    assert [(e.label, e.id) for e in ledger.entries() if e.label != "later"] == [("kept", kept.pk)]


def test_an_atomic_task_that_is_killed_writes_once(start_worker, ledger):
    task = transfer.enqueue("rent")
    start_worker()
    [first] = ledger.wait_for("start")

    os.kill(first.pid, SIGKILL)
    ledger.record("go rent 2")

    assert (ended(task).status, task.attempts, notes()) == ("succeeded", 2, ["rent"])


def test_an_atomic_task_keeps_its_writes_if_and_only_if_it_succeeds(start_worker):
    failed = broken_transfer.enqueue("in the body")
    committed = broken_transfer.enqueue("after the commit")
    timed_out = broken_transfer.using(timeout=0.3).enqueue("hanging")

    assert start_worker("--burst").wait() == 0

    assert (ended(failed).status, errors(failed)) == ("failed", ["ValueError"])
    assert (ended(timed_out).status, errors(timed_out)) == ("failed", ["TaskTimeout"])
    assert (ended(committed).status, notes()) == ("succeeded", ["after the commit"])


@on_servers
@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_an_atomic_task_that_lost_its_claim_commits_nothing(start_worker, ledger, level):
    task = transfer.enqueue("rent")
    worker = start_worker(database=isolated_at(level))
    ledger.wait_for("start")

    # In one step, so that the body reaches its end before the worker can interrupt it.
    with transaction.atomic():
        Task.objects.update(status="succeeded", claim=None, encoded_result='"by another"')
        ledger.record("go rent 1")

    assert worker.stop() == 0
    assert (ended(task).result, notes()) == ("by another", [])


@on_servers
def test_an_atomic_task_reports_progress_under_repeatable_read(start_worker, ledger):
    task = transfer.enqueue("rent")
    start_worker(database=isolated_at("repeatable read"))
    wait_until(Progress.objects.filter(done=1).exists)

    ledger.record("go rent 1")
    ledger.record("go rent 2")

    assert (ended(task).status, errors(task)) == ("succeeded", [])
    wait_until(Progress.objects.filter(done=2).exists)


@on_servers
def test_an_atomic_task_whose_commit_gets_no_reply_writes_once(start_worker, ledger, proxy):
    def lose_the_reply(link, data):
        if b"testapp_note" in link.sent and link.sent.rstrip(b"\0").endswith(b"COMMIT"):
            link.cut()
            ledger.record("cut")

    proxy.on_reply = lose_the_reply
    task = transfer.enqueue("rent", gated=False)

    assert start_worker("--burst", database={"PORT": proxy.port}).wait() == 0

    assert (ledger.count("cut"), ledger.count("start")) == (1, 1)
    assert (ended(task).status, errors(task), notes()) == ("succeeded", [], ["rent"])


@on_servers
@pytest.mark.parametrize("level", ["read committed", "repeatable read", "server's serializable"])
def test_tasks_that_enqueue_tasks_meet_no_deadlock(start_worker, ledger, level):
    enqueue_many(fan_out.prepare(depth=3, width=5) for _ in range(3))

    worker = start_worker("--processes", 2, "--burst", database=isolated_at(level))

    assert worker.wait() == 0
    assert {(task.status, task.attempts) for task in all_ended()} == {("succeeded", 1)}
    assert ledger.count("start") == Task.objects.count() == 3 * (1 + 5 + 25 + 125)
    assert complaints(worker) == []


@on_servers
@pytest.mark.parametrize("level", ["repeatable read", "serializable", "server's serializable"])
def test_atomic_tasks_spend_no_retry_on_a_conflict_with_the_queues_write(start_worker, level):
    enqueue_many(insert.prepare(f"{n:03}") for n in range(300))

    assert start_worker("--burst", database=isolated_at(level)).wait() == 0

    assert {(task.status, task.failures) for task in all_ended()} == {("succeeded", 0)}
    assert notes() == [f"{n:03}" for n in range(300)]


@on_servers
def test_an_atomic_task_that_the_server_undoes_in_its_body_spends_no_retry(start_worker):
    one, two = (Note.objects.create().pk for _ in range(2))
    enqueue_many([update_both.prepare(one, two), update_both.prepare(two, one)])

    start_worker(database=isolated_at("serializable"))

    tasks = all_ended()
    assert {(task.status, task.failures) for task in tasks} == {("succeeded", 0)}
    assert sum(task.attempts for task in tasks) > 2
    assert len(set(notes())) == 1


def signals_sent(ledger):
    return [entry.label for entry in ledger.entries("signal")]


def is_the_commit(link, sent):
    return b"testapp_note" in link.sent and sent.rstrip(b"\0").endswith(b"COMMIT")


@on_servers
def test_a_commit_whose_reply_is_lost_is_announced_as_a_success(start_worker, ledger, proxy):
    proxy.on_reply = lambda link, data: is_the_commit(link, link.sent) and link.cut()
    task = pay.enqueue()

    worker = start_worker("--burst", database={"PORT": proxy.port})

    assert worker.wait() == 0
    assert (ended(task).status, notes()) == ("succeeded", ["paid"])
    assert signals_sent(ledger) == ["succeeded"]
    assert [entry.notes for entry in ledger.entries("callback")] == [1]
    assert complaints(worker) == []


@pytest.mark.only_on("postgres")
def test_a_transaction_that_cannot_begin_costs_no_attempt(start_worker, ledger, proxy):
    lost = []

    def lose_the_first_begin(link, data):
        if b"tcp_keepalives" in data and not lost:
            lost.append(data)
            link.cut()

    proxy.on_request = lose_the_first_begin
    task = pay.enqueue()
    start_worker(database={"PORT": proxy.port})

    assert (ended(task).status, task.attempts, notes()) == ("succeeded", 1, ["paid"])
    assert len(lost) == 1


@on_servers
def test_a_commit_that_never_arrives_is_not_announced_as_a_success(start_worker, ledger, proxy):
    def lose_the_first_commit(link, data):
        if is_the_commit(link, data) and ledger.count("start") == 1:
            link.cut()

    proxy.on_request = lose_the_first_commit
    task = pay.using(retries=1).enqueue()
    start_worker(bgtasks={"BACKOFF": 0}, database={"PORT": proxy.port})

    assert (ended(task).status, task.attempts, notes()) == ("succeeded", 2, ["paid"])
    wait_until(lambda: signals_sent(ledger)[-1:] == ["succeeded"])
    assert signals_sent(ledger).count("succeeded") == 1


@on_servers
def test_a_commit_that_cannot_be_confirmed_is_not_announced_as_a_failure(
    start_worker, ledger, proxy
):
    def go_down(link, data):
        if is_the_commit(link, link.sent):
            proxy.cut(refuse=True)

    proxy.on_reply = go_down
    task = pay.enqueue()
    worker = start_worker(bgtasks={"DEAD_AFTER": 2}, database={"PORT": proxy.port})
    worker.wait_for_log("did not confirm the commit")

    proxy.restore()

    worker.wait_for_log("did commit")
    assert (ended(task).status, errors(task), notes()) == ("succeeded", [], ["paid"])
    assert (ledger.count("start"), signals_sent(ledger)) == (1, [])


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize(
    ("retries", "status", "sent"),
    [(0, "failed", ["failed"]), (1, "succeeded", ["retrying", "succeeded"])],
)
def test_with_on_crash_fail_a_conflict_is_an_error_like_any_other(
    start_worker, ledger, retries, status, sent
):
    task = pay_once.using(retries=retries).enqueue(Note.objects.create().pk)
    start_worker(database=isolated_at("repeatable read"))
    ledger.wait_for("start")

    Note.objects.update(text="by another")
    ledger.record("go")

    assert (ended(task).status, task.failures, ledger.count("start")) == (status, 1, retries + 1)
    wait_until(lambda: signals_sent(ledger) == sent)


def test_an_atomic_task_fails_if_a_middlewares_transaction_around_it_does(start_worker):
    task = insert.using(retries=0).enqueue("undone")
    middleware = {"MIDDLEWARE": ["tests.testapp.tasks.commits.UndoneAtTheEnd"]}

    assert start_worker("--burst", bgtasks=middleware).wait() == 0

    assert (task.join(0).status, task.error.type) == ("failed", "django.db.utils.IntegrityError")
    assert notes() == []
