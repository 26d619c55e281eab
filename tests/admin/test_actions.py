"""What an operator can do, who may do it, and what a stale page does."""

from datetime import date
from decimal import Decimal

import pytest
from django.contrib.admin.models import LogEntry
from django.db.models import ProtectedError

from django_bgtasks.admin import task_action_view
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import Queue, Task
from django_bgtasks.store import prune
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_task, add_tasks, ago
from tests.admin.visitor import ROOT, SURE, Visitor
from tests.testapp.models import Note
from tests.testapp.tasks.admin import charge, sync_account
from tests.testapp.tasks.locks import export

pytestmark = pytest.mark.django_db


def statuses(*tasks):
    return [Task.objects.get(pk=task.pk).status for task in tasks]


def logged():
    return list(LogEntry.objects.order_by("id").values_list("object_id", "change_message"))


def failed(task_function, *args, **kwargs):
    task = task_function.enqueue(*args, **kwargs)
    run_tasks()
    return task


@pytest.mark.parametrize(
    ("before", "button", "after", "message"),
    [
        ("failed", "Retry", "ready", "Retried"),
        ("cancelled", "Retry", "ready", "Retried"),
        ("ready", "Cancel", "cancelled", "Cancelled"),
        ("failed", "Cancel", "cancelled", "Cancelled"),
        ("running", "Cancel", "running", "Cancelled"),
        ("scheduled", "Run now", "ready", "Made due"),
    ],
)
def test_each_action_is_applied_and_logged(operator, before, button, after, message):
    task = add_task(before, finished_at=ago(1) if before in ("failed", "cancelled") else None)

    page = operator.task(task).press(button)

    assert statuses(task) == [after]
    assert logged() == [(str(task.pk), f"{message}.")]
    assert f"{message} by {operator.user}" in page.text
    assert ("It has been asked to stop" in page.text) == (before == "running")


def test_deleting_asks_first(operator):
    task = add_task("succeeded")

    question = operator.task(task).press("Delete")
    assert Task.objects.exists()
    page = question.press(SURE)

    assert (page.path, Task.objects.count()) == (ROOT + "task/", 0)
    assert "Deleted 1 task." in page.text
    assert LogEntry.objects.get().is_deletion()


def test_a_protected_task_is_kept_and_the_page_says_why(operator, monkeypatch):
    def refuse(ids):
        raise ProtectedError("Protected.", {Note(pk=1)})

    monkeypatch.setattr(prune, "delete_rows", refuse)
    task = add_task("failed")

    page = operator.task(task).press("Delete").press(SURE)

    assert "stopped at a task that a “note” refers to" in page.text
    assert (statuses(task), logged()) == (["failed"], [])


def test_only_the_ticked_tasks_change_and_the_rest_are_accounted_for(operator):
    first, second, unticked = add_tasks("failed", 3)
    done = add_task("succeeded")

    page = operator.open("task/").press("Retry", tick=[first, second, done])

    assert statuses(first, second, unticked, done) == ["ready", "ready", "failed", "succeeded"]
    assert "Retried 2 tasks." in page.text
    assert f"Task {done.pk} was left alone: it is now succeeded." in page.text
    assert "Tick at least one task first." in page.press("Cancel").text


def test_one_click_retries_a_group_and_only_what_had_failed_when_the_page_was_made(operator):
    other = add_task("failed", error_type="OSError", finished_at=ago(900))
    group = add_tasks("failed", 1200, error_type="KeyError", finished_at=ago(5))
    page = operator.open("task/failures/")
    unseen = add_task("failed", error_type="KeyError", finished_at=ago(-5))

    question = page.press("Retry all")
    assert "Retry: 1,200 tasks?" in question.text
    assert "Retried 1,200 tasks." in question.press(SURE).text
    assert f"Retried by {operator.user}" in operator.task(group[-1]).text
    assert statuses(group[0], group[-1], other, unseen) == ["ready", "ready", "failed", "failed"]
    assert logged() == [
        ("", "Retried 1,200 of status=failed, name=shop.sync, error_type=KeyError.")
    ]
    assert "no such task is left" in page.press("Retry all").text
    assert operator.open("/admin/").status == 200


