"""The modes that the queue's SQLite database gets, and how the site fares beside a worker."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from django.db import transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task
from tests.processes import ROOT
from tests.testapp.models import Note
from tests.testapp.tasks.sqlite_writers import hold_the_lock
from tests.waiting import wait_until

pytestmark = pytest.mark.once

PROJECT = """
import json, os, sqlite3, django
from django.conf import settings
from django.core import checks
from django.core.signals import request_finished, request_started
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}
settings.configure(
    INSTALLED_APPS=["django_bgtasks"],
    DATABASES={"default": database | %r, "other": database | {"NAME": "other"}},
)

def on_connect(action):
    connection_created.connect(lambda connection, **kwargs: action(connection), weak=False)

def modes(alias="default"):
    'Return the journal mode, and whether a transaction that only reads keeps writers out.'
    with transaction.atomic(alias):
        [journal] = connections[alias].cursor().execute("PRAGMA journal_mode").fetchone()
        rival = sqlite3.connect("db" if alias == "default" else alias, timeout=0)
        try:
            rival.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return journal, True
        finally:
            rival.close()
    return journal, False

def warnings():
    return [each.id for each in checks.run_checks(tags=["database"], databases=["default"])]
"""
DELETE = "PRAGMA journal_mode = DELETE"
W001 = ["bgtasks.W001"]


@pytest.fixture
def project(tmp_path):
    def run(result, database=None, before="", after=""):
        lines = [PROJECT % (database or {}), before, "django.setup()", after]
        script = "\n".join([*lines, f"print(json.dumps([{result}]))"])
        command, env = [sys.executable, "-c", script], {"PYTHONPATH": str(ROOT)}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))

    return run


def test_only_the_queues_database_gets_the_safe_modes_and_not_before_it_is_used(project):
    found = project("os.listdir(), modes(), modes('other'), warnings()")

    assert found == [[], ["wal", True], ["delete", False], []]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"database": {"OPTIONS": {"transaction_mode": "deferred"}}}, ["wal", False]),
        ({"database": {"OPTIONS": {"init_command": DELETE.lower()}}}, ["delete", True]),
        ({"before": f"on_connect(lambda db: db.cursor().execute({DELETE!r}))"}, ["delete", True]),
        ({"after": f"on_connect(lambda db: db.connection.execute({DELETE!r}))"}, ["delete", True]),
        (
            {"after": "on_connect(lambda db: setattr(db, 'transaction_mode', 'DEFERRED'))"},
            ["wal", False],
        ),
    ],
)
def test_the_projects_own_choice_stands_with_a_warning(project, choice, expected):
    assert project("modes(), warnings()", **choice) == [expected, W001]


def test_a_test_database_stays_one_file(project):
    assert project("modes(), warnings()", {"TEST": {"NAME": "db"}}) == [["delete", True], []]


@pytest.mark.parametrize(
    "database", [{"NAME": "file:db?mode=ro"}, {"OPTIONS": {"init_command": "PRAGMA query_only=1"}}]
)
def test_a_read_only_database_is_left_alone(project, tmp_path, database):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("CREATE TABLE note (text)")

    assert project("modes()", database) == [["delete", False]]


def test_a_busy_database_is_switched_by_a_later_connection(project):
    busy = "writer = sqlite3.connect('db'); writer.execute('BEGIN EXCLUSIVE')"
    steps = "connection.ensure_connection(), writer.close(), modes(), connection.close(), modes()"

    assert project(steps, after=busy)[2::2] == [["delete", True], ["wal", True]]


def test_atomic_requests_take_the_write_lock_unless_their_method_only_reads(project):
    serve = """
def serve(**request):
    request_started.send(None, **request)
    found = modes()[1]
    request_finished.send(None)
    return found
"""
    steps = """serve(environ={"REQUEST_METHOD": "GET"}), serve(environ={"REQUEST_METHOD": "POST"}),
        serve(scope={"method": "HEAD"}), modes()[1]"""

    assert project(steps, {"ATOMIC_REQUESTS": True}, after=serve) == [False, True, False, True]


def test_the_site_reads_and_writes_beside_a_worker_that_always_wants_the_lock(start_worker):
    enqueue_many(hold_the_lock.prepare() for _ in range(2000))
    # One thread leaves the smallest gaps between its transactions.
    start_worker("--threads", 1)
    done = Task.objects.filter(status="succeeded")

    for _ in range(6):
        so_far = done.count()
        wait_until(lambda so_far=so_far: done.count() > so_far)
        with transaction.atomic():
            Note.objects.create(text=str(Note.objects.count()))

    assert Note.objects.count() == 6
    assert Task.objects.filter(status="ready").exists()
