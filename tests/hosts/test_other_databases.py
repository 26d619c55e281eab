"""The project's other databases may use any back end."""

import pytest
from django.db import connection

from tests.hosts.other_databases import tasks
from tests.waiting import DEADLINE, wait_until


@pytest.fixture
def start_with(start_worker):
    def start(**databases):
        settings = {"DATABASES": {"default": connection.settings_dict, **databases}}
        bgtasks = {"IMPORTS": [tasks.__name__]}
        return start_worker("--threads", 2, settings=settings, bgtasks=bgtasks)

    return start


def outcome(task, alias, sql):
    ended = task.enqueue(alias, sql).join(DEADLINE)
    return ended.result if ended.status == "succeeded" else ended.error.type.rpartition(".")[2]


@pytest.mark.once
def test_a_back_end_that_is_unknown_or_missing_fails_no_other_task(start_with):
    worker = start_with(
        unknown={"ENGINE": "tests.hosts.other_databases", "NAME": ":memory:"},
        dummy={},
        missing={"ENGINE": "django.db.backends.oracle"},
    )

    for task in (tasks.query, tasks.async_query):
        assert outcome(task, "unknown", "SELECT 1") == 1
        assert outcome(task, "unknown", "SELECT nothing") == "OperationalError"
        assert outcome(task, "dummy", "SELECT 1") == "ImproperlyConfigured"
        assert outcome(task, "missing", "SELECT 1") in (
            "ImproperlyConfigured",
            "ModuleNotFoundError",
        )
        assert outcome(task, "unknown", "SELECT 2") == 2
    assert worker.stop() == 0


@pytest.mark.only_on("mariadb", "mysql")
def test_tasks_can_use_mysql_connector(start_with, database_server):
    options = {"charset": "utf8mb4", "collation": "utf8mb4_general_ci"}
    worker = start_with(
        legacy=connection.settings_dict | {"ENGINE": "mysql.connector.django", "OPTIONS": options}
    )
    sleeping = "SELECT COUNT(*) FROM information_schema.processlist WHERE info LIKE 'SELECT SLEEP%'"

    for task in (tasks.query, tasks.async_query):
        assert outcome(task, "legacy", "SELECT nothing") == "ProgrammingError"
        session = outcome(task, "legacy", "SELECT CONNECTION_ID()")
        database_server.execute(f"KILL {session:d}")
        assert outcome(task, "legacy", "SELECT 1") == 1
        assert outcome(task, "legacy", "KILL CONNECTION_ID()").endswith("Error")
        assert outcome(task, "legacy", "SELECT 2") == 2

        assert outcome(task.using(timeout=0.5), "legacy", "SELECT SLEEP(600)") == "TaskTimeout"
        wait_until(lambda: tasks.fetch("default", sleeping) == 0)
    assert worker.stop() == 0
    assert "AttributeError" not in worker.log
