"""On PostgreSQL a worker claims through functions that `migrate` creates, or else without."""

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from django_bgtasks import Worker, current_task, enqueue_many
from django_bgtasks.db import postgres, queue_dialect
from django_bgtasks.db.routines import Routine
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.models import Task
from django_bgtasks.store import checkpoints, claim, next_due, transitions
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_worker
from tests.bodies import atomic, enqueue, fresh
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.surroundings import atomic_echo
from tests.worker.watching import ended

pytestmark = [pytest.mark.only_on("postgres"), pytest.mark.django_db(transaction=True)]


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and [value for (value,) in cursor.fetchall()]


def functions():
    return query("SELECT proname FROM pg_proc WHERE proname LIKE 'bgtasks%' ORDER BY 1")


def test_a_worker_claims_through_a_function(start_worker, proxy):
    requests = []
    proxy.on_request = lambda link, data: requests.append(data)
    task = echo.enqueue(7)

    start_worker(database={"PORT": proxy.port})

    assert ended(task).result == 7
    assert any(f"FROM {name}(".encode() in b"".join(requests) for name in functions())


def test_a_worker_outlasts_the_loss_of_its_functions_and_migrate_restores_them():
    installed = functions()
    try:
        with Worker():
            echo.enqueue().join(60)
            query(f"DROP ROUTINE {', '.join(installed)}")
            assert echo.enqueue(7).join(60).result == 7
    finally:
        call_command("migrate", verbosity=0)

    assert functions() == installed


def test_a_thread_that_runs_atomic_tasks_outlasts_the_loss_of_its_functions():
    try:
        with Worker(threads=1):
            assert [atomic_echo.enqueue(n).join(60).result for n in range(15)] == [*range(15)]
            query(f"DROP ROUTINE {', '.join(functions())}")
            ended(atomic_echo.enqueue(0))
            assert atomic_echo.enqueue(7).join(60).result == 7
    finally:
        call_command("migrate", verbosity=0)


def test_a_lost_claim_undoes_an_atomic_task_that_ends_through_a_function():
    def lose_the_claim():
        if current_task().attempt == 1:
            Note.objects.create(text="undone")
            Task.objects.filter(pk=current_task().id).update(claim=0)

    enqueue_many(atomic_echo.prepare(n) for n in range(15))
    run_tasks(raise_failures=True)
    task = enqueue(lose_the_claim, atomic)

    run_tasks()

    assert (fresh(task).status, task.attempts, Note.objects.count()) == ("succeeded", 2, 0)


def test_steps_through_a_function_reset_the_counts_and_stop_with_the_claim():
    seen = []

    def body():
        if current_task().attempt > 1:
            return
        task, row = current_task(), Task.objects.filter(pk=current_task().id)
        for number in range(15):
            task.step(f"step {number}", int, number)
        row.update(failures=2, crashes=1)
        task.step("after a setback", int)
        seen.append(row.values_list("failures", "crashes").get())
        row.update(claim=0)
        try:
            task.step("too late", int)
        except ClaimLost:
            seen.append("lost")

    task = enqueue(body)
    sent = []
    with connection.execute_wrapper(lambda run, sql, *rest: sent.append(sql) or run(sql, *rest)):
        run_tasks(raise_failures=True)

    assert seen == [(0, 0), "lost"]
    assert task.checkpoints.count() == 16
    assert any(checkpoints.write_routine(queue_dialect()).name in sql for sql in sent)


def test_every_routine_of_a_busy_worker_has_its_function(monkeypatch):
    used, statement = set(), Routine.statement
    monkeypatch.setattr(Routine, "statement", lambda self: used.add(self.name) or statement(self))

    def body():
        current_task().step("first", int)
        current_task().sleep("nap", 0.01)
        return current_task().wait_for("paid")

    with Worker():
        task = enqueue(body)
        task.send("paid", 5)
        assert task.join(60).result == 5

    assert len(used) >= 7
    assert used <= set(functions())


def test_removing_the_app_removes_its_functions():
    with transaction.atomic():
        query("ALTER TABLE bgtasks_task RENAME TO gone")
        call_command("migrate", "auth", verbosity=0)
        left = functions()
        transaction.set_rollback(True)

    assert left == []


@pytest.mark.parametrize("privilege", ["USAGE ON LANGUAGE plpgsql", "CREATE ON SCHEMA public"])
def test_a_role_that_may_not_create_functions_can_migrate(privilege):
    with transaction.atomic():
        query(f"DROP ROUTINE {', '.join(functions())}")
        query("CREATE ROLE restricted")
        query("GRANT ALL ON ALL TABLES IN SCHEMA public TO restricted")
        query("GRANT CREATE ON SCHEMA public TO PUBLIC")
        query(f"REVOKE {privilege} FROM PUBLIC")
        query("SET LOCAL ROLE restricted")
        call_command("migrate", verbosity=0)
        left = functions()
        transaction.set_rollback(True)

    assert left == []


def test_a_routine_follows_the_search_path_as_a_plain_statement_does(monkeypatch):
    monkeypatch.setattr(postgres, "is_tuned", lambda db: True)
    request = claim.Request(queue_name="default", limit=1, worker_id=add_worker().pk)
    # Enough for the session to begin inserting through its routine.
    public = [echo.enqueue().pk for _ in range(120)]
    assert [each.id for each in claim.claim(request).attempts] == public[:1]

    with transaction.atomic():
        query("CREATE SCHEMA tenant")
        query("CREATE TABLE tenant.bgtasks_task (LIKE bgtasks_task INCLUDING ALL)")
        query("SET LOCAL search_path = tenant, public")
        own = echo.enqueue(7)
        claimed = [(each.id, "7" in each.payload) for each in claim.claim(request).attempts]
        in_public = query("SELECT count(*) FROM public.bgtasks_task")
        transaction.set_rollback(True)

    assert (claimed, in_public) == ([(own.pk, True)], [120])


@pytest.mark.parametrize("after", [None, (0, 0)])
def test_a_plan_that_was_made_for_an_empty_table_reads_little_of_a_full_one(monkeypatch, after):
    read = """
        SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
        WHERE relname = 'bgtasks_task'"""
    monkeypatch.setattr(postgres, "is_tuned", lambda db: True)
    request = claim.Request(queue_name="default", limit=2, worker_id=add_worker().pk, after=after)
    query("VACUUM FULL ANALYZE bgtasks_task")
    connection.close()
    assert not claim.claim(request).attempts
    enqueue_many(echo.prepare() for _ in range(1000))

    with transaction.atomic():
        [before] = query(read)
        assert len(claim.claim(request).attempts) == 2
        assert query(read)[0] - before < 10


def test_so_do_the_plans_for_successes_and_for_housekeeping(monkeypatch):
    read = """
        SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
        WHERE relname IN ('bgtasks_task', 'bgtasks_dependency')"""

    def use_routines():
        transitions.succeed_in_bulk({1: 7, 2: 7}, {}, wait=False)
        transitions.succeed_in_bulk({1: 7, 900: 7}, {}, wait=False)
        claim.ready_queues()
        next_due.read()

    monkeypatch.setattr(postgres, "is_tuned", lambda db: True)
    query("VACUUM FULL ANALYZE bgtasks_task, bgtasks_dependency")
    connection.close()
    use_routines()
    dependant = echo.using(depends_on=echo.enqueue())
    enqueue_many(dependant.prepare() for _ in range(1000))
    query("UPDATE bgtasks_dependency SET state = 'pending'")

    with transaction.atomic():
        [before] = query(read)
        use_routines()
        assert query(read)[0] - before < 20
