"""A task sees the Django that a request sees, whatever ran on its thread before."""

import pytest
from django.db import connection, connections
from django.db.backends.signals import connection_created

from django_bgtasks import Worker, enqueue_many, poller
from django_bgtasks.testing import run_tasks
from tests.servers import find_program
from tests.testapp.models import Note
from tests.testapp.tasks import leftovers as tasks
from tests.testapp.tasks.leftovers import session_id
from tests.waiting import wait_until
from tests.worker.watching import SERVERS, all_ended, ended, errors

once = pytest.mark.once
on_postgres = pytest.mark.only_on("postgres")
on_servers = pytest.mark.only_on(*SERVERS)

# How to change a session, and a query that shows it.
CHANGES = {
    "postgresql": [
        ("SET ROLE pg_monitor", "SELECT current_user"),
        ("/* why */ set search_path = pg_catalog", "SHOW search_path"),
        ("SELECT 1; SET TIME ZONE 'Asia/Tokyo'", "SHOW TimeZone"),
        ("SELECT set_config('work_mem', '9MB', false)", "SHOW work_mem"),
        (
            "SELECT PG_TRY_ADVISORY_LOCK(7)",
            "SELECT count(*) FROM pg_locks WHERE objid = 7 AND pid = pg_backend_pid()",
        ),
        ("CREATE TEMP TABLE a (n int)", "SELECT to_regclass('a')::text"),
        ("SELECT 1 AS n INTO\nTEMPORARY b", "SELECT to_regclass('b')::text"),
        ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()"),
    ],
    "mysql": [
        ("SET time_zone = '+09:00'", "SELECT @@time_zone"),
        ("SELECT @a := 1", "SELECT @a"),
        ("SELECT GET_LOCK('a', 9)", "SELECT IS_USED_LOCK('a') <=> connection_id()"),
    ],
    "sqlite": [
        ("PRAGMA foreign_keys = OFF", "PRAGMA foreign_keys"),
        ("CREATE TEMP TABLE a (n int)", "SELECT count(*) FROM sqlite_temp_master"),
    ],
}


def result(task):
    assert ended(task).status == "succeeded", list(task.errors.values_list("traceback"))
    return task.result


@once
def test_links_have_the_script_name_in_a_worker_process(start_worker):
    sync, coroutine = tasks.links.enqueue(), tasks.alinks.enqueue()

    start_worker(settings={"FORCE_SCRIPT_NAME": "/shop", "STATIC_URL": "static/"})

    assert result(sync) == ["/shop/admin/", "/shop/static/site.css"]
    assert result(coroutine) == sync.result * 2


@once
def test_links_have_the_script_name_in_tests_embedded_workers_and_pollers(
    transactional_db, settings
):
    settings.FORCE_SCRIPT_NAME, seen = "/shop", {}

    @poller
    def sync():
        seen["sync"] = tasks.links()

    @poller
    async def coroutine():
        seen["async"] = await tasks.alinks()

    enqueue_many([tasks.links.prepare(), tasks.alinks.prepare()])
    run_tasks()
    enqueue_many([tasks.links.prepare(), tasks.alinks.prepare()])
    with Worker(), sync, coroutine:
        wait_until(lambda: len(seen) == 2)
        found = [*seen.values(), *(task.result for task in all_ended())]

    assert {link for links in found for link in links[::2]} == {"/shop/admin/"}


@once
def test_nothing_that_a_task_sets_reaches_the_next(transactional_db, ledger):
    with Worker(threads=1):
        clean = result(tasks.look_around.enqueue())
        result(tasks.litter.enqueue())
        result(tasks.in_a_sync_call.enqueue("litter"))
        assert errors(ended(tasks.leave_a_callback.enqueue())) == [
            "django.db.transaction.TransactionManagementError"
        ]
        result(tasks.insert.enqueue("commits"))
        Note.objects.all().delete()

        assert result(tasks.look_around.enqueue()) == clean
        assert result(tasks.in_a_sync_call.enqueue("look_around")) == clean
    assert ledger.count("callback") == 0


