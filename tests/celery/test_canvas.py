"""Chains, groups and chords, and what becomes of them when a part fails or is revoked."""

import re

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext

from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.celery import project
from tests.celery.project import add, app, echo, fail, note, on_error, total

pytestmark = pytest.mark.django_db

CANVASES = {
    "chain": (lambda: add.s(1, 1) | add.s(2) | add.s(3), 7),
    "group": (lambda: group(add.s(n, n) for n in range(3)), [0, 2, 4]),
    "chord": (lambda: chord([add.s(n, n) for n in range(4)], total.s()), 12),
    "empty chord": (lambda: chord([], total.s()), 0),
    "chord in a chain": (lambda: add.s(1, 1) | group(add.s(1), add.s(2)) | total.s(), 7),
    "chord in a chord": (
        lambda: chord([chord([add.s(1, 1), add.s(2, 2)], total.s()), add.s(5, 5)], echo.s()),
        [6, 10],
    ),
    "chunks": (lambda: add.chunks([(1, 1), (2, 2), (3, 3)], 2), [[2, 4], [6]]),
    "map": (lambda: total.map([[1, 2], [3]]), [3, 3]),
    "replace": (lambda: project.replace_in_transaction.s(1) | add.s(100), 112),
    "replace by a group": (lambda: project.fan_out.s(3) | total.s(), 6),
    "add to a chord": (lambda: chord([project.join_chord.s(1), add.s(1, 1)], total.s()), 104),
}


@pytest.mark.parametrize("name", CANVASES)
def test_a_canvas_gives_its_result(name):
    make, expected = CANVASES[name]
    result = make().apply_async()

    run_tasks(raise_failures=True)

    assert result.get() == expected


def test_a_link_is_called_and_is_a_child_of_its_task():
    result = add.apply_async((1, 2), link=add.s(10))

    run_tasks()

    assert [child.get() for child in result.children] == [13]


def test_a_group_can_be_saved_and_restored():
    result = group(add.s(1, 1), add.s(2, 2))()
    result.save()
    run_tasks()

    assert app.GroupResult.restore(result.id).get() == [2, 4]
    result.delete()
    assert app.GroupResult.restore(result.id) is None


def test_a_failure_ends_its_chain(ledger):
    result = (add.s(1, 1) | fail.s() | note.s()).on_error(on_error.s()).delay()

    run_tasks()

    assert isinstance(result.result, ValueError)
    assert (ledger.count("error callback"), ledger.count("noted")) == (1, 0)


def test_a_chord_fails_with_a_part_and_goes_on_once_that_is_retried(ledger):
    header = [add.s(1, 1), project.fail_until_mended.s(5), add.s(2, 2)]
    result = chord(header, echo.s().on_error(on_error.s())).delay()

    run_tasks()

    with pytest.raises(ChordError, match="not yet"):
        result.get(follow_parents=False)
    ledger.record("mended")
    Task.objects.filter(status="failed").retry()
    run_tasks()
    assert app.AsyncResult(result.id).get() == [2, 5, 4]
    assert ledger.count("error callback") == 1


def test_a_cancelled_part_fails_its_chord():
    result = chord([add.s(1, 1), add.s(2, 2)], total.s()).delay()

    Task.objects.earliest("id").cancel()
    run_tasks()

    with pytest.raises(ChordError, match="TaskRevokedError"):
        result.get(follow_parents=False)


def test_a_failed_chord_raises_the_error_of_its_part():
    result = chord([add.s(1, 1), fail.s()], total.s()).delay()
    run_tasks()

    with pytest.raises(ValueError, match="no good"):
        result.get()


def test_an_outage_delays_the_news_of_one_cancelled_task_and_repeats_none(monkeypatch, ledger):
    result = chord([add.s(1, 1)], total.s()).delay()
    add.delay(2, 2)
    outages, store = [OperationalError("down")], app.backend.store_result

    def store_unless_down(*args, **kwargs):
        if outages:
            raise outages.pop()
        return store(*args, **kwargs)

    monkeypatch.setattr(app.backend, "store_result", store_unless_down)
    Task.objects.all().cancel()
    run_tasks(delayed=True)

    assert isinstance(result.result, ChordError)
    assert ledger.count("signal", name="task_revoked") == 2


@pytest.mark.filterwarnings("ignore:Exception raised outside body")
@pytest.mark.parametrize(
    ("part", "expected"),
    [(add.s(1, 1), "OperationalError: down"), (project.add_late.s(1, 1), "^6$")],
    ids=["early", "late"],
)
def test_an_outage_after_a_part_fails_the_chord_or_repeats_the_part(monkeypatch, part, expected):
    result = chord([part.clone(), add.s(2, 2)], total.s()).delay()
    outages = [OperationalError("down")] * 2
    store = app.backend.store_result

    def store_unless_down(*args, **kwargs):
        if outages:
            raise outages.pop()
        return store(*args, **kwargs)

    monkeypatch.setattr(app.backend, "store_result", store_unless_down)
    run_tasks(delayed=True)

    assert result.ready()
    assert re.search(expected, str(result.result))


def test_a_step_that_is_revoked_before_it_is_sent_never_begins(ledger):
    result = (add.s(1, 1) | note.s()).delay()

    result.revoke()
    run_tasks()

    with pytest.raises(TaskRevokedError):
        result.get()
    assert ledger.count("noted") == 0
    assert Task.objects.for_ref(result.id).get().status == "cancelled"


@pytest.mark.once
def test_each_part_of_a_chord_takes_the_same_number_of_queries():
    def queries(size):
        chord([add.s(n, n) for n in range(size)], total.s()).delay()
        with CaptureQueriesContext(connection) as context:
            run_tasks()
        return sum("bgtasks_celery" in query["sql"] for query in context)

    assert queries(30) - queries(20) == queries(20) - queries(10)
