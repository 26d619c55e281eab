"""Statements that skip the cursor behave as those that do not."""

from contextlib import suppress

import pytest
from django.db import DatabaseError, connection, transaction
from django.db.transaction import TransactionManagementError

from django_bgtasks.models import Task
from django_bgtasks.store import sessions
from django_bgtasks.store.transactions import transaction as queue_transaction
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.only_on("postgres")


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and cursor.fetchone()[0]


@pytest.fixture(autouse=True)
def _prepared(transactional_db, monkeypatch):
    monkeypatch.setattr(sessions, "_distrusted", set())
    connection.close()
    for _ in range(8):
        echo.enqueue()
    assert ask("SELECT count(*) FROM pg_prepared_statements") == 1
    Task.objects.all().delete()
    yield
    connection.close()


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


def test_a_commit_that_fails_is_an_error():
    ask("ALTER TABLE bgtasks_task ADD CONSTRAINT once UNIQUE (payload) INITIALLY DEFERRED")
    try:
        echo.enqueue()
        with pytest.raises(DatabaseError, match='constraint "once"'):
            echo.enqueue()
    finally:
        ask("ALTER TABLE bgtasks_task DROP CONSTRAINT once")


def test_a_project_that_watches_its_queries_sees_each_enqueue(django_assert_num_queries):
    seen = []
    with connection.execute_wrapper(lambda run, *query: seen.append(query) or run(*query)):
        echo.enqueue()
    with django_assert_num_queries(1):
        echo.enqueue()

    assert len(seen) == 1


def test_a_session_that_the_project_clears_still_enqueues():
    for _ in range(3):
        ask("DISCARD ALL")
        for _ in range(8):
            echo.enqueue()

    assert Task.objects.count() == 24


def test_the_queues_transactions_read_committed_under_a_stricter_default():
    connection.close()
    ask("SET default_transaction_isolation = 'repeatable read'")

    with queue_transaction():
        assert ask("SHOW transaction_isolation") == "read committed"
