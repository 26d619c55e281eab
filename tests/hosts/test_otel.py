import re

import pytest
from django.db import connection

ENV = {"DJANGO_SETTINGS_MODULE": "tests.hosts.otel.settings"}


def test_a_worker_makes_spans_of_its_tasks_and_of_nothing_else(manage):
    if connection.vendor == "mysql":
        pytest.skip("The project instruments only psycopg and sqlite3.")
    code = "from tests.hosts.otel.tasks import query; query.enqueue()"
    manage("shell", "--command", code, env=ENV).check_returncode()

    run = manage("run_bgtasks", "--burst", env=ENV)

    assert re.findall("span: root (.*)", run.stdout) == ["process default"], run.stderr
    assert "span: child SELECT" in run.stdout
