"""The pages give the real reason, the real count and the real actor, and no secret."""

import json
from io import StringIO

import pytest
from django.core.management import call_command

from django_bgtasks import codec
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import ActionRecord, Task
from django_bgtasks.presentation.redaction import redact
from django_bgtasks.store.blocking import admission
from django_bgtasks.task.queues import pause_queue
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_tasks, add_worker, ago
from tests.admin.visitor import ROOT, SURE, Visitor
from tests.testapp.tasks.admin import sync_account
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.dashboard import (
    call_bank,
    fulfil,
    import_rows,
    keep_trying,
    pay_back,
    reindex,
)

pytestmark = pytest.mark.django_db


def command(*words):
    out = StringIO()
    call_command("bgtasks", *map(str, words), stdout=out)
    return out.getvalue()


def after(*parents, **options):
    return echo.using(depends_on=parents, **options).enqueue()


def cancelled():
    return set(Task.objects.filter(status="cancelled"))


def test_a_limited_task_blames_its_queue_if_that_is_paused_or_unserved(operator):
    add_worker(queues={"default": 1, "off": 1})
    pause_queue("off")
    paused = sync_account.using(queue_name="off").enqueue(1, "x")
    holder = sync_account.using(queue_name="mail").enqueue(1, "x")
    unserved = sync_account.using(queue_name="post").enqueue(1, "x")
    served = sync_account.enqueue(1, "x")
    later = echo.using(queue_name="off", run_after=600).enqueue()
    admission.admit()

    overview = operator.open().text

    assert "It waits because the queue “off” is paused." in operator.task(paused).text
    assert "no worker serves the queue “post”" in operator.task(unserved).text
    assert f"Ahead of it: #{holder.pk} (ready on “mail”)." in operator.task(served).text
    assert "It will not run while the queue “off” is paused." in operator.task(later).text
    assert "1 Tasks wait on “off”, which is paused." in overview
    assert "1 Tasks wait on “post”, which no worker serves." in overview
    assert "No worker serves post." in command("status")


@pytest.mark.once
def test_fairness_debouncing_and_a_shared_limit_each_give_their_reason(operator):
    add_worker()
    fair, secret = import_rows.enqueue("acme"), import_rows.enqueue("acme", "sk_live")
    _, blocked = pay_back.enqueue(), pay_back.enqueue()
    admission.admit()

    for task, reason in [
        (fair, "Tasks with different fair keys take turns"),
        (fair, "Fair keyacme"),
        (secret, f"Fair key{MASK}"),
        (reindex.enqueue(), "puts it off until 10 min after that call. It waits 1 h at most."),
        (blocked, "under the shared limit “dashboard-bank”. At most 1 may run at once."),
        (blocked, "At most 1,000 may start in 1 h. At most 10 may start in 1 s."),
    ]:
        assert reason in operator.task(task).text


def test_a_retry_that_runs_out_shows_its_cause(operator):
    task = keep_trying.enqueue()
    run_tasks(delayed=True)

    for page in (operator.task(task), operator.open("task/failures/")):
        assert "ConnectionError The bank is down." in page.text


@pytest.mark.once
def test_a_refresh_leaves_the_message_of_an_action_for_the_next_page(operator):
    operator.client.get(ROOT + "task/0/change/")

    operator.client.get(ROOT, headers={"X-Bgtasks-Refresh": "1"})

    assert "There is no task “0”." in operator.open().text


def test_a_retry_brings_back_only_the_dependants_that_can_then_run(operator):
    parent, other = echo.enqueue(), echo.enqueue()
    left, right = after(parent), after(parent)
    joined = after(left, right, parent)
    needs_both, by_hand = after(parent, other), after(parent)
    behind_both, _regardless = after(needs_both), after(parent, even_if_failed=True)
    by_hand.cancel()

    assert "also cancels 5 dependant tasks" in operator.task(parent).press("Delete").text
    assert json.loads(command("cancel", parent.pk, other.pk, "--json"))["dependants"] == 5
    question = operator.task(parent).press("Retry")
    assert "3 dependant tasks were cancelled as a result" in question.text
    question.press("Retry with dependants")
    run_tasks()

    assert cancelled() == {other, needs_both, behind_both, by_hand}
    assert f"Retried by {operator.user}" in operator.task(joined).text
    command("retry", other.pk, "--with-dependants")
    assert cancelled() == {by_hand}


