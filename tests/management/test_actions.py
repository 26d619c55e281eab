"""`enqueue`, `retry`, `cancel`, `pause`, `resume` and `prune`."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from django_bgtasks import enqueue_many
from django_bgtasks.management import terminal
from django_bgtasks.models import Queue, Task
from django_bgtasks.store import prune
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.outside import invoice, private


@pytest.fixture
def tasks(db):
    """One task of each of these statuses."""
    made = {"failed": invoice.enqueue(-1), "succeeded": invoice.enqueue(1)}
    run_tasks()
    made |= {"ready": invoice.enqueue(2), "cancelled": invoice.enqueue(3)}
    made["cancelled"].cancel()
    return made


def statuses():
    return list(Task.objects.order_by("id").values_list("status", flat=True))


@pytest.mark.once
@pytest.mark.parametrize(
    "words",
    [
        ["7", "1.10", "note=007"],
        ["--retries", "2", "7", "--title", "T", "note=007", "amount=1.10"],
        ["--args", "[7, 1.10]", "--kwargs", '{"note": "007"}'],
    ],
)
def test_enqueue_converts_arguments_by_their_annotations(bgtasks, words):
    run = bgtasks("enqueue", "invoice", *words)

    task = Task.objects.get()
    assert f"#{task.pk}" in run.out
    given = invoice.definition.arguments(task.args, task.kwargs)
    assert list(given.values()) == [7, Decimal("1.10"), "007", ""]


def test_enqueue_takes_the_options_of_using(bgtasks):
    parent = private.enqueue()
    words = ["--queue", "Mail", "--priority", "-50", "--run-after", "5m", "--ref", "r", "--json"]

    first = bgtasks("enqueue", "private", *words, "--depends-on", parent.pk).json
    twins = [bgtasks("enqueue", "private", "--unique", "True", "--json").json for _ in range(2)]

    task = Task.objects.get(pk=first["id"])
    assert (task.queue_name, task.priority, task.ref) == ("mail", -50, "r")
    assert task.run_after - task.created_at == timedelta(minutes=5)
    assert first["depends_on"] == [parent.pk]
    assert twins[0]["id"] == twins[1]["id"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["invoise", "7"], "Did you mean 'invoice'"),
        (["invoice"], "order_id"),
        (["invoice", "seven"], "'order_id'. Expected `int`"),
        (["invoice", "7", "1,50"], "'amount'"),
        (["invoice", "7", "nite=x"], "Did you mean 'note'"),
        (["invoice", "7", "note=a", "note=b"], "twice"),
        (["invoice", "7", "--kwargs", "{}"], "not both"),
        (["invoice", "7", "note=\udcff"], "'note'. 'utf-8'"),
        (["invoice", "--args", '["\udcff"]'], "args"),
        (["invoice", "7", "--run-after", "01/02/2030"], "ISO 8601"),
        (["invoice", "7", "--depends-on", ""], "empty"),
        (["invoice", "7", "--wait-for", "long"], "--wait-for"),
    ],
)
def test_a_bad_call_exits_2_and_stores_nothing(bgtasks, words, reason):
    run = bgtasks("enqueue", *words)

    assert (run.code, statuses()) == (2, [])
    assert reason in run.err


def test_wait_exits_by_how_the_task_ended(transactional_db, bgtasks, start_worker):
    assert "still ready" in bgtasks("enqueue", "invoice", 1, "--wait-for", 0.01).err
    start_worker()

    done = bgtasks("enqueue", "invoice", 7, "--wait", "--json")
    failed = bgtasks("enqueue", "invoice", -1, "--wait")

    assert (done.code, done.json["result"]["order"]) == (0, 7)
    assert failed.code == 1
    assert "no such order" in failed.out


@pytest.mark.parametrize("verb", ["retry", "cancel"])
@pytest.mark.parametrize(
    "words",
    [
        [],
        [""],
        ["--name", ""],
        ["--search", " "],
        ["--status", ","],
        ["--status", "succeeded"],
        ["", "--all"],
        ["1", "--name", "invoice"],
        ["--a"],
        ["--name", "private", "--name", "invoice"],
    ],
)
def test_nothing_is_changed_by_accident(bgtasks, tasks, verb, words):
    before = statuses()

    assert bgtasks(verb, *words).code != 0
    assert statuses() == before


@pytest.mark.parametrize(
    ("words", "after"),
    [
        ("retry --all", "ready succeeded ready cancelled"),
        ("retry --status cancelled", "failed succeeded ready ready"),
        ("cancel --name invoice", "failed succeeded cancelled cancelled"),
        ("cancel --status failed", "cancelled succeeded ready cancelled"),
        ("cancel --all --dry-run", "failed succeeded ready cancelled"),
    ],
)
def test_filters_undo_no_decision_unless_its_status_is_named(bgtasks, tasks, words, after):
    run = bgtasks(*words.split(), "--json")

    assert (run.code, run.json["changed"], statuses()) == (0, 1, after.split())


def test_an_id_that_cannot_be_changed_is_named_and_the_rest_are_changed(bgtasks, tasks):
    run = bgtasks("retry", f"{tasks['cancelled'].pk},{tasks['succeeded'].pk}", 987654321)

    assert (run.code, run.out) == (1, "Retried 1 task.\n")
    assert f"Task {tasks['succeeded'].pk} is succeeded." in run.err
    assert "Task 987654321 does not exist." in run.err


def test_cancel_says_that_a_running_task_has_yet_to_stop(bgtasks):
    task = private.enqueue()
    Task.objects.update(status="running")

    for _ in range(2):
        run = bgtasks("cancel", task.pk)
        assert run.code == 0
        assert "still running: 1 task" in run.out


def test_long_work_reports_progress_apart_from_the_answer(bgtasks, monkeypatch):
    monkeypatch.setattr(terminal, "_LOG_INTERVAL", 0)
    enqueue_many(private.prepare(n) for n in range(1500))

    cancelled = bgtasks("cancel", "--all", "--json")
    kept = bgtasks("prune", "--json")
    Task.objects.update(prune_at=timezone.now() - timedelta(hours=1))
    pruned = bgtasks("prune", "--json")

    assert "1,000 tasks so far" in cancelled.err
    assert f"{min(prune.batch_size(), 1500):,} tasks so far" in pruned.err
    assert [cancelled.json["changed"], kept.json["deleted"], pruned.json["deleted"]] == [
        1500,
        0,
        1500,
    ]


def test_a_queue_is_paused_and_resumed_and_a_typo_is_noticed(bgtasks):
    private.using(queue_name="mail").enqueue()

    assert bgtasks("pause", " Mail") == (0, "Paused mail.\n", "")
    assert bgtasks("pause", "mail", "--json").json[0]["changed"] is False
    typo = bgtasks("resume", "mial")
    assert (typo.code, run_tasks()) == (1, 0)
    assert "Did you mean 'mail'" in typo.err
    assert bgtasks("resume", "mail").code == 0
    assert run_tasks() == 1
    assert "No task or worker" in bgtasks("pause", "future").err


@pytest.mark.django_db(databases=["default", "other"])
def test_the_queue_may_have_a_database_of_its_own(bgtasks, settings):
    settings.BGTASKS = {"DATABASE": "other"}
    task_id = bgtasks("enqueue", "private", "--json").json["id"]

    for words in ["cancel --all", f"retry {task_id}", f"show {task_id}", "pause default", "prune"]:
        assert bgtasks(*words.split()).code == 0

    [queue] = bgtasks("status", "--json").json["queues"]
    assert (queue["depth"], queue["paused"]) == (1, True)
    assert not Task.objects.using("default").exists()
    assert not Queue.objects.using("default").exists()
