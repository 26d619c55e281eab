"""What the queue needs of a database and its driver, and what it says when that is missing."""

import re
import sqlite3
import tomllib
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from django.core import checks
from django.db import connection, connections

from django_bgtasks.db.postgres import OLDEST_PSYCOPG
from django_bgtasks.scheduling import cron
from django_bgtasks.store.reports import listing
from tests import manual
from tests.processes import ROOT
from tests.testapp.tasks.basics import mark

pytestmark = pytest.mark.django_db


def errors():
    found = checks.run_checks(tags=["bgtasks", "database"], databases=["default"])
    return [(each.id, each.msg) for each in found if each.is_serious()]


def test_the_database_of_this_run_is_new_enough():
    assert errors() == []


@pytest.mark.only_on("mariadb", "mysql")
def test_a_server_that_django_takes_may_be_too_old_for_the_queue(monkeypatch):
    old, oldest = (10, 5, 29), (10, 6, 0)
    if not connection.mysql_is_mariadb:
        old, oldest = (8, 0, 16), (8, 0, 17)

    monkeypatch.setattr(connections["default"], "mysql_version", oldest)
    assert errors() == []
    monkeypatch.setattr(connections["default"], "mysql_version", old)
    [(check, message)] = errors()

    assert check == "bgtasks.E005"
    assert re.search(r"MariaDB 10.6 or later.*10.5.29|MySQL 8.0.17 or later.*8.0.16", message)


@pytest.mark.only_on("sqlite")
def test_an_sqlite_that_takes_too_few_parameters_is_refused():
    connection.ensure_connection()
    usual = connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    try:
        [(check, message)] = errors()
    finally:
        connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, usual)

    assert check == "bgtasks.E005"
    assert "3.32" in message


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize(
    ("version", "is_refused"),
    [("2.9.10 (dt dec pq3 ext lo64)", True), ("3.2.9", True), ("3.2.10", False)],
)
def test_a_driver_that_django_takes_may_be_too_old_for_the_queue(monkeypatch, version, is_refused):
    monkeypatch.setattr(connection.Database, "__version__", version)

    assert [check for check, _ in errors()] == ["bgtasks.E004"] * is_refused


@pytest.mark.once
def test_the_extra_installs_a_driver_that_the_check_takes():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    [requirement] = project["optional-dependencies"]["postgres"]

    assert tuple(map(int, re.findall(r"\d+", requirement))) == OLDEST_PSYCOPG


@pytest.mark.once
def test_a_cron_range_of_one_value_stays_one_value_under_a_step():
    """Before 2.9, cronsim read "9-9/2" as "9/2": every second hour from nine on."""
    after = datetime(2025, 1, 1, 9, tzinfo=UTC)

    assert cron.next_after("0 9-9/2 * * *", ZoneInfo("UTC"), after) == after.replace(day=2)


# PostgreSQL follows the database's locale, and that of the tests knows only ASCII.
@pytest.mark.only_on("sqlite", "mariadb", "mysql")
@pytest.mark.parametrize("typed", ["émile", "ÉMILE", "(ÜBER)", "отчёт"])
def test_a_search_ignores_the_case_of_any_letter(typed):
    wanted = mark.using(title="Émile (über) ОТЧЁТ").enqueue()
    mark.using(title="Emile über").enqueue()
    mark.enqueue()

    assert listing.page(listing.Filters(search=typed)).tasks == [wanted]


@pytest.mark.only_on("postgres")
def test_the_manuals_query_finds_an_idle_transaction_that_holds_up_vacuum(database_server):
    [query] = manual.blocks(manual.read("deployment"), "sql")

    with database_server.connect() as writer, writer.transaction():
        # Between its statements it has an id, but no snapshot.
        writer.execute("SELECT pg_current_xact_id()")

        ages = {pid: age for pid, _, age in database_server.execute(query)}

        assert ages[writer.info.backend_pid] is not None
