"""The project's connection is left as it was found, and whoever watches it sees every query."""

from contextlib import closing, suppress

import pytest
from django.db import DatabaseError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext

from django_bgtasks import enqueue_many
from django_bgtasks.db.transactions import transaction as queue_transaction
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.servers import PgBouncer, Pgpool
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.sessions import atomic_note, session_state, unique_and_limited

pytestmark = pytest.mark.django_db(transaction=True)
on_postgres = pytest.mark.only_on("postgres")

AWKWARD = "100% of %s and %(x)s; 'so' \\"


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and cursor.fetchone()[0]


@pytest.fixture(autouse=True)
def _fresh_connection(transactional_db):
    connection.close()
    yield
    connection.close()


def in_a_transaction(value):
    with transaction.atomic():
        echo.enqueue(value)


WRITES = {
    "plain": echo.enqueue,
    "in a transaction": in_a_transaction,
    "many": lambda value: enqueue_many([echo.prepare(value)]),
    "unique and limited": unique_and_limited.enqueue,
    "cancel": lambda value: echo.enqueue(value).cancel(),
    "atomic": atomic_note.enqueue,
}


def use_the_queue():
    for number in range(8):
        for write in WRITES.values():
            write(f"{AWKWARD} {number}")
        run_tasks()
    assert set(Task.objects.values_list("status", flat=True)) == {"succeeded", "cancelled"}


@on_postgres
@pytest.mark.parametrize(
    "options",
    [{}, {"server_side_binding": True}, {"server_side_binding": True, "prepare_threshold": 0}],
    ids=["default", "server-side binding", "prepared statements"],
)
def test_the_session_and_the_drivers_connection_stay_as_they_were(monkeypatch, options):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    connection.ensure_connection()
    driver = connection.connection
    names = ("prepare_threshold", "prepared_max", "autocommit", "isolation_level", "cursor_factory")
    before = [getattr(driver, name) for name in names]

    use_the_queue()

    assert connection.connection is driver
    assert [getattr(driver, name) for name in names] == before
    assert session_state() == []


@pytest.mark.only_on("mariadb")
def test_the_sessions_variables_stay_as_they_were():
    def variables():
        with connection.cursor() as cursor:
            cursor.execute("SHOW SESSION VARIABLES")
            found = dict(cursor.fetchall())
        # Any INSERT moves these.
        moving = ("timestamp", "identity", "last_insert_id", "last_gtid", "rand_seed")
        return {name: value for name, value in found.items() if not name.startswith(moving)}

    before = variables()

    use_the_queue()

    assert variables() == before


@on_postgres
def test_an_atomic_task_leaves_nothing_for_the_next_on_its_thread(start_worker):
    enqueue_many(atomic_note.prepare("text") for _ in range(8))
    last = session_state.enqueue()

    assert start_worker("--burst", "--threads", 1).wait() == 0

    assert last.join().result == []


@on_postgres
def test_a_session_that_the_project_clears_still_enqueues():
    for _ in range(3):
        ask("DISCARD ALL")
        with transaction.atomic():
            for _ in range(8):
                echo.enqueue()

    assert Task.objects.count() == 24


@on_postgres
def test_a_hint_names_its_queue_whatever_the_characters(database_server):
    name = "100%s-'é\\;"
    with database_server.connect(connection.settings_dict["NAME"]) as listener:
        listener.execute("LISTEN bgtasks")

        echo.using(queue_name=name).enqueue()

        assert [each.payload for each in listener.notifies(timeout=60, stop_after=1)] == [name]


def test_an_execute_wrapper_sees_each_enqueue():
    seen = []
    with connection.execute_wrapper(lambda run, sql, *rest: seen.append(sql) or run(sql, *rest)):
        for _ in range(11):
            echo.enqueue()

    assert sum(sql.startswith("INSERT") for sql in seen) == 11


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_test_counts_the_same_queries_on_every_run(write):
    counts = set()
    for number in range(20):
        with CaptureQueriesContext(connection) as queries:
            write(number)
        counts.add(len(queries))

    assert len(counts) == 1


def test_a_unique_and_limited_call_states_its_limit_once():
    for _ in ("new", "twin"):
        with CaptureQueriesContext(connection) as queries:
            unique_and_limited.enqueue(1)

        assert sum("bgtasks_limit_nudge" in query["sql"] for query in queries) == 1


TRACED = """
from django.db import connection
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from django_bgtasks import enqueue_many
from tests.testapp.tasks.basics import echo

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
PsycopgInstrumentor().instrument(tracer_provider=provider, skip_dep_check=True)
connection.close()
with provider.get_tracer("site").start_as_current_span("request"):
    for number in range(11):
        echo.enqueue(number)
    enqueue_many(map(echo.prepare, range(10_000)))
spans = exporter.get_finished_spans()
statements = [span.attributes["db.statement"] for span in spans if span.parent]
print(sum("INSERT INTO bgtasks_task" in statement for statement in statements))
"""


@on_postgres
def test_opentelemetry_sees_every_insert_as_part_of_the_request(manage):
    run = manage("shell", "--verbosity", 0, "--command", TRACED)

    # The many are stored 1,000, 4,000 and 5,000 at a time.
    assert run.stdout.split() == [str(11 + 3)], run.stderr


