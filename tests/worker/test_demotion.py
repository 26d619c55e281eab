"""A proxy may leave a connection on a server that is no longer the primary. Workers move on."""

import pytest

from tests.servers import Postgres
from tests.testapp.tasks.basics import echo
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