@once
@pytest.mark.parametrize("how", ["attribute", "settings", "wrapper"])
def test_a_task_that_sends_no_query_leaves_nothing_either(transactional_db, how):
    untouched, litter = (tasks.litter_without_a_query.prepare(each) for each in (None, how))
    enqueue_many([tasks.look_around.prepare(), untouched, litter, tasks.look_around.prepare()])

    Worker(threads=1, burst=True).run()

    before, *_, after = all_ended()
    assert result(after) == result(before)


@pytest.mark.parametrize("kind", ["sql", "asql", "sql_on_any_thread"])
def test_a_changed_session_lasts_for_its_task_and_no_longer(transactional_db, kind):
    task = getattr(tasks, kind)
    with Worker(threads=1):
        for change, question in CHANGES[connection.vendor]:
            usual = result(task.enqueue(question))
            assert result(task.enqueue(change, question)) != usual, change
            assert result(task.enqueue(question)) == usual, change


def test_async_tasks_on_one_thread_do_not_see_each_others_sessions(transactional_db, ledger):
    change, question = CHANGES[connection.vendor][0]
    with Worker(threads=1):
        usual = result(tasks.asql.enqueue(question))
        changed = tasks.asql_with_a_pause.enqueue(change, question)
        ledger.wait_for("paused")
        assert result(tasks.asql.enqueue(question)) == usual
        ledger.record("go")
        assert result(changed) != usual
        assert result(tasks.asql.enqueue(question)) == usual


@on_postgres
def test_a_pool_passes_on_no_changed_session(start_worker):
    start_worker("--threads", 1, database={"OPTIONS": {"pool": {"min_size": 1}}})

    assert result(tasks.sql.enqueue("SET work_mem = '9MB'", "SHOW work_mem")) == "9MB"
    assert result(tasks.sql.enqueue("SHOW work_mem")) != "9MB"


@on_servers
def test_ordinary_work_keeps_its_connection_as_the_project_set_it_up(transactional_db):
    queries = []

    def count(execute, sql, *rest):
        queries.append(sql)
        return execute(sql, *rest)

    def set_up(connection, **kwargs):
        connection.execute_wrappers.append(count)
        with connection.cursor() as cursor:
            cursor.execute(CHANGES[connection.vendor][1][0].replace("pg_catalog", "public"))

    connection.ensure_connection()
    connection_created.connect(set_up)
    try:
        with Worker(threads=1):
            first = result(tasks.ordinary_work.enqueue())
            result(tasks.insert.enqueue("atomic"))
            assert result(tasks.ordinary_work.enqueue()) == first
    finally:
        connection_created.disconnect(set_up)
    assert queries.count(session_id()) == 2


@once
def test_playwright_leaves_no_event_loop_for_the_next_task(start_worker):
    start_worker("--threads", 1)

    assert result(tasks.start_playwright.enqueue()) == "chromium"
    assert result(tasks.write_and_start_playwright.enqueue()) == "chromium"
    assert result(tasks.in_a_sync_call.enqueue("start_playwright")) == "chromium"

    assert result(tasks.look_around.enqueue())["notes"] == 1
    assert result(tasks.in_a_sync_call.enqueue("look_around"))["notes"] == 1


@once
def test_a_browser_that_is_kept_between_tasks_goes_on_working(start_worker):
    chromium = str(find_program("chromium"))
    start_worker("--threads", 1)

    for word in ("one", "two"):
        assert result(tasks.render_in_a_kept_browser.enqueue(chromium, f"<b>{word}</b>")) == word
        assert result(tasks.look_around.enqueue())["notes"] == 0


@on_postgres
@pytest.mark.parametrize("limits_set_calls", [False, True])
def test_a_tenants_schema_lasts_for_its_task_and_no_longer(start_worker, ledger, limits_set_calls):
    tasks.run_sql("CREATE SCHEMA IF NOT EXISTS acme")
    engine = {"ENGINE": "django_tenants.postgresql_backend"}
    limits = {"TENANT_LIMIT_SET_CALLS": limits_set_calls}
    start_worker("--threads", 1, database=engine, settings=limits)

    schema, session = result(tasks.visit_tenant.enqueue("acme"))
    assert schema == "acme"
    assert result(tasks.visit_tenant.enqueue(None)) == ("public", session)
    result(tasks.visit_tenant.enqueue("acme", query=False))
    assert result(tasks.visit_tenant.enqueue(None)) == ("public", session)

    paused = tasks.avisit_tenant.enqueue("acme", pause=True)
    ledger.wait_for("paused")
    schema, session = result(tasks.avisit_tenant.enqueue(None))
    ledger.record("go")
    assert (schema, result(paused)) == ("public", ("acme", session))
    assert result(tasks.avisit_tenant.enqueue(None)) == ("public", session)


