"""What the pages tell an operator."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_bgtasks.admin import task_list
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import Checkpoint, Progress, Schedule, Tally, Task, TaskError
from django_bgtasks.presentation import formatting
from django_bgtasks.status import Status
from django_bgtasks.store.reports import listing
from django_bgtasks.task.queues import pause_queue
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_task, add_tasks, add_worker, ago
from tests.testapp.tasks.admin import charge, sync_account
from tests.testapp.tasks.basics import echo, lenient

LISTS = ["", "?span=week", "task/", "task/failures/", "queue/", "workerprocess/"]


def test_a_healthy_overview_says_so_and_one_without_workers_does_not(operator):
    assert "No worker is running." in operator.open().text
    add_worker()
    assert "Nothing needs attention." in operator.open().text


def test_the_overview_names_everything_that_needs_a_person(operator):
    add_worker(queues={"default": 1, "media": 1})
    add_worker(hostname="lost", heartbeat_at=ago(300))
    add_task("ready", queue_name="mail", run_after=ago(7500))
    add_task("ready", queue_name="media")
    pause_queue("media")
    add_task("running", title="Slow export", started_at=ago(7200))
    charge.using(queue_name="other").enqueue(-1)
    run_tasks(queues=["other"])

    text = operator.open().text

    assert "Tasks wait on “mail”, which no worker serves. The oldest has waited 2 h" in text
    assert "Tasks wait on “media”, which is paused." in text
    assert "Worker lost:41 has been silent for" in text
    assert "May be stuck: it has run for 2 h" in text
    assert "ValueError No order -1" in text


def test_a_stalled_worker_needs_attention(operator):
    add_worker(is_stalled=True)

    assert "Worker web-1:41 cannot record outcomes or claim tasks." in operator.open().text
    assert "web-1:41 Stalled" in operator.open("workerprocess/").text


@pytest.mark.parametrize(
    ("span", "figures"),
    [
        ("hour", ["6 succeeded", "1 failed 3 retried", "2 s on average"]),
        ("day", ["1,006 succeeded"]),
        ("nonsense", ["6 succeeded"]),
    ],
)
def test_the_charts_and_rankings_come_from_the_tallies_of_the_period(operator, span, figures):
    counts = {"succeeded": 6, "failed": 1, "retried": 3, "wait_seconds": 20, "run_seconds": 5}
    Tally.objects.create(start=ago(0), name="a.slow", queue_name="q", longest_run=4, **counts)
    Tally.objects.create(start=ago(9000), name="a.quick", queue_name="q", succeeded=1000)

    text = operator.open(f"?span={span}").text

    assert all(f" {figure}" in text for figure in figures)
    assert "Longest a.slow10500 ms4 s" in text
    assert "a.slow1340.0%" in text


def test_the_overview_shows_upcoming_and_broken_schedules(operator):
    Schedule.objects.create(name="Nightly", task_name=echo.name, cron="0 1 * * *")
    assert "Upcoming schedules Nightly" in operator.open().text

    Schedule.rows.update(problem="No task is called that.")
    assert "“Nightly” cannot run. No task is called that." in operator.open().text


def test_the_list_filters_as_typed_and_pages_on(operator, monkeypatch):
    monkeypatch.setattr(task_list, "PAGE_SIZE", 2)
    wanted = add_tasks("failed", 3, queue_name="mail")
    add_task("failed")
    add_task("ready", queue_name="mail")

    first = operator.open("task/?status=FAILED&queue_name=+Mail+&name=&search=SHOP")
    [older] = [link for link in first.links if "cursor" in link]

    assert [*first.boxes, *operator.open("task/" + older).boxes] == [t.pk for t in wanted[::-1]]


@pytest.mark.once
@pytest.mark.parametrize(
    ("query", "problem"),
    [
        ("status=faled", "Did you mean 'failed'?"),
        ("created_after=yesterday", "must be an ISO 8601 time"),
        ("cursor=99999999999999999999", "cursor must be a whole number"),
        ("search=a%00b", "cannot hold a NUL"),
    ],
)
def test_a_bad_filter_is_explained_and_lists_nothing(operator, query, problem):
    add_task("failed")

    page = operator.open(f"task/?{query}")

    assert (page.status, page.boxes) == (200, {})
    assert problem in page.text


def test_a_search_that_stopped_early_says_so_and_offers_what_an_index_finds(operator, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 9)
    old = add_task("succeeded", ref="order:7")
    add_tasks("succeeded", 10)

    page = operator.open("task/?search=order:7")

    assert "There may be more matches past it. Search older" in page.text
    assert "No task matches" not in page.text
    assert "?ref=order%3A7" in page.links
    assert list(operator.open(f"task/?search=%23{old.pk}").boxes) == [old.pk]


def test_a_task_page_shows_arguments_result_and_attempts_with_secrets_masked(operator):
    done = charge.enqueue(7, "sk_live", extra={"card": {"Password": "hunter2"}})
    limited = sync_account.enqueue(1, "sk_live")
    run_tasks()

    page, failed = operator.task(done), operator.task(limited)

    assert f"order_id7api_key'{MASK}'extra{{'card': {{'Password': '{MASK}'}}}}" in page.text
    assert "{'order': 7, 'length': 7, " in page.text
    assert "Attempt 1 succeeded" in page.text
    assert 'raise ValueError("The service is down.")' in failed.text
    for secret in ("sk_live", "hunter2", "tok_result"):
        assert secret not in page.html + failed.html


def test_a_running_task_shows_progress_and_checkpoint_but_not_what_a_step_returned(operator):
    task = add_task("running")
    Progress.objects.create(task=task, done=1500, total=6000, message="Books", updated_at=ago(0))
    for name, value in [("checkpoint", '{"page":12}'), ("step login 0f", '"tok_step"')]:
        Checkpoint.objects.create(task=task, name=name, value=value, updated_at=ago(0))

    text = operator.task(task).text

    assert "Books 1,500 / 6,000 · 25%" in text
    assert "checkpoint{'page': 12}" in text
    assert "step login" in text
    assert "tok_step" not in text


def test_a_task_that_waits_says_why(operator):
    parent, retrying = charge.enqueue(-1), lenient.enqueue("error")
    dependant = echo.using(depends_on=[echo.enqueue(), parent]).enqueue()
    run_tasks()
    limited = sync_account.enqueue(1, "x")
    paused, unserved = add_task("ready", queue_name="off"), add_task("ready", queue_name="mail")
    pause_queue("off")
    add_worker(queues={"default": 1})

    for task, reason in [
        (dependant, "It waits for 1 of the 2 that it depends on."),
        (dependant, f"failed tasks are retried and succeed: #{parent.pk}"),
        (retrying, "The next attempt is due"),
        (limited, "It waits for its turn under a limit."),
        (paused, "the queue “off” is paused"),
        (unserved, "no worker serves the queue “mail”"),
    ]:
        assert reason in operator.task(task).text


def test_the_picture_of_a_wide_fan_in_is_small_and_holds_the_failed_parent(operator):
    parents = [*add_tasks("succeeded", 30), add_task("failed")]
    task = echo.using(depends_on=parents).enqueue()
    last = echo.using(depends_on=[task]).enqueue()
    run_tasks()

    page = operator.task(task)

    assert "Depends on 31 · needed by 1 · only some are drawn" in page.text
    assert f"Failed · #{parents[-1].pk}" in page.text
    assert f"Waiting · #{last.pk}" in page.text
    assert page.html.count("<rect") == 7


@pytest.mark.parametrize(
    ("payload", "shown"),
    [
        ("{not json", "The stored value is damaged"),
        ('[[],{"n":{"$t":"int","v":"0x%s"}}]' % ("f" * 5000), "a number too long to show"),
        ('[[],{"s":"%s"}]' % ("x" * 50_000), "more characters"),
        ('[[],{"s":{"$t":"str","v":"\\\\ud800"}}]', "'\\ud800'"),
        ('[[{"$t":"model","v":["testapp.note",99]}],{}]', "<testapp.note 99>"),
    ],
    ids=["damaged", "huge number", "long", "surrogate", "deleted row"],
)
def test_awkward_arguments_still_give_a_page(operator, payload, shown):
    assert shown in operator.task(add_task("failed", payload=payload)).text


@pytest.mark.once
def test_text_from_tasks_stays_text_on_every_page(operator):
    evil = '"><x-evil>'
    texts = dict.fromkeys(["name", "title", "description", "ref", "error_type", "queue_name"], evil)
    worker = add_worker(hostname=evil, queues={evil: 1})
    payload = '[[],{"<x-evil>":{"$t":"html","v":"<x-evil>"}}]'
    tasks = [add_task(s, worker_id=worker.pk, payload=payload, **texts) for s in Status.values]
    for task in tasks:
        details = {"message": evil, "traceback": evil, "created_at": ago(0)}
        TaskError.objects.create(task=task, attempt=1, type=evil, **details)
        Progress.objects.create(task=task, done=1, message=evil, updated_at=ago(0))
    Tally.objects.create(start=ago(0), name=evil, queue_name=evil, failed=1)
    pages = [operator.open(path) for path in [*LISTS, f"task/?search={evil}"]]
    pages += [operator.task(task) for task in [*tasks, echo.using(depends_on=tasks).enqueue()]]
    pages += [operator.open(f"task/{tasks[-1].pk}/correct/"), pages[0].press("Cancel")]
    pages += [pages[0].press(f"Pause {evil}")]

    for page in pages:
        assert "x-evil" in page.html, page.path
        assert "<x-evil" not in page.html, page.path


def test_no_page_needs_more_queries_for_more_rows(operator):
    def add_rows(numbers):
        for n in numbers:
            worker = add_worker()
            for status in Status.values:
                fields = {"name": f"t{n}", "queue_name": f"q{n}", "worker_id": worker.pk}
                task = add_task(status, error_type="KeyError", started_at=ago(9000), **fields)
            Schedule.objects.create(name=f"s{n}", task_name=echo.name, cron="0 1 * * *")
        return echo.using(depends_on=Task.objects.filter(name=task.name)).enqueue()

    def queries(task):
        counts = []
        for path in [*LISTS, f"task/{task.pk}/change/"]:
            with CaptureQueriesContext(connection) as captured:
                assert operator.open(path).status == 200
            counts.append(len(captured))
        return counts

    task = add_rows(range(1))
    queries(task)
    few = queries(task)

    assert queries(add_rows(range(1, 6))) == few


@pytest.mark.once
@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.00042, "0.4 ms"),
        (0.9999, "1 s"),
        (4.24, "4.2 s"),
        (59.7, "1 min"),
        (3599, "1 h"),
        (11_100, "3 h 5 min"),
        (86_399, "1 d"),
        (40 * 86_400 + 7200, "40 d"),
    ],
)
def test_durations_are_short_and_never_round_up_to_sixty(seconds, text):
    assert formatting.duration(seconds) == text
