"""A megabyte of any text or bytes fits, wherever a value is stored and on each database."""

import pytest

from django_bgtasks import background_task, current_task, enqueue_many
from django_bgtasks.exceptions import Unstorable
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks

UNITS = [b"\xff", "é", "🎉", '"', "\\u", "\0", "\ud800\1"]


def of_size(unit, size):
    return unit * (
        size // len(unit if type(unit) is bytes else unit.encode(errors="surrogatepass"))
    )


@background_task
def store_everywhere(value):
    current_task().checkpoint(value)
    return current_task().step("copy", lambda: value)


@pytest.mark.once
@pytest.mark.parametrize("unit", UNITS, ids=ascii)
def test_text_and_bytes_count_at_their_own_size(unit):
    store_everywhere.prepare(of_size(unit, 2**20 - 30))
    with pytest.raises(Unstorable, match="MAX_PAYLOAD"):
        store_everywhere.prepare(of_size(unit, 2**20))


@pytest.mark.django_db(transaction=True)
def test_the_values_that_grow_most_fit_in_the_statements_of_a_full_batch():
    values = [of_size("🎉", 10**6)] * 7 + [of_size("\0", 10**6), of_size(b"\xff", 10**6)]
    enqueue_many(map(store_everywhere.prepare, values))
    run_tasks()
    results = [task.result for task in Task.objects.order_by("pk")]
    assert [hash(result) for result in results] == [hash(value) for value in values]
