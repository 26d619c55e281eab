from datetime import timedelta
from decimal import Decimal

import pytest
from django.db.models import QuerySet

from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import Schedule
from tests.testapp.tasks.outside import anything

NIGHTLY = {
    "name": "nightly",
    "task_name": "invoice",
    "args": [7, "1.10"],
    "kwargs": {"api_key": "s3cret"},
    "cron": "0 3 * * *",
    "timezone": "Europe/Berlin",
    "options": {"priority": "high", "expires": "1h"},
}


@pytest.fixture
def path(api):
    response = api.post("schedules", NIGHTLY)
    assert response.status_code == 201, response.text
    return response["Location"]


def test_a_schedule_runs_its_task_with_converted_arguments(api, path):
    task = Schedule.objects.get().run_now()

    assert (task.args, task.priority) == ((7, Decimal("1.10")), 50)
    answer = api.get(path).json()
    assert (answer["status"], answer["last_task_id"]) == ("on", task.pk)
    assert answer["kwargs"] == {"api_key": MASK}
    assert api.walk(f"tasks?schedule_id={answer['id']}") == [task.pk]


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_one_off_time_is_in_the_projects_zone(api, settings, use_tz):
    settings.TIME_ZONE, settings.USE_TZ = "Europe/Berlin", use_tz

    answer = api.post("schedules", {"name": "x", "task_name": "remind", "at": "2099-01-31 09:00"})

    assert answer.json()["next_run_at"] == "2099-01-31T08:00:00Z"


def test_a_patch_changes_only_what_it_names(api, path):
    assert api.patch(path, {"every": "5m"}).json()["every"] == 300
    assert api.patch(path, {"status": "off"}).json()["next_run_at"] is None

    row = Schedule.objects.get()
    assert (row.cron, row.every, row.kwargs) == (None, timedelta(minutes=5), NIGHTLY["kwargs"])


def test_a_put_resets_what_it_leaves_out(api, path):
    answer = api.put(path, {"name": "hourly", "task_name": "invoice", "args": [1], "every": 3600})

    assert [answer.json()[name] for name in ("kwargs", "options", "cron")] == [{}, {}, None]


def test_sending_back_a_mask_keeps_the_secret(api, path):
    fetched = api.get(path).json()
    assert api.put(path, fetched).json() == fetched

    api.put(path, fetched | {"kwargs": fetched["kwargs"] | {"note": "new"}})

    assert Schedule.objects.get().kwargs == {"api_key": "s3cret", "note": "new"}


def test_a_secret_cannot_be_moved_to_where_it_would_show(api, path):
    moved = api.patch(path, {"kwargs": {"note": MASK}})
    carried = api.patch(path, {"task_name": "anything", "kwargs": {"api_key": MASK}})

    assert (moved.status_code, carried.status_code) == (400, 400)
    assert api.patch(path, {"task_name": "anything"}).json()["kwargs"] == {}


def test_true_in_place_of_one_is_a_change(api):
    row = Schedule.objects.create(name="x", task_name=anything.name, args=[1], every=60)

    assert api.patch(f"schedules/{row.pk}", {"args": [True]}).json()["args"][0] is True


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"name": "nightly"}, "name"),
        ({"task_name": "private"}, "task_name"),
        ({"args": ["x"]}, "args"),
        ({"cron": "61 * * * *"}, "cron"),
        ({"every": 60}, "every"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"options": {"timeout": "soon"}}, "options"),
        ({"options": {"colour": 1}}, "options"),
        ({"options": []}, "options"),
        ({"max_runs": 0}, "max_runs"),
        ({"status": "finished"}, "status"),
        ({"crontab": "@daily"}, "crontab"),
    ],
)
def test_bad_input_names_the_field(api, path, changes, field):
    response = api.post("schedules", NIGHTLY | {"name": "other"} | changes)

    assert (response.status_code, list(response.json())) == (400, [field])
    assert Schedule.objects.count() == 1


def test_the_schedule_of_a_task_that_is_not_marked_can_only_be_switched(api):
    path = f"schedules/{Schedule.objects.create(name='x', task_name='private', every=60).pk}"

    assert api.patch(path, {"status": "off"}).json()["status"] == "off"
    for body in ({"args": [1]}, {"every": 1}):
        assert list(api.patch(path, body).json()) == ["task_name"]


def test_a_declared_schedule_is_switched_but_not_edited_or_deleted(api, path):
    QuerySet(Schedule).update(declaration="f" * 32)

    assert "declared in code" in api.patch(path, {"every": 60}).text
    assert api.delete(path).status_code == 409
    assert api.patch(path, {"status": "off"}).status_code == 200


def test_a_tick_is_no_edit_but_a_new_secret_is(api, path):
    seen = api.get(path)["ETag"]
    Schedule.objects.get().run_now()

    changed = api.patch(path, {"kwargs": {"api_key": "other"}}, if_match=seen)

    assert changed.status_code == 200
    assert api.delete(path, headers={"If-Match": seen}).status_code == 412
    assert api.delete(path, headers={"If-Match": changed["ETag"]}).status_code == 204
    assert api.get(path).status_code == 404


def test_schedules_are_filtered_and_paged(api):
    rows = [Schedule.objects.create(name=f"s{n}", task_name="remind", every=60) for n in range(5)]
    rows[1].disable()

    assert api.walk("schedules?page_size=2") == [row.pk for row in rows]
    assert api.walk("schedules?status=OFF&task_name=remind") == [rows[1].pk]
    assert api.walk("schedules?search=S3") == [rows[3].pk]
    assert api.walk("schedules?search=s_") == []
    assert list(api.get("schedules?status=paused&name=%00").json()) == ["name", "status"]


@pytest.mark.once
@pytest.mark.parametrize(
    "bad",
    [
        {"name": "nightly", "args": ["x"], "kwargs": {"note": 5}, "cron": "61", "status": "x"},
        {"task_name": "private", "timezone": "Mars", "options": {"retries": -1}, "crontab": 1},
        {"args": ["x"], "every": 60},
    ],
)
def test_every_bad_field_is_named_at_once(api, path, bad):
    response = api.post("schedules", NIGHTLY | {"name": "other"} | bad)

    assert (response.status_code, set(response.json())) == (400, set(bad))


@pytest.mark.once
def test_a_refused_patch_gives_advice_about_the_schedule(api):
    path = f"schedules/{Schedule.objects.create(name='x', task_name='private', every=60).pk}"

    assert "on, off" in api.patch(path, {"status": "cancelled"}).json()["status"][0]
    assert "switched on or off" in api.patch(path, {"every": 5}).json()["task_name"][0]
    QuerySet(Schedule).update(declaration="f" * 32)
    assert "declared in code" in api.patch(path, {"every": 5}).json()["task_name"][0]


@pytest.mark.once
def test_damaged_arguments_can_be_replaced(api, path):
    QuerySet(Schedule).update(payload="{")

    assert api.patch(path, {"args": [8], "kwargs": {}}).json()["args"] == [8]