UNDER_PGHISTORY = """
import pghistory
from tests.db.test_sessions import echo, enqueue_many, use_the_queue

with pghistory.context(note="50%"):
    use_the_queue()
    assert len(enqueue_many(map(echo.prepare, range(1_100)))) == 1_100
"""


@on_postgres
@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_pghistory_may_rewrite_every_statement(manage, level):
    options = {"options": "-c default_transaction_isolation=" + level.replace(" ", "\\ ")}

    run = manage("shell", "--command", UNDER_PGHISTORY, database={"OPTIONS": options})

    assert run.returncode == 0, run.stderr
    assert Note.objects.filter(text__startswith=AWKWARD).count() == 8


@on_postgres
def test_an_atomic_task_under_pghistory_may_return_a_percent_sign(start_worker):
    task = atomic_note.enqueue(AWKWARD)

    worker = start_worker("--burst", bgtasks={"MIDDLEWARE": ["tests.db.history.Tracked"]})

    assert worker.wait() == 0
    assert (task.join().status, task.result) == ("succeeded", AWKWARD)


def test_the_first_statement_of_a_transaction_is_rolled_back_with_it():
    with suppress(KeyError), transaction.atomic():
        echo.enqueue()
        echo.enqueue()
        raise KeyError

    assert not Task.objects.exists()


def test_a_broken_transaction_takes_no_task():
    with transaction.atomic():
        echo.enqueue()
        transaction.set_rollback(True)
        with pytest.raises(TransactionManagementError):
            echo.enqueue()


@on_postgres
def test_a_commit_that_fails_is_an_error():
    ask("ALTER TABLE bgtasks_task ADD CONSTRAINT once UNIQUE (payload) INITIALLY DEFERRED")
    try:
        echo.enqueue()
        with pytest.raises(DatabaseError, match='constraint "once"'):
            echo.enqueue()
    finally:
        ask("ALTER TABLE bgtasks_task DROP CONSTRAINT once")


@on_postgres
def test_the_queues_transactions_read_committed_under_a_stricter_default():
    ask("SET default_transaction_isolation = 'repeatable read'")

    with queue_transaction():
        assert ask("SHOW transaction_isolation") == "read committed"


def enqueue_until_the_session_is_long():
    """Return the session's last statement, which is an enqueue's."""
    with transaction.atomic():
        for number in range(150):
            echo.enqueue(number)
        with connection.copy().temporary_connection() as other:
            pid = connection.connection.info.backend_pid
            other.execute("SELECT query FROM pg_stat_activity WHERE pid = %s", [pid])
            return other.fetchone()[0]


@on_postgres
@pytest.mark.parametrize(
    "options",
    [{}, {"server_side_binding": True, "prepare_threshold": 0}],
    ids=["default", "prepared statements"],
)
@pytest.mark.parametrize(
    "using",
    [
        {},
        {"queue_name": AWKWARD, "priority": -7, "retries": 1, "ref": AWKWARD},
        {"title": "A title", "expires": 60},
        {"run_after": 60},
    ],
)
def test_a_long_session_calls_a_procedure_and_stores_the_same_rows(monkeypatch, options, using):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    first = echo.using(**using).enqueue(AWKWARD)
    assert enqueue_until_the_session_is_long().startswith("CALL")
    last = echo.using(**using).enqueue(AWKWARD)

    early, late = (Task.objects.values().get(pk=task.pk) for task in (first, last))
    assert {name: getattr(last, name) for name in late} == late
    different = {name for name in late if late[name] != early[name]}
    assert different <= {"id", "created_at", "run_after", "expires_at"}
    assert late["run_after"] - late["created_at"] == early["run_after"] - early["created_at"]


@on_postgres
def test_a_long_session_still_shows_its_inserts_to_a_test_and_can_roll_them_back():
    enqueue_until_the_session_is_long()
    with transaction.atomic():
        undone = echo.enqueue()
        with CaptureQueriesContext(connection) as queries:
            echo.enqueue()
        transaction.set_rollback(True)

    assert [query["sql"].split()[0] for query in queries] == ["INSERT"]
    assert not Task.objects.filter(pk__gte=undone.pk).exists()


@on_postgres
def test_a_database_that_was_restored_without_the_procedure_still_takes_tasks():
    name = ask("SELECT proname FROM pg_proc WHERE proname ~ '^bgtasks.*insert_task'")
    ask(f"ALTER PROCEDURE {name} RENAME TO set_aside")
    try:
        assert enqueue_until_the_session_is_long().startswith("INSERT")
    finally:
        ask(f"ALTER PROCEDURE set_aside RENAME TO {name}")


@on_postgres
@pytest.mark.parametrize("pooler", [PgBouncer, Pgpool])
def test_a_long_session_enqueues_through_a_pooler(monkeypatch, database_server, pooler):
    with pooler(database_server) as between, monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "PORT", between.port)
        with closing(connection):
            ids = [echo.enqueue(number).pk for number in range(150)]
            in_a_transaction(150)

    assert [task.args for task in Task.objects.order_by("pk")] == [(n,) for n in range(151)]
    assert Task.objects.filter(pk__in=ids).count() == 150
