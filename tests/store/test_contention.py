"""Callers, workers and schedules that write at the same time."""

import pytest
from django.db import OperationalError, connection, transaction

from django_bgtasks import Priority, Worker, enqueue_many
from django_bgtasks.db import notify
from django_bgtasks.db.transactions import transactional
from django_bgtasks.models import Task
from django_bgtasks.store import transitions
from tests.callers import race, uncommitted
from tests.store.schedules.making import fresh, make
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo, mark
from tests.testapp.tasks.reliability import transfer
from tests.waiting import DEADLINE, wait_until
from tests.worker.watching import SERVERS, all_ended, complaints, ended

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.only_on(*SERVERS)


def notice_deadlocks_quickly():
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET deadlock_timeout = '20ms'")


@on_servers
def test_a_transaction_of_the_queues_own_is_run_again_after_a_deadlock():
    ids, tries = [echo.enqueue().pk for _ in range(2)], []

    @transactional
    def lock_both(number, line_up):
        tries.append(number)
        transitions.lock([ids[number]], wait=True)
        if tries.count(number) == 1:
            line_up()
        transitions.lock([ids[1 - number]], wait=True)
        Note.objects.create(text=str(number))

    race(2, lambda *call: notice_deadlocks_quickly() or lock_both(*call))

    assert len(tries) > 2
    assert sorted(Note.objects.values_list("text", flat=True)) == ["0", "1"]


@on_servers
def test_a_deadlock_that_undoes_the_callers_work_reaches_the_caller():
    tasks = [echo.enqueue() for _ in range(2)]

    def cancel_both(number, line_up):
        notice_deadlocks_quickly()
        try:
            with transaction.atomic():
                Note.objects.create(text=str(number))
                Task.objects.get(pk=tasks[number].pk).cancel()
                line_up()
                Task.objects.get(pk=tasks[1 - number].pk).cancel()
        except OperationalError as error:
            return str(error).lower()

    errors = race(2, cancel_both)

    assert [note.text for note in Note.objects.all()] == [str(errors.index(None))]
    assert "deadlock" in errors[1 - errors.index(None)]


@on_servers
def test_a_late_commit_and_urgent_work_do_not_wait_for_the_end_of_a_backlog(ledger):
    worker = Worker(threads=1, prefetch=4)
    try:
        with uncommitted(echo.enqueue) as late:
            enqueue_many(mark.prepare(seconds=0.02) for _ in range(1_000))
            worker.start()
            # By now its claims resume from the last task that they took.
            ledger.wait_for("start", 10)
        assert ended(late).status == "succeeded"
        assert ended(echo.using(priority=Priority.HIGH).enqueue()).status == "succeeded"
    finally:
        worker.stop()

    assert Task.objects.filter(status="ready").count() > 100


@pytest.mark.only_on("postgres")
def test_a_wake_up_stays_small_however_much_is_enqueued(monkeypatch):
    monkeypatch.setattr(notify, "_sent_at", {})
    with connection.get_new_connection(connection.get_connection_params()) as listener:
        listener.autocommit = True
        listener.execute(f"LISTEN {notify.CHANNEL}")
        enqueue_many(echo.using(queue_name=f"{n:é>100}").prepare() for n in range(300))
        echo.using(queue_name="🎉" * 100).enqueue("x" * 1_000_000)

        heard = [each.payload for each in listener.notifies(timeout=DEADLINE, stop_after=2)]

    assert heard == [notify.ANY_QUEUE, "🎉" * 100]


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_schedule_a_worker_and_a_caller_share_one_sqlite_file(start_worker, mode):
    connection.cursor().execute(f"PRAGMA journal_mode = {mode}")
    schedule = make(every=0.05, overlap=True)
    worker = start_worker(bgtasks={"MAX_IDLE_SLEEP": 0.1})
    wait_until(lambda: fresh(schedule).run_count)
    enough = schedule.run_count + 10

    def write_and_look():
        transfer.enqueue("rent", gated=False)
        enqueue_many(echo.using(unique=True).prepare(n) for n in range(3))
        return fresh(schedule).run_count >= enough

    wait_until(write_and_look, interval=0.005)
    schedule.disable()
    count = Task.objects.filter(name=transfer.name).count()

    assert {(task.status, task.attempts) for task in all_ended()} == {("succeeded", 1)}
    assert (Note.objects.count(), worker.stop(), complaints(worker)) == (count, 0, [])
    connection.cursor().execute("PRAGMA journal_mode = delete")
