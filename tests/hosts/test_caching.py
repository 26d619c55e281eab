"""The queue's rows are fresh in a project that caches its queries, and its own stay cached."""

import sys

import pytest
from django.db import connection

from tests.processes import Process
from tests.servers import find_program


@pytest.fixture
def run_site(commands, settings):
    def run(library, **its_settings):
        # The library comes first, so it is ready before the queue is.
        apps = [library, *settings.INSTALLED_APPS, "tests.hosts.caching"]
        site = commands.start_program(
            *(sys.executable, "-m", "tests.hosts.caching.site"),
            settings={"INSTALLED_APPS": apps, **its_settings},
        )
        assert site.wait() == 0, site.log

    yield run
    with connection.cursor() as cursor:
        cursor.execute("DROP TABLE IF EXISTS tasks_task")


@pytest.mark.only_on("postgres")
def test_rows_are_fresh_with_cachalot(run_site):
    run_site("cachalot", CACHALOT_UNCACHABLE_APPS=["auth"])


@pytest.mark.once
def test_rows_are_fresh_with_cacheops(run_site, tmp_path):
    command = ["redis-server", "--port", "0", "--unixsocket", "redis", "--save", ""]
    program = find_program("redis-server")
    with Process(command, tmp_path / "redis.log", cwd=tmp_path, executable=program) as redis:
        redis.wait_for_log("(?i)ready to accept")
        everything = {"*.*": {"ops": "all", "timeout": 600}}

        run_site("cacheops", CACHEOPS=everything, CACHEOPS_REDIS=f"unix://{tmp_path}/redis")