def end_session(server, number):
    if connection.vendor == "postgresql":
        server.execute("SELECT pg_terminate_backend(%s, 10000)", [number])
    else:
        server.execute(f"KILL {number}")
        listed = "SELECT id FROM information_schema.processlist WHERE id = %s"
        wait_until(lambda: not server.execute(listed, [number]))


@on_servers
def test_a_connection_that_died_before_the_first_query_costs_nothing(
    start_worker, database_server, ledger
):
    databases = {alias: dict(connection.settings_dict) for alias in connections}
    start_worker("--threads", 1, settings={"DATABASES": databases})

    for task in (tasks.sql, tasks.asql):
        for alias in databases:
            end_session(database_server, result(task.enqueue(session_id(), alias=alias)))
            assert result(task.enqueue("SELECT 1", alias=alias)) == 1
    session = result(tasks.sql.enqueue(session_id(), alias="other"))
    begun = tasks.sql_when_told.enqueue("SELECT 1", "other")
    ledger.wait_for("waiting")
    end_session(database_server, session)
    ledger.record("go")

    assert result(begun) == 1
    assert {task.attempts for task in all_ended()} == {1}


@on_postgres
def test_dead_connections_in_a_pool_cost_nothing(start_worker, database_server):
    pooled = connection.settings_dict | {"OPTIONS": {"pool": True, "application_name": "pooled"}}
    start_worker("--threads", 1, settings={"DATABASES": dict.fromkeys(connections, pooled)})
    sessions = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pooled'"

    for task in (tasks.sql, tasks.asql):
        for alias in connections:
            result(task.enqueue("SELECT 1", alias=alias))
            for (number,) in database_server.execute(sessions):
                end_session(database_server, number)
            assert result(task.enqueue("SELECT 1", alias=alias)) == 1


@on_servers
def test_tasks_share_the_few_connections_that_the_server_has_free(start_worker, database_server):
    if connection.vendor == "postgresql":
        database_server.execute("CREATE ROLE rationed LOGIN CONNECTION LIMIT 2")
        slow = "SELECT 1 FROM pg_sleep(0.02)"
    else:
        database_server.execute("CREATE USER rationed@'127.0.0.1' WITH MAX_USER_CONNECTIONS 2")
        database_server.execute("GRANT SELECT ON *.* TO rationed@'127.0.0.1'")
        slow = "SELECT sleep(0.02)"
    usual = dict(connection.settings_dict)
    enqueue_many(task.prepare(slow, alias="other") for task in [tasks.sql, tasks.asql] * 20)

    start_worker(settings={"DATABASES": {"default": usual, "other": usual | {"USER": "rationed"}}})

    assert {(task.status, task.failures) for task in all_ended()} == {("succeeded", 0)}


@on_postgres
def test_a_task_that_waits_in_vain_for_a_connection_spends_no_retry(start_worker, database_server):
    database_server.execute("CREATE ROLE barred LOGIN CONNECTION LIMIT 0")
    usual = dict(connection.settings_dict)
    databases = {"default": usual, "other": usual | {"USER": "barred"}}
    task = tasks.sql.enqueue("SELECT 1", alias="other")
    start_worker(bgtasks={"DEAD_AFTER": 5}, settings={"DATABASES": databases})
    wait_until(lambda: errors(task))

    database_server.execute("ALTER ROLE barred CONNECTION LIMIT 1")

    assert (result(task), task.failures) == (1, 0)


def test_a_raw_transaction_left_open_takes_no_later_tasks_writes_with_it(start_worker):
    tasks.sql.enqueue("BEGIN", "INSERT INTO testapp_note (text) VALUES ('abandoned')")
    later = tasks.sql.enqueue("INSERT INTO testapp_note (text) VALUES ('kept')")

    assert start_worker("--burst", "--threads", 1).wait() == 0

    assert later.join(0).status == "succeeded"
    assert list(Note.objects.values_list("text", flat=True)) == ["kept"]
