"""Workers find the primary, past a node that is silent or has been demoted."""

import socket
from contextlib import suppress

import pytest

from tests.servers import LOOPBACK, Postgres
from tests.testapp.tasks.basics import echo, write_note
from tests.testapp.tasks.demotion import write_when_let
from tests.worker.watching import ended

pytestmark = [pytest.mark.only_on("postgres"), pytest.mark.django_db(transaction=True)]


@pytest.fixture(scope="module")
def standby(database_server, django_db_setup):
    with Postgres(standby_of=database_server) as server:
        yield server


def test_the_workers_own_connections_move(start_worker, proxy, standby, database_server):
    worker = start_worker(database={"PORT": proxy.port})
    assert ended(echo.enqueue()).status == "succeeded"

    proxy.target = standby.port
    proxy.cut()
    worker.wait_for_log("Waiting for the database: .*(read-only|recovery)")
    proxy.target = database_server.port

    assert ended(echo.enqueue()).status == "succeeded"


def test_a_tasks_connection_moves(start_worker, proxy, standby, database_server, ledger):
    worker = start_worker("--threads", 1, database={"PORT": proxy.port})
    task = write_when_let.enqueue()
    ledger.wait_for("start")

    proxy.target = standby.port
    ledger.record("go")
    worker.wait_for_log("read-only transaction")
    proxy.target = database_server.port

    assert ended(task).status == "succeeded"


def test_a_silent_node_is_not_tried_once_the_primary_is_known(start_worker, database_server):
    with socket.create_server((LOOPBACK, 0)) as silent:
        database = {
            "HOST": f"{LOOPBACK},{LOOPBACK}",
            "PORT": f"{silent.getsockname()[1]},{database_server.port}",
            "OPTIONS": {"target_session_attrs": "read-write"},
        }
        # With such a DEAD_AFTER for each node, this would outlast the test.
        start_worker(database=database, bgtasks={"DEAD_AFTER": 3000})
        assert ended(echo.enqueue()).status == "succeeded"
        before = count_callers(silent)

        assert ended(write_note.enqueue("on a new connection")).status == "succeeded"

        assert (before > 0, count_callers(silent)) == (True, 0)


def count_callers(server):
    server.setblocking(False)
    count = 0
    with suppress(BlockingIOError):
        while True:
            server.accept()[0].close()
            count += 1
    return count
