"""`enqueue_many` reads its next calls while the database stores the last."""

from contextlib import suppress

import pytest
from django.db import DatabaseError, connection, transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db


def stored(ids):
    tasks = Task.objects.in_bulk()
    assert len(tasks) == len(ids)
    return [tasks[pk].args[0] for pk in ids]


def test_the_calls_may_come_from_a_query_that_is_still_being_read():
    texts = [str(number) for number in range(2_100)]
    Note.objects.bulk_create(Note(text=text) for text in texts)
    notes = Note.objects.order_by("pk").iterator(chunk_size=100)

    assert stored(enqueue_many(echo.prepare(note.text) for note in notes)) == texts


def test_a_savepoint_that_the_stream_rolls_back_takes_no_task_with_it():
    def calls():
        for number in range(2_100):
            if number % 100 == 0:
                with suppress(KeyError), transaction.atomic():
                    Note.objects.create()
                    raise KeyError
            yield echo.prepare(number)

    assert stored(enqueue_many(calls())) == list(range(2_100))
    assert not Note.objects.exists()


@pytest.mark.only_on("postgres")
def test_a_refused_insert_is_reported_and_not_the_query_that_it_spoils():
    connection.cursor().execute("ALTER TABLE bgtasks_task ADD CONSTRAINT low CHECK (priority < 5)")
    calls = (echo.using(priority=9).prepare(n > 999 and Note.objects.count()) for n in range(1_100))

    with pytest.raises(DatabaseError, match='violates check constraint "low"'):
        enqueue_many(calls)

    assert not Task.objects.exists()


AT_EXIT = """
import atexit
from django_bgtasks import enqueue_many
from tests.testapp.tasks.basics import echo

atexit.register(enqueue_many, map(echo.prepare, range(1_100)))
"""


@pytest.mark.only_on("postgres")
def test_a_program_that_is_ending_can_still_enqueue_many(manage):
    run = manage("shell", "--command", AT_EXIT, env={})

    assert Task.objects.count() == 1_100, run.stderr


def test_long_options_count_towards_the_size_of_a_statement():
    described = echo.using(description="é" * 5_000)

    assert len(stored(enqueue_many(described.prepare(1) for _ in range(4_500)))) == 4_500
