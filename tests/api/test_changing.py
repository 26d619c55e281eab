"""PATCH /tasks/{id}, and its guard against concurrent edits."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from django.db import connection, connections
from django.utils import timezone

from django_bgtasks.db.transactions import write_transaction
from django_bgtasks.models import Progress, Schedule, Task
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.outside import invoice, private
from tests.waiting import DEADLINE


def test_a_task_is_cancelled_and_retried(api):
    path = f"tasks/{private.enqueue().pk}"

    assert api.patch(path, {"status": "cancelled"}).json()["status"] == "cancelled"
    assert api.patch(path, {"status": "Canceled"}).status_code == 200
    assert run_tasks() == 0
    assert api.patch(path, {"status": "ready"}).json()["status"] == "ready"
    assert run_tasks() == 1


def test_a_running_task_is_only_asked_to_stop(api):
    task = private.enqueue()
    Task.objects.update(status="running")

    answer = api.patch(f"tasks/{task.pk}", {"status": "cancelled"}).json()

    assert (answer["status"], answer["cancel_requested"]) == ("running", True)


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        ("succeeded", {"status": "cancelled"}, 409),
        ("succeeded", {"status": "ready"}, 409),
        ("scheduled", {"status": "ready"}, 409),
        ("ready", {"status": "succeeded"}, 409),
        ("ready", {"priority": 5}, 409),
        ("ready", {"status": "cancelled", "args": [1]}, 409),
        ("ready", {"status": "gone"}, 400),
        ("ready", {"status": ["cancelled"]}, 400),
        ("ready", {"state": "cancelled"}, 400),
    ],
)
def test_any_other_change_is_refused(api, status, body, code):
    task = private.enqueue()
    Task.objects.update(status=status)
    before = Task.objects.values().get()

    assert api.patch(f"tasks/{task.pk}", body).status_code == code
    assert Task.objects.values().get() == before


def test_the_whole_task_may_be_sent_back(api):
    path = f"tasks/{invoice.enqueue(-1, api_key='s3cret').pk}"
    run_tasks()

    assert api.patch(path, api.get(path).json() | {"status": "ready"}).json()["status"] == "ready"


def test_a_stale_etag_changes_nothing_even_if_the_status_is_the_same_again(api):
    task = invoice.enqueue(-1)
    path = f"tasks/{task.pk}"
    run_tasks()
    seen = api.get(path)["ETag"]
    task.retry()
    run_tasks()

    assert api.patch(path, {"status": "ready"}, if_match=seen).status_code == 412
    assert Task.objects.get().status == "failed"


@pytest.mark.parametrize("form", ["{}", "W/{}", '"other", {}', "*"])
def test_progress_renews_an_etag_but_is_no_edit(api, form):
    task = private.enqueue()
    Task.objects.update(status="running", attempts=1)
    path = f"tasks/{task.pk}"
    seen = api.get(path)["ETag"]
    assert api.get(path, headers={"If-None-Match": seen}).status_code == 304

    Progress.objects.create(task=task, done=1, total=4, updated_at=timezone.now())

    assert api.get(path, headers={"If-None-Match": seen}).json()["progress"]["percent"] == 25
    assert api.patch(path, {"status": "cancelled"}, if_match=form.format(seen)).status_code == 200


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("resource", ["tasks", "schedules"])
def test_if_match_sees_an_edit_that_commits_while_it_waits(api, resource):
    if resource == "tasks":
        row, edit, body = private.enqueue(), {"priority": 9}, {"status": "cancelled"}
    else:
        row = Schedule.objects.create(name="often", task_name="remind", every=60)
        edit, body = {"max_runs": 9}, {"status": "off"}
    path = f"{resource}/{row.pk}"
    seen, is_locking = api.get(path)["ETag"], Event()

    def watch(execute, sql, *args):
        if sql.startswith(("BEGIN", "UPDATE")) or "UPDATE" in sql.partition(" FOR ")[2]:
            is_locking.set()
        return execute(sql, *args)

    def patch():
        try:
            with connection.execute_wrapper(watch):
                return api.patch(path, body, if_match=seen)
        finally:
            connections.close_all()

    with ThreadPoolExecutor() as pool, write_transaction():
        type(row).objects.update(**edit)
        answer = pool.submit(patch)
        assert is_locking.wait(DEADLINE)

    assert answer.result().status_code == 412
