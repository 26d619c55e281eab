"""POST /tasks."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from django.contrib.auth.models import User

from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.testapp.models import Book
from tests.testapp.tasks.outside import invoice


@pytest.mark.parametrize("path", ["tasks", "tasks/"])
def test_a_posted_task_runs_and_its_result_can_be_read(api, path):
    response = api.post(path, '{"name": "invoice", "args": [7, 12345678901234567.89]}')

    assert (response.status_code, response.json()["status"]) == (201, "ready")
    assert api.get(response["Location"]).json() == response.json()
    assert api.get(response["Location"])["ETag"] == response["ETag"]
    run_tasks()
    assert Task.objects.get().args == (7, Decimal("12345678901234567.89"))
    result = api.get(response["Location"]).json()["result"]
    assert result == {"order": 7, "amount": "12345678901234567.89"}


def test_every_option_is_passed_on(api):
    parent = invoice.enqueue(1)
    body = {"name": "invoice", "args": [2], "title": "T", "description": "D", "ref": "order:2"}
    body |= {"queue_name": " Mail", "priority": "hIgH", "retries": 5.0, "timeout": "5m"}
    body |= {
        "depends_on": [str(parent.pk)],
        "even_if_failed": True,
        "run_after": 60,
        "expires": "PT1H",
    }

    answer = api.post("tasks", body).json()

    task = Task.objects.get(pk=answer["id"])
    assert (task.title, task.description, task.ref) == ("T", "D", "order:2")
    assert (task.queue_name, task.priority, answer["depends_on"]) == ("mail", 50, [parent.pk])
    assert task.terms == '{"retries":5,"timeout":300.0,"even_if_failed":true}'
    assert task.expires_at - task.run_after == timedelta(minutes=59)


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_time_without_an_offset_is_in_the_projects_zone(api, settings, use_tz):
    settings.TIME_ZONE, settings.USE_TZ = "Europe/Berlin", use_tz

    response = api.post("tasks", {"name": "remind", "run_after": "2099-01-31T09:00"})

    for answer in (response.json(), api.get(response["Location"]).json()):
        assert (answer["status"], answer["run_after"]) == ("scheduled", "2099-01-31T08:00:00Z")


def test_arguments_are_converted_and_shown_as_they_were_sent(api):
    kwargs = {"who": str(UUID(int=1)), "at": "2030-01-31T09:00:00Z", "days": ["2030-02-01"]}

    answer = api.post("tasks", {"name": "remind", "kwargs": kwargs}).json()

    assert answer["kwargs"] == kwargs
    assert Task.objects.get().kwargs == {
        "who": UUID(int=1),
        "at": datetime(2030, 1, 31, 9, tzinfo=UTC),
        "days": (date(2030, 2, 1),),
    }


@pytest.mark.once
@pytest.mark.parametrize(
    ("changes", "field", "reason"),
    [
        ({"name": None}, "name", "must be a string"),
        ({"name": "invoise"}, "name", "Did you mean 'invoice'"),
        ({"args": ["seven"]}, "args", "'order_id'. Expected `int`"),
        ({"args": []}, "args", "order_id"),
        ({"kwargs": {"note": 5}}, "kwargs", "'note'"),
        ({"kwargs": {"note": "x" * 1_100_000}}, "kwargs", "MAX_PAYLOAD"),
        ({"kwargs": []}, "kwargs", "Expected `object`"),
        ({"priority": 101}, "priority", "-100 to 100"),
        ({"priority": "urgent"}, "priority", "LOW, MEDIUM or HIGH"),
        ({"run_after": "tomorrow"}, "run_after", "ISO 8601"),
        ({"run_after": "0001-01-01"}, "run_after", "between the years"),
        ({"title": "a\0"}, "title", "NUL"),
        ({"queue_name": "a,b"}, "queue_name", "comma"),
        ({"depends_on": [2**62]}, "depends_on", "does not exist"),
        ({"unique": "{nope}"}, "unique", "no parameter"),
        ({"unique": "{order_id.real}"}, "unique", "attributes"),
        ({"queue": "mail"}, "queue", "Did you mean 'queue_name'"),
    ],
)
def test_bad_input_names_the_field_and_stores_nothing(api, changes, field, reason):
    response = api.post("tasks", {"name": "invoice", "args": [7]} | changes)

    assert response.status_code == 400
    assert reason in response.json()[field][0]
    assert not Task.objects.exists()


@pytest.mark.parametrize(
    "body",
    [
        "{",
        "[]",
        "null",
        b"\xff",
        '{"name": "\\ud800"}',
        '{"args": [NaN]}',
        '{"args":' + "[" * 10**5,
    ],
    ids=lambda body: ascii(body[:20]),
)
def test_a_body_that_is_no_json_object_is_a_400(api, body):
    response = api.post("tasks", body)

    assert response.status_code == 400
    assert "JSON object" in response.json()["detail"]


def test_a_body_saved_on_windows_is_read(api):
    body = '\ufeff{\r\n"name": "invoice",\r\n"args": [7]}'

    assert api.post("tasks", body).status_code == 201


def test_a_form_is_told_which_header_to_send(api):
    response = api.generic("POST", "tasks", "name=invoice", "application/x-www-form-urlencoded")

    assert response.status_code == 415
    assert "Content-Type: application/json" in response.json()["detail"]


def test_an_oversized_body_is_refused_unread(api):
    class Unreadable:
        def read(self, size):
            raise AssertionError("The body was read.")

        readline = read

    response = api.request(
        REQUEST_METHOD="POST",
        PATH_INFO="/api/v1/tasks",
        CONTENT_TYPE="application/json",
        CONTENT_LENGTH=str(10**9),
        **{"wsgi.input": Unreadable()},
    )

    assert response.status_code == 413


def test_a_task_that_is_not_marked_looks_like_one_that_does_not_exist(api):
    answers = [api.post("tasks", {"name": name}) for name in ("private", "privatf")]

    assert [answer.status_code for answer in answers] == [400, 400]
    assert answers[0].text.replace("private", "privatf") == answers[1].text


def test_a_tag_in_the_input_stays_a_dict(api):
    smuggled = {"$t": "model", "v": ["auth.user", User.objects.get().pk]}

    api.post("tasks", {"name": "anything", "args": [smuggled], "kwargs": smuggled})
    run_tasks()

    assert Task.objects.get().result == [(smuggled,), smuggled]


def test_only_an_annotation_turns_a_key_into_an_instance(api):
    book = Book.objects.create(title="Emma", owner=1)
    tagged = {"$t": "model", "v": ["testapp.book", book.pk]}

    assert api.post("tasks", {"name": "lend", "args": [tagged]}).status_code == 400
    assert api.post("tasks", {"name": "lend", "args": [book.pk]}).json()["args"] == [book.pk]
    assert Task.objects.get().args == (book,)


def test_secrets_are_masked_in_the_answer_but_stored(api):
    answer = api.post("tasks", {"name": "invoice", "args": [7], "kwargs": {"api_key": "s3cret"}})

    assert answer.json()["kwargs"] == {"api_key": MASK}
    assert Task.objects.get().kwargs == {"api_key": "s3cret"}


def test_a_unique_twin_is_not_shown_to_who_may_only_add(api, api_with):
    twin = invoice.using(unique="{order_id}", title="Theirs").enqueue(7, note="theirs")
    body = {"name": "invoice", "args": [7], "unique": "{order_id}"}

    blind = api_with("add_task").post("tasks", body)

    assert blind.json()["id"] == twin.pk
    assert "theirs" not in blind.text.lower()
    assert api.post("tasks", body).json()["kwargs"] == {"note": "theirs"}


@pytest.mark.once
@pytest.mark.parametrize(
    "bad",
    [
        {"name": "nobody", "args": 5, "kwargs": 5, "priority": 101, "queue": "a", "colour": 1},
        {"args": ["seven"], "kwargs": {"note": 5}, "retries": -1, "run_after": "tomorrow"},
        {"args": ["seven"], "kwargs": {"nope": 5}, "unique": "{nope}", "limit_key": "{nope}"},
    ],
)
def test_every_bad_field_is_named_at_once(api, bad):
    response = api.post("tasks", {"name": "invoice", "title": "Fine"} | bad)

    assert (response.status_code, set(response.json())) == (400, set(bad))