def test_cancelling_all_that_match_asks_first_and_says_when_it_stops_short(operator, monkeypatch):
    monkeypatch.setattr(task_action_view, "MAX_TASKS_PER_CLICK", 3)
    add_tasks("ready", 4, queue_name="mail")
    other = add_task("ready")

    question = operator.open("task/?queue_name=mail").press("Cancel", all=1)
    assert not Task.objects.filter(status="cancelled").exists()

    assert "Repeat it for the rest." in question.press(SURE).text
    assert (Task.objects.filter(status="cancelled").count(), statuses(other)) == (3, ["ready"])


@pytest.mark.parametrize("button", ["Retry", "Cancel", "Delete"])
@pytest.mark.parametrize("now", ["ready", "failed", "deleted"])
def test_a_stale_page_changes_nothing_and_says_what_happened(operator, button, now):
    task = add_task("failed", finished_at=ago(5))
    page = operator.task(task)
    task.retry()
    if now == "failed":
        Task.objects.update(status="failed", finished_at=ago(-5))
    elif now == "deleted":
        task.delete()

    assert f"Task {task.pk} was left alone: it is now {now}." in page.press(button).text
    assert [each.status for each in Task.objects.all()] == ([] if now == "deleted" else [now])
    assert logged() == []


def test_a_queue_is_paused_and_resumed_once_however_often_the_button_is_pressed(operator):
    add_task("ready", queue_name="a/b c")
    before = operator.open()

    after = before.press("Pause a/b c")
    assert (after.path, Queue.objects.get().paused) == (ROOT, True)
    assert "was paused already" in before.press("Pause a/b c").text
    after.press("Resume a/b c")

    assert not Queue.objects.get().paused
    assert logged() == [("a/b c", "Paused."), ("a/b c", "Resumed.")]
    assert operator.open(LogEntry.objects.first().get_admin_url()).path == ROOT + "queue/"


@pytest.mark.once
@pytest.mark.parametrize(
    "tampering",
    [{"as_of": "soon"}, {"task": "x"}, {"all": 1, "filters": "staus=failed"}],
)
def test_a_form_that_cannot_be_read_changes_nothing(operator, tampering):
    task = add_task("failed")

    assert "could not be read" in operator.task(task).press("Retry", **tampering).text
    assert statuses(task) == ["failed"]


def test_an_action_needs_a_post_with_its_token_and_never_leads_off_the_site(operator):
    task = add_task("failed")
    page = operator.task(task)

    assert operator.open("task/act/?next=//elsewhere.example/").path == ROOT + "task/"
    assert operator.open("queue/pause/?queue=default").path == ROOT + "queue/"
    question = operator.open("task/").press("Retry", all=1)
    assert question.press(SURE, csrfmiddlewaretoken="").status == 403
    assert page.press("Retry", csrfmiddlewaretoken="").status == 403
    assert (statuses(task), Queue.objects.count()) == (["failed"], 0)


BUTTONS = {
    "retry_task": ("task/", "Retry"),
    "cancel_task": ("task/", "Cancel"),
    "delete_task": ("task/", "Delete"),
    "pause_queue": ("queue/", "Pause default"),
}


@pytest.mark.once
@pytest.mark.parametrize("granted", BUTTONS)
def test_each_action_has_a_permission_of_its_own(granted):
    task = add_task("failed")
    visitor = Visitor()
    pages = {path: visitor.open(path) for path in ("task/", "queue/")}
    limited = Visitor("view_task", "view_queue", granted).user
    visitor.client.cookies.update(_session_of(limited))

    for codename, (path, button) in BUTTONS.items():
        assert visitor.open(path).offers(button) == (codename == granted)
        response = pages[path].press(button, tick=[task] if path == "task/" else ())
        assert response.status == (200 if codename == granted else 403)
    assert visitor.open(f"task/{task.pk}/correct/").status == 403


def _session_of(user):
    client = Visitor().client
    client.force_login(user)
    return {"sessionid": client.cookies["sessionid"]}


def test_each_page_and_each_part_of_the_overview_needs_its_view_permission():
    task = add_task("failed", name="secret.plan", error_type="KeyError")
    visitor = Visitor("view_queue", "retry_task")

    for path in ["task/", "task/failures/", f"task/{task.pk}/change/", "workerprocess/"]:
        assert visitor.open(path).status == 403
    overview = visitor.open()
    assert "Queues" in overview.text
    assert "secret" not in overview.html
    assert Visitor("view_note").open().status == 404
    visitor.client.logout()
    assert visitor.open("queue/").path == "/admin/login/"


def correction(operator, task):
    return operator.open(f"task/{task.pk}/correct/")


