"""GET /tasks, /queues and /workers."""

from datetime import timedelta
from pathlib import PurePosixPath

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_bgtasks import enqueue_many
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import Queue, Task
from django_bgtasks.store import workers
from django_bgtasks.store.reports import listing
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.outside import anything, invoice, private


def test_a_failed_task_shows_its_error(api):
    task = invoice.enqueue(-1, note="<b>gone</b>")
    run_tasks()

    answer = api.get(f"tasks/{task.pk}/").json()

    assert (answer["status"], answer["error"]["message"]) == ("failed", "<b>gone</b>")
    assert answer["errors"] == [answer["error"]]


def test_every_storable_value_is_shown_as_strict_json(api):
    values = [float("nan"), b"hi", {3, 1}, {(1, 2): None}, "\0\ud800", PurePosixPath("a")]
    task = anything.enqueue(*values, 2**70, 2**20_000, timedelta(seconds=90))

    shown = api.get(f"tasks/{task.pk}").json()["args"]

    assert shown[:6] == ["nan", "aGk=", [1, 3], {"[1,2]": None}, "\0\\ud800", "a"]
    assert shown[6:] == [2**70, hex(2**20_000), "PT90S"]


def test_secrets_are_masked_in_arguments_and_results(api):
    task = anything.enqueue({"password": "s3cret"}, token="s3cret")
    run_tasks()

    response = api.get(f"tasks/{task.pk}")

    assert response.json()["result"] == [[{"password": MASK}], {"token": MASK}]
    assert "s3cret" not in response.text


def test_damaged_arguments_do_not_hide_the_task(api):
    task = private.enqueue()
    Task.objects.update(payload="{")

    assert api.get(f"tasks/{task.pk}").json()["args"] is None


@pytest.mark.parametrize("id", ["987654321", "0", "x", "9" * 40, "%00"])
def test_an_unknown_task_is_a_404_in_json(api, id):
    response = api.get(f"tasks/{id}")

    assert (response.status_code, response.json()) == (404, {"detail": "There is no such task."})


def test_pages_hold_each_task_once_while_more_arrive(api):
    ids = enqueue_many(private.prepare(n) for n in range(7))

    first = api.get("tasks?page_size=3").json()
    later = private.enqueue()

    assert [each["id"] for each in first["results"]] + api.walk(first["next"]) == ids[::-1]
    assert api.walk("tasks?page_size=2&ordering=created_at") == [*ids, later.pk]


def test_next_leads_past_windows_with_no_match(api, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 6)
    needle = private.using(title="Needle").enqueue()
    enqueue_many(private.prepare(n) for n in range(20))

    assert api.walk("tasks?search=needle") == [needle.pk]


def test_filters_narrow_the_list(api):
    failed = invoice.using(ref="order:1").enqueue(-1)
    run_tasks()
    mail = private.using(queue_name="mail", priority=50).enqueue()
    later = private.using(run_after=60).enqueue()

    for query, tasks in {
        "status=FAILED": [failed],
        "status=ready,scheduled": [later, mail],
        "status=ready&status=failed": [mail, failed],
        "name=private&queue_name=Mail": [mail],
        "priority=high": [mail],
        "ref=order:1&status=": [failed],
        "created_after=2000-01-01T00:00:00+02:00": [later, mail, failed],
        "created_before=2000-01-01": [],
    }.items():
        assert api.walk(f"tasks?{query}") == [task.pk for task in tasks], query


def test_a_short_list_can_be_sorted_by_any_ordering(api, monkeypatch):
    done = private.enqueue().pk
    run_tasks()
    low, high, twin = (private.using(priority=each).enqueue().pk for each in (-5, 9, 9))

    assert api.walk("tasks?ordering=-priority&page_size=1") == [high, twin, done, low]
    assert api.walk("tasks?ordering=-finished_at&page_size=2") == [done, low, high, twin]
    monkeypatch.setattr(listing, "MOST_SORTED", 3)
    assert "Narrow the list" in api.get("tasks?ordering=priority").json()["ordering"][0]


@pytest.mark.once
@pytest.mark.parametrize(
    "query",
    [
        "status=done",
        "state=failed",
        "name=%00",
        "name=a&name=b",
        "schedule_id=" + "9" * 20,
        "created_after=9999-12-31T23:59:59-10:00",
        "ordering=payload",
        "page_size=1001",
        "cursor=abc",
        "cursor=" + "9" * 20,
    ],
)
def test_a_bad_parameter_is_named(api, query):
    response = api.get(f"tasks?{query}")

    assert (response.status_code, list(response.json())) == (400, [query.split("=")[0]])


def test_a_list_reads_no_arguments_and_no_more_for_more_rows(api):
    def queries_after(count):
        enqueue_many(private.prepare(n) for n in range(count))
        with CaptureQueriesContext(connection) as queries:
            api.get("tasks")
        return [query["sql"] for query in queries]

    few, many = queries_after(1), queries_after(60)

    assert len(few) == len(many)
    assert "payload" not in "".join(many)


def test_queues_show_their_depth_and_can_be_paused(api):
    enqueue_many(private.using(queue_name="eu/mail").prepare(n) for n in range(3))

    paused = api.patch("queues/EU/mail/", {"paused": True}).json()

    assert (paused["name"], paused["depth"], paused["paused"]) == ("eu/mail", 3, True)
    assert [each["name"] for each in api.get("queues").json()["results"]] == ["eu/mail"]
    assert run_tasks() == 0
    assert api.patch("queues/eu/mail", {"paused": False}).json()["paused"] is False
    assert run_tasks() == 3


@pytest.mark.parametrize("body", [{}, {"paused": "false"}, {"paused": None}])
def test_only_a_boolean_switches_a_queue(api, body):
    assert list(api.patch("queues/mail", body).json()) == ["paused"]
    assert not Queue.objects.exists()


def test_workers_are_listed_with_ids_that_javascript_can_hold(api):
    workers.register(2**62 + 1, {"hostname": "web", "pid": 7, "threads": 8, "async_tasks": 100})

    [worker] = api.get("workers/").json()["results"]

    assert (worker["id"], worker["hostname"], worker["is_alive"]) == (str(2**62 + 1), "web", True)
    assert api.get("queues/unused").json()["workers"] == 1


@pytest.mark.once
def test_every_bad_parameter_is_named_at_once(api):
    response = api.get("tasks?status=done&state=x&page_size=0&ordering=payload&name=a&name=b")

    assert set(response.json()) == {"status", "state", "page_size", "ordering", "name"}


@pytest.mark.once
def test_a_cursor_is_refused_in_another_order(api):
    enqueue_many(private.prepare(n) for n in range(2))
    by_id = api.get("tasks?page_size=1").json()["next"]
    by_priority = api.get("tasks?page_size=1&ordering=priority").json()["next"]

    for path in (f"{by_id}&ordering=priority", by_priority.replace("=priority", "=id")):
        assert list(api.get(path).json()) == ["cursor"]
