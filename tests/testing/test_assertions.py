from decimal import Decimal

import pytest

from django_bgtasks.exceptions import UnknownTask, Unstorable
from django_bgtasks.testing import assert_enqueued, enqueued, run_tasks
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo, mark

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def test_enqueued_lists_what_waits_to_run():
    echo.enqueue("done")
    run_tasks()
    later, other = echo.using(run_after=60).enqueue(), mark.enqueue()

    assert enqueued() == [later, other]
    assert enqueued(echo) == enqueued(echo.name) == [later]


def test_a_call_matches_however_its_arguments_are_spelled():
    note = Note.objects.create(text="a")
    task = mark.enqueue(note)

    assert assert_enqueued(mark, label=note, seconds=0) == task


@pytest.mark.parametrize(("value", "count"), [(1, 2), (2, 0)])
def test_anything_but_one_match_fails_and_shows_what_waits(value, count):
    echo.enqueue(1)
    echo.enqueue(value=1)
    mark.enqueue(2)

    with pytest.raises(AssertionError, match=rf"(?s){count} times.*echo\(value=1\).*mark\(2\)"):
        assert_enqueued(echo, value)


def test_a_misspelt_task_is_an_error_rather_than_an_empty_list():
    with pytest.raises(UnknownTask):
        enqueued("tests.testapp.tasks.basics.ecko")
    with pytest.raises(TypeError, match="task function or its name"):
        enqueued(print)


def test_arguments_are_stored_and_refused_as_in_production():
    given = {1: (Decimal("1.10"), b"\0")}
    task = echo.enqueue(given)
    given[2] = "changed afterwards"
    run_tasks()

    assert task.join().result == {1: (Decimal("1.10"), b"\0")}
    with pytest.raises(Unstorable):
        echo.enqueue(object())