def test_correcting_one_argument_keeps_hidden_values_and_exact_types(operator):
    extra = {"price": Decimal("1.10"), "login": {"password": "hunter2"}, 3: (1, 2)}
    task = failed(charge, -7, "sk_live", extra=extra)
    form = correction(operator, task)

    form.press("Save and retry", typing={"order_id": " 7 "})
    run_tasks()
    task.refresh_from_db()

    assert "sk_live" not in form.html
    assert "hunter2" not in form.html
    assert (task.status, task.args, task.kwargs) == ("succeeded", (7, "sk_live"), {"extra": extra})
    assert logged() == [(str(task.pk), "Corrected order_id and retried.")]


@pytest.mark.parametrize(
    ("typing", "result"),
    [
        ({"account": "bob"}, ["bob", None, 0, 1, 2]),
        ({"tags": "[3]"}, ["ann", None, 0, 1, 2]),
        ({}, ["ann", "ann", 1, 2]),
        ({"account": " ann ", "tags": "[ 1,2 ]"}, ["ann", "ann", 1, 2]),
    ],
)
def test_a_task_starts_afresh_only_if_its_arguments_changed(operator, typing, result):
    task = failed(export, "ann", [1, 2])
    form = correction(operator, task)

    form.press("Save and retry", typing=typing)
    progress = Task.objects.get().progress
    run_tasks()

    assert "If you change an argument, the task starts afresh" in form.text
    assert (task.join(0).result, progress is None) == (result, result[1] is None)


def test_arguments_that_are_updated_in_the_row_start_afresh_too():
    ann, bob = failed(export, "ann"), failed(export, "bob")

    assert Task.objects.update(payload=bob.payload) == 2
    Task.objects.all().retry()
    run_tasks()

    assert ann.join(0).result == ["bob", None, 0, 1, 2]
    assert bob.join(0).result == ["bob", "bob", 1, 2]


def test_the_arguments_of_a_running_task_cannot_be_updated():
    task = add_task("running")

    with pytest.raises(ValueError, match="is running"):
        Task.objects.update(payload='[["other"],{}]')

    assert Task.objects.get().payload == task.payload


def test_an_edit_around_a_hidden_value_keeps_it_and_a_typed_one_replaces_it(operator):
    task = failed(charge, -7, "old", {"user": "ann", "password": "hunter2"})
    typing = {"api_key": "new key", "extra": f'{{"user": "bob", "password": "{MASK}"}}'}

    correction(operator, task).press("Save and retry", typing=typing)
    task.refresh_from_db()

    assert task.args == (-7, "new key", {"user": "bob", "password": "hunter2"})


def test_corrections_follow_the_annotations_and_move_the_task_to_its_new_limit(operator):
    task = failed(sync_account, 1, "t")

    typing = {"account": "2", "token": "007", "day": "2030-01-31"}
    correction(operator, task).press("Save and retry", typing=typing)
    task.refresh_from_db()

    assert (task.args, task.kwargs) == ((2, "007"), {"day": date(2030, 1, 31)})
    assert task.limit_key == f"{sync_account.name} 2:007"
    assert run_tasks() == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("typing", "problem"),
    [
        ({"extra": '{"a": 1'}, "truncated"),
        ({"extra": "[" * 5000 + "]" * 5000}, "nested"),
        ({"extra": f'{{"note": "{MASK}"}}'}, "A hidden value was moved"),
        ({"extra": '{"$t": "model", "v": ["testapp.note", 99]}'}, "no longer exists"),
        ({"order_id": ""}, "cannot be empty"),
        ({"order_id": "", "api_key": ""}, "missing a required argument: 'order_id'"),
    ],
)
def test_a_bad_correction_is_explained_and_changes_nothing(operator, typing, problem):
    task = failed(charge, -7, "sk_live")

    page = correction(operator, task).press("Save and retry", typing=typing)
    task.refresh_from_db()

    assert problem in page.text
    assert "sk_live" not in page.html
    assert (task.status, task.args) == ("failed", (-7, "sk_live"))


def test_a_stale_correction_does_not_undo_a_newer_one(operator):
    task = failed(charge, -7)
    first, second = correction(operator, task), correction(operator, task)
    first.press("Save and retry", typing={"order_id": "-8"})
    run_tasks()

    assert "has moved on" in second.press("Save and retry", typing={"order_id": "9"}).text
    assert Task.objects.get().args == (-8,)