@pytest.mark.once
def test_dependants_stay_cancelled_unless_they_are_asked_for(operator):
    parent = echo.enqueue()
    child = after(parent)
    parent.cancel()

    operator.task(parent).press("Retry").press("Retry without them")
    assert cancelled() == {child}
    parent.cancel()
    assert "Dependants left cancelled: 1 task." in command("retry", parent.pk)
    assert cancelled() == {child}
    parent.cancel()
    operator.open(f"task/{parent.pk}/correct/").press("Save and retry", with_dependants="on")
    assert cancelled() == set()


def test_each_timeline_of_a_group_says_who_acted_until_the_task_is_deleted(operator):
    first, last = add_tasks("scheduled", 2, run_after=ago(-600))

    operator.open("task/").press("Run now", all=1).press(SURE)
    operator.open("task/").press("Cancel", all=1).press(SURE)
    command("retry", "--status", "cancelled")

    text = operator.task(last).text
    for event in (f"Made due by {operator.user}", f"Cancelled by {operator.user}"):
        assert event in text
    assert "Retried by the command line" in text
    first.delete()
    assert set(ActionRecord.objects.values_list("task", flat=True)) == {last.pk}


@pytest.mark.once
def test_waking_and_sending_need_their_permission_and_a_stale_page_wakes_nothing(operator):
    task = fulfil.enqueue()
    run_tasks()
    viewer, waker = Visitor("view_task", "retry_task"), Visitor("view_task", "wake_task")
    path = f"task/{task.pk}/send/"

    assert (viewer.open(path).status, "Send a value" in viewer.task(task).text) == (403, False)
    assert not waker.task(task).offers("End the sleep")
    assert "truncated" in waker.open(path).press("Send", typing={"Value": "[1"}, name="paid").text
    sent = waker.open(path).press("Send", typing={"Value": "in cash"}, name=" Paid ")
    assert "Values sent, and not yet taken paid" in sent.text
    run_tasks()

    assert not viewer.task(task).offers("End the sleep")
    assert "left alone" in waker.task(task).press("End the sleep", as_of=ago(60).isoformat()).text
    assert "Woke 1 task." in waker.open("task/").press("End the sleep", all=1).press(SURE).text
    run_tasks()
    assert f"Woken by {waker.user}" in waker.task(task).text
    assert task.join(0).result == "in cash"


@pytest.mark.urls("tests.api.urls")
def test_a_secret_argument_is_masked_wherever_its_error_is_shown(operator):
    task = call_bank.enqueue("ann", "sk_live_51Hx")
    run_tasks()
    paths = ["", "task/failures/", f"task/{task.pk}/change/", f"task/{task.pk}/correct/"]

    shown = [operator.open(path).html for path in [*paths, f"/api/v1/tasks/{task.pk}"]]
    shown += [command("show", task.pk), command("show", task.pk, "--json")]

    for text in shown:
        assert "The bank refused account ann" in text
        assert "sk_live" not in text
    assert "sk_live_51Hx" in task.join(0).error.message


@pytest.mark.once
@pytest.mark.parametrize(
    ("secret", "text", "masked"),
    [
        ("hunter2", "pw=hunter2x and hunter2", "pw=*x and *"),
        (7, "author 7, line 17", "author *, line 17"),
        ("a b/c&d+e", "?k=a+b%2Fc%26d%2Be&z=a%20b/c%26d%2Be", "?k=*&z=*"),
        ("line\none é", "'line\\none é' \"line\\none \\u00e9\"", "'*' \"*\""),
        (b"\xffbinary", "b'\\xffbinary'", "b'*'"),
        ({"user": "ann", "pin": [1234]}, "ann has 1234", "* has *"),
        ("abcdefghijklmnopqrstuvwxyz", "bad key abcdefghijklmno…", "bad key *…"),
        ("", "nothing", "nothing"),
        (None, "None", "None"),
    ],
)
def test_a_secret_is_masked_however_the_error_spells_it(secret, text, masked):
    by_position = codec.encode_call(["bad", secret], {})
    nested = codec.encode_call([[{"password": secret}, "has"]], {"api_token": None})

    for payload in (by_position, nested):
        assert redact(call_bank.name, payload, text) == masked.replace("*", MASK)
