"""The main journeys in Chromium, with real workers, under a strict content security policy."""

import pytest
from playwright.sync_api import expect

from django_bgtasks.models import Task
from django_bgtasks.store.reports import listing
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_task, add_tasks, add_worker
from tests.admin.visitor import ROOT, Visitor
from tests.testapp.tasks.admin import charge, export_in_halves
from tests.testapp.tasks.basics import echo
from tests.waiting import DEADLINE

pytestmark = [pytest.mark.once, pytest.mark.urls("tests.admin.strict_site")]

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture
def visit(page, live_server, transactional_db):
    """Opens a path as an operator. A script error or a breach of the policy fails the test."""
    faults = []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    session = Visitor().client.cookies["sessionid"].value
    page.context.add_cookies([{"name": "sessionid", "value": session, "url": live_server.url}])

    def visit(path):
        response = page.goto(live_server.url + path)
        assert response.headers["content-security-policy"]

    yield visit
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def live_server():
    """One of this module's own, as a server reads MIDDLEWARE only when it starts."""
    from django.test import modify_settings
    from pytest_django.live_server_helper import LiveServer

    policy = {"append": "tests.admin.strict_site.content_security_policy"}
    with modify_settings(MIDDLEWARE=policy):
        server = LiveServer("127.0.0.1")
    yield server
    server.stop()


def test_an_operator_finds_a_failure_corrects_it_and_watches_it_succeed(page, visit, start_worker):
    visit(ROOT)
    expect(page.get_by_text("No worker is running.", exact=True)).to_be_visible()
    task = charge.enqueue(-7, "sk_live")
    start_worker()

    page.get_by_role("link", name="ValueError No order -7").click()
    expect(page.get_by_text("Traceback (most recent call last)")).to_be_visible()
    page.get_by_role("link", name="Correct and retry").click()
    page.get_by_label("order_id").fill("7")
    page.get_by_role("button", name="Save and retry").click()

    expect(page.get_by_text("Attempt 2 succeeded")).to_be_visible()
    assert Task.objects.get(pk=task.pk).result["length"] == len("sk_live")


def test_a_refresh_keeps_what_the_operator_opened_and_owns_up_when_it_fails(page, visit):
    task = charge.enqueue(-7)
    run_tasks()
    task.retry()
    visit(f"{ROOT}task/{task.pk}/change/")
    page.get_by_text("Traceback", exact=True).click()
    page.get_by_role("link", name="Failures").focus()

    add_worker()
    expect(page.get_by_text("It waits for its turn with a worker.")).to_be_visible()
    expect(page.get_by_text("Traceback (most recent call last)")).to_be_hidden()
    expect(page.get_by_role("link", name="Failures")).to_be_focused()
    task.delete()
    expect(page.get_by_text("Cannot refresh")).to_be_visible()


def test_an_operator_selects_a_page_of_tasks_and_pauses_a_queue(page, visit):
    add_tasks("failed", 3)
    visit(ROOT + "task/")

    page.get_by_label("Select this page").check()
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("Retried 3 tasks.")).to_be_visible()
    page.locator(".bgt-tabs").get_by_role("link", name="Queues").click()
    page.get_by_role("button", name="Pause default").click()

    expect(page.get_by_role("button", name="Resume default")).to_be_visible()


def test_one_click_searches_on_to_the_next_match(page, visit, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 9)
    add_task("succeeded", title="The needle")
    add_tasks("succeeded", 20)
    visit(ROOT + "task/?search=needle")

    page.get_by_role("link", name="Search older").click()

    expect(page.get_by_role("link", name="The needle")).to_be_visible()


def test_nothing_is_wider_than_a_phone(page, visit):
    task = charge.using(title="x" * 200, queue_name="q" * 100).enqueue(-1, extra="y" * 500)
    echo.using(depends_on=[echo.using(depends_on=[task]).enqueue()]).enqueue()
    run_tasks()
    add_worker(hostname="h" * 200)
    page.set_viewport_size({"width": 360, "height": 700})

    for path in ["", "task/", "task/failures/", "queue/", f"task/{task.pk}/change/"]:
        visit(ROOT + path)
        spilling = """() => [...document.querySelectorAll("#bgt, .bgt-card")]
            .filter(e => e.scrollWidth > e.clientWidth || e.getBoundingClientRect().right > 360)
            .map(e => e.className)"""
        assert page.evaluate(spilling) == [], path


def test_a_user_watches_the_bar_and_gets_the_finished_page(page, visit, start_worker, ledger):
    task = export_in_halves.enqueue()
    page.context.clear_cookies()
    visit(f"/export/{task.pk}/")
    expect(page.get_by_role("status")).to_have_text(["Waiting", "Waiting"])
    start_worker()

    expect(page.get_by_role("progressbar", name="Export")).to_have_attribute("value", "50")
    expect(page.get_by_text("<b>Half</b> way")).to_have_count(2)
    ledger.record("finish")

    expect(page.get_by_role("link", name="Download")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text(["Done", "Done"])
