"""The search, the filters and the correction form take what an operator types."""

import re
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest

from django_bgtasks.admin import task_list
from django_bgtasks.models import Task
from django_bgtasks.store.reports import listing
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_task, add_tasks
from tests.admin.visitor import SURE
from tests.testapp.tasks.dashboard import call_bank, notify_reader

pytestmark = pytest.mark.django_db


def listed(operator, **query):
    return list(operator.open(f"task/?{urlencode(query)}").boxes)


def follow(operator, page, rel):
    link = re.search(f'rel="{rel}" href="(.+?)"', page.html)
    return link and operator.open("task/" + link[1].replace("&amp;", "&"))


@pytest.mark.urls("tests.api.urls")
def test_an_id_lists_its_task_first_and_once_however_old_it_is(operator, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 9)
    old = add_task("succeeded", title="Report")
    add_tasks("succeeded", 10)
    order = add_task("ready", ref=f"order:{old.pk}")

    assert listed(operator, search=f" {old.pk} ") == [old.pk, order.pk]
    assert listed(operator, search=f"#{old.pk}") == listed(operator, search=old) == [old.pk]
    assert listed(operator, search=f"#{old.pk}", status="failed") == []
    assert listed(operator, search="9" * 19) == []
    ids, url = [], f"/api/v1/tasks?search={old.pk}&page_size=1"
    while url:
        body = operator.client.get(url).json()
        ids, url = ids + [task["id"] for task in body["results"]], body["next"]
    assert ids == [old.pk, order.pk]


def test_words_of_an_error_are_found_but_no_part_of_a_secret(operator, monkeypatch):
    monkeypatch.setattr(task_list, "PAGE_SIZE", 1)
    named = call_bank.enqueue("émile_live", "other")
    secret = [call_bank.enqueue("bob", "sk_live_51Hx") for _ in range(3)]
    run_tasks()

    assert listed(operator, search="REFUSED émile permissionerror") == [named.pk]
    assert listed(operator, search="refused bob") == [secret[-1].pk]
    assert listed(operator, search="_live") == [named.pk]
    assert listed(operator, search="'sk_l") == []
    operator.open("task/?search=_live").press("Retry", all=1).press(SURE)
    assert list(Task.objects.filter(status="ready")) == [named]


@pytest.mark.once
def test_a_short_name_is_taken_unless_it_could_mean_two_tasks(operator):
    known, unknown = notify_reader.enqueue("a", "b"), add_task("ready", name="shop.tasks.ship")
    add_task("ready", name="shop.tasks.reship")
    first, _, bare = (add_task("ready", name=name) for name in ("a.sync", "b.sync", "a"))

    assert listed(operator, name=" Notify_Reader ") == listed(
        operator, name="dashboard.notify_reader"
    )
    assert listed(operator, name="notify_reader") == [known.pk]
    assert listed(operator, name="ship") == [unknown.pk]
    assert [listed(operator, name=name) for name in ("a.sync", "a")] == [[first.pk], [bare.pk]]
    assert "could be a.sync or b.sync" in operator.open("task/?name=sync").text


@pytest.mark.once
@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "Asia/Dubai", "America/Sao_Paulo"])
def test_a_time_is_read_as_the_page_prints_it(operator, settings, zone):
    settings.TIME_ZONE = zone
    # In Berlin the clocks go back, and both are at 02:30.
    times = [datetime(2026, 10, 25, hour, 30, 5, 500, tzinfo=UTC) for hour in (0, 1)]
    older = add_task("ready", created_at=datetime(2026, 1, 1, tzinfo=UTC)).pk
    first, second = (add_task("ready", created_at=time).pk for time in times)
    printed = re.search(r"Created(2026\S+ \S+ \S+)", operator.open(f"task/{second}/change/").text)[
        1
    ]

    assert listed(operator, created_after=printed) == listed(operator, search=printed) == [second]
    assert listed(operator, created_before=printed.lower()) == [first, older]
    assert listed(operator, search=printed[:10]) == [second, first]
    assert "must be" in operator.open("task/?created_after=2026-10-25+02:30+XYZ").text


@pytest.mark.parametrize("order", ["newest", "oldest"])
def test_the_list_goes_back_through_the_pages_that_it_came_by(operator, monkeypatch, order):
    monkeypatch.setattr(task_list, "PAGE_SIZE", 2)
    for _ in range(7):
        add_task("failed")
        add_task("ready")
    pages = [operator.open(f"task/?status=failed&order={order}")]
    while page := follow(operator, pages[-1], "next"):
        pages.append(page)

    back = [pages[-1]]
    while page := follow(operator, back[-1], "prev"):
        back.append(page)

    assert len(pages) == 4
    assert [list(page.boxes) for page in back[::-1]] == [list(page.boxes) for page in pages]
    assert follow(operator, back[-1], "next").boxes == pages[1].boxes


@pytest.mark.once
def test_text_stays_text_in_a_correction(operator):
    task = notify_reader.enqueue("Hello", "Hi")
    for typed in ['"Dune" is due', '"Dune"', "{name}, hello", "[1]", "1984", "C:\\new\nline"]:
        Task.objects.update(payload=task.payload)
        run_tasks()
        typing = dict.fromkeys(["subject", "body", "copy"], typed)

        operator.open(f"task/{task.pk}/correct/").press("Save and retry", typing=typing)

        saved = Task.objects.get()
        assert (saved.args, saved.kwargs) == ((typed, typed), {"copy": typed})


@pytest.mark.once
def test_a_correction_keeps_untouched_text_exactly_and_can_turn_digits_into_a_number(operator):
    task = notify_reader.enqueue(" Hello\r\n", "7", "a\0b")
    run_tasks()

    operator.open(f"task/{task.pk}/correct/").press("Save and retry", typing={"body": "7"})

    assert Task.objects.get().args == (" Hello\r\n", 7, "a\0b")
