"""Pages of tasks: every match once and in order, however small the window."""

import random

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_bgtasks.models import Task
from django_bgtasks.status import Status
from django_bgtasks.store.reports import listing
from django_bgtasks.store.reports.listing import Filters
from tests.admin.rows import add_task, add_tasks, ago, unsaved_task

pytestmark = pytest.mark.django_db

CHOICES = {
    "name": ["a.common"] * 8 + ["b.rare"],
    "queue_name": ["default", "default", "mail"],
    "priority": [0, 0, 50],
    "error_type": [None, "KeyError"],
    "ref": [None, None, "order:1"],
    "schedule_id": [None, None, 7],
}


def all_pages(filters, **how):
    ids, cursor = [], None
    while True:
        page = listing.page(filters, cursor=cursor, **how)
        assert page.stopped_early or page.next_cursor is None or len(page.tasks) == how["size"]
        ids += [task.pk for task in page.tasks]
        if (cursor := page.next_cursor) is None:
            return ids


@pytest.mark.parametrize("window", [9, 40, 50_000])
def test_following_the_cursor_gives_every_match_once_and_in_order(window, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", window)
    pick = random.Random(window)
    Task.objects.bulk_create(
        unsaved_task(
            pick.choice(Status.values),
            created_at=ago((150 - n) * 600),
            **{field: pick.choice(values) for field, values in CHOICES.items()},
        )
        for n in range(150)
    )
    tasks = list(Task.objects.order_by("id"))
    matched = 0
    for _ in range(20):
        wanted = {
            f: pick.choice(CHOICES[f][-2:]) for f in pick.sample([*CHOICES], pick.randrange(3))
        }
        wanted = {field: value for field, value in wanted.items() if value is not None}
        statuses = tuple(pick.sample(Status.values, pick.randrange(3)))
        after = pick.choice([None, None, pick.choice(tasks).created_at])
        before = pick.choice([None, None, pick.choice(tasks).created_at])
        oldest_first = pick.random() < 0.5
        expected = [
            task.pk
            for task in (tasks if oldest_first else reversed(tasks))
            if all(getattr(task, field) == value for field, value in wanted.items())
            and (not statuses or task.status in statuses)
            and (not after or task.created_at >= after)
            and (not before or task.created_at < before)
        ]
        filters = Filters(statuses=statuses, created_after=after, created_before=before, **wanted)

        assert all_pages(filters, size=7, oldest_first=oldest_first) == expected, filters
        matched += len(expected)
    assert matched > 200


def test_a_page_that_ran_out_of_window_says_so(monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 9)
    add_task("succeeded", title="The needle")
    add_tasks("succeeded", 20)

    page = listing.page(Filters(search="NEEDLE the"))

    assert (page.tasks, page.stopped_early) == ([], True)
    assert len(all_pages(Filters(search="NEEDLE the"), size=5)) == 1


@pytest.mark.parametrize(
    ("status", "filters"),
    [
        ("failed", Filters(statuses=("failed",))),
        ("ready", Filters(statuses=("ready",))),
        ("running", Filters(statuses=("running",))),
        ("succeeded", Filters(name="old.task")),
        ("succeeded", Filters(ref="order:1")),
    ],
)
def test_an_index_finds_old_tasks_under_any_amount_of_history(status, filters, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 10)
    old = add_tasks(status, 3, name="old.task", ref="order:1")
    add_tasks("succeeded", 50)

    assert listing.page(filters) == (old[::-1], None, False)


def test_a_long_backlog_is_found_under_newer_history(monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 10)
    backlog = add_tasks("ready", 30)
    add_tasks("succeeded", 50)

    assert listing.page(Filters(statuses=("ready",)), size=5).tasks == backlog[::-1][:5]


def test_no_payload_is_listed_or_searched():
    add_task("succeeded", payload='[["hunter2"],{}]')

    with CaptureQueriesContext(connection) as queries:
        assert len(listing.page(Filters()).tasks) == 1
        assert listing.page(Filters(search="hunter2")).tasks == []

    assert not [q for q in queries if "payload" in q["sql"] or "encoded_result" in q["sql"]]
