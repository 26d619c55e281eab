"""`status`, `list` and `show`."""

import sys

import pytest

from django_bgtasks import enqueue_many, pause_queue
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.store import workers
from django_bgtasks.store.reports import listing
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.outside import invoice, private


def words_by_line(text):
    return [line.split() for line in text.splitlines()]


def test_status_says_what_needs_a_person(bgtasks):
    invoice.enqueue(-1)
    run_tasks()
    for queue_name in ("mail", "mail", "held", "served"):
        private.using(queue_name=queue_name).enqueue()
    pause_queue("held")
    details = {"hostname": "web", "pid": 7, "threads": 8, "async_tasks": 1, "queues": {"served": 1}}
    workers.register(1, details)

    text, data = bgtasks("status").out, bgtasks("status", "--json").json

    starts = [line[:7] for line in words_by_line(text)]
    assert ["mail", "2", "0", "0", "0", "0", "0"] in starts
    assert [line for line in text.splitlines() if "No worker" in line] == [
        "No worker serves mail. Start one with `manage.py run_bgtasks`."
    ]
    assert "web:7" in text
    assert [queue["name"] for queue in data["queues"] if queue["paused"]] == ["held"]
    assert [(group["name"], group["count"]) for group in data["failures"]] == [("invoice", 1)]


def test_an_empty_queue_is_no_error(bgtasks):
    assert bgtasks("status").out == "No queue has a task.\n\nNo worker is running.\n"
    assert bgtasks("list") == (0, "", "No task matches.\n")
    assert bgtasks("--json", "list").json == []


def test_list_filters_and_says_when_there_is_more(bgtasks):
    ids = enqueue_many(private.using(queue_name="mail").prepare(n) for n in range(3))
    invoice.enqueue(1)

    run = bgtasks("list", "--queue", "Mail", "--status", "READY", "--limit", 2, "--oldest-first")

    assert [line[:2] for line in words_by_line(run.out)[1:]] == [[str(i), "ready"] for i in ids[:2]]
    assert "--limit" in run.err


def test_list_searches_all_history(bgtasks, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 6)
    needle = private.using(title="Needle").enqueue()
    enqueue_many(private.prepare(n) for n in range(20))

    assert [t["id"] for t in bgtasks("list", "--search", "needle", "--json").json] == [needle.pk]


def test_show_gives_the_arguments_masked_and_the_error(bgtasks):
    task = invoice.enqueue(-1, api_key="s3cret")
    run_tasks()

    text, data = bgtasks("show", f"#{task.pk}").out, bgtasks("show", task.pk, "--json").json

    assert ["Status", "failed"] in words_by_line(text)
    assert "no such order" in text
    assert "s3cret" not in text
    assert data["kwargs"] == {"api_key": MASK}


@pytest.mark.parametrize(("word", "code"), [("987654321", 1), ("seven", 2), ("9" * 30, 2)])
def test_show_tells_a_missing_task_from_a_bad_id(bgtasks, word, code):
    assert bgtasks("show", word)[:2] == (code, "")


def test_text_from_tasks_cannot_steer_the_terminal(bgtasks):
    text = "\x1b[2J\x9b\x07\u202e\rx\n999 succeeded"
    failed = invoice.using(title=text, description=text, ref=text).enqueue(-1, note=text)
    run_tasks()
    private.using(title=text).enqueue()

    for words in (["list"], ["show", failed.pk], ["show", failed.pk, "--json"], ["enqueue", text]):
        run = bgtasks(*words)
        lines = (run.out + run.err).split("\n")
        assert all(line.isprintable() and not line.startswith("999 s") for line in lines)
    assert bgtasks("show", failed.pk, "--json").json["title"] == text


def test_columns_line_up_under_wide_characters(bgtasks):
    for queue_name in ("郵便", "mail"):
        private.using(queue_name=queue_name).enqueue()

    _, narrow, wide = bgtasks("list").out.splitlines()

    assert len(wide.replace("郵便", "mail")) == len(narrow)


def test_times_are_in_the_projects_zone_without_use_tz(bgtasks, settings):
    settings.TIME_ZONE, settings.USE_TZ = "Europe/Berlin", False

    task = bgtasks("enqueue", "private", "--run-after", "2099-01-31 09:00", "--json").json

    assert task["run_after"] == "2099-01-31T08:00:00Z"
    assert "2099-01-31 09:00:00 CET" in bgtasks("show", task["id"]).out
    assert bgtasks("list", "--since", "2000-01-01", "--json").json[0]["id"] == task["id"]


@pytest.mark.once
def test_a_reader_that_stops_early_causes_no_error(commands):
    enqueue_many(private.prepare(n) for n in range(3000))
    line = f"set -o pipefail; '{sys.executable}' -m django bgtasks list --limit 3000 | head -1"

    process = commands.start_program("bash", "-c", line)

    assert (process.wait(), len(process.log.splitlines())) == (0, 1)
