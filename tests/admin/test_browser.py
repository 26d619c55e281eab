"""The main journeys in Chromium, with real workers, under a strict content security policy."""

import pytest
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from django_bgtasks.models import Queue, Task
from django_bgtasks.store.reports import listing
from django_bgtasks.task.queues import pause_queue
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_task, add_tasks, add_worker, ago
from tests.admin.visitor import ROOT, SURE, Visitor
from tests.testapp.tasks.admin import charge, export_in_halves
from tests.testapp.tasks.basics import echo
from tests.testapp.tasks.dashboard import fulfil, notify_reader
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
    page.mouse.move(0, 0)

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


def test_nothing_is_cut_off_at_any_width(page, visit):
    task = charge.using(title="x" * 200, queue_name="q" * 100).enqueue(-1, extra="y" * 500)
    echo.using(depends_on=[echo.using(depends_on=[task]).enqueue()]).enqueue()
    run_tasks()
    add_worker(hostname="h" * 200)
    pause_queue("default")
    spilling = """() => [...document.querySelectorAll("#bgt, .bgt-card, .bgt-tabs, .bgt-button")]
        .filter(e => e.scrollWidth > e.clientWidth || e.getBoundingClientRect().right > innerWidth)
        .map(e => e.className)"""

    paths = ["", "task/", "task/failures/", "queue/", "workerprocess/", f"task/{task.pk}/change/"]
    for path in paths:
        visit(ROOT + path)
        for width in (360, 767, 768, 800, 850, 1024, 1025, 1150, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(spilling) == [], (path, width)


def messages(page):
    return page.locator(".messagelist li")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def test_dependants_are_counted_before_a_cancel_and_come_back_with_a_retry(page, visit):
    parent = echo.enqueue()
    last = echo.using(depends_on=[echo.using(depends_on=[parent]).enqueue()]).enqueue()
    visit(f"{ROOT}task/{parent.pk}/change/")

    press(page, "Cancel")
    expect(page.get_by_text("This also cancels 2 dependant tasks.")).to_be_visible()
    assert not Task.objects.filter(status="cancelled").exists()
    press(page, SURE)
    expect(messages(page)).to_have_text(["Cancelled 1 task. That also cancels 2 dependant tasks."])
    press(page, "Retry")
    press(page, "Retry with dependants")
    expect(messages(page)).to_have_text(["Retried 1 task. Brought back 2 dependant tasks."])

    run_tasks()
    assert last.join(0).status == "succeeded"


def test_retry_all_asks_and_neither_a_double_click_nor_back_sends_it_again(page, visit):
    add_tasks("failed", 3, error_type="KeyError")
    visit(ROOT + "task/failures/")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))

    press(page, "Retry all")
    expect(page.get_by_role("heading", name="Retry: 3 tasks?")).to_be_visible()
    page.get_by_role("button", name=SURE).dblclick()
    expect(messages(page)).to_have_text(["Retried 3 tasks."])
    page.go_back()
    expect(page.get_by_text("There is nothing left to confirm")).to_be_visible()
    assert len(posts) == 2

    # Two single clicks, the second while the first is on its way.
    visit(ROOT + "queue/")
    with page.expect_navigation():
        sent = page.evaluate("""() => {
            const stopped = [];
            addEventListener("submit", (event) => stopped.push(event.defaultPrevented));
            const button = document.querySelector("[name=queue]");
            button.click();
            button.click();
            return stopped;
        }""")
    assert sent == [False, True]
    expect(messages(page)).to_have_count(1)
    # The second half of a slow double-click lands on the next page's Resume.
    page.get_by_role("button", name="Resume default").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator("form[aria-busy]").count() == 0
    assert (len(posts), Queue.objects.get().paused) == (3, True)


def test_text_is_corrected_as_typed_and_back_skips_the_refused_form(page, visit):
    task = notify_reader.enqueue("Hello", "Hi")
    run_tasks()
    visit(f"{ROOT}task/{task.pk}/correct/")

    page.get_by_label("subject").fill("")
    press(page, "Save and retry")
    expect(page.get_by_role("alert")).to_contain_text("cannot be empty")
    page.get_by_label("subject").fill("[URGENT] Your book")
    page.get_by_label("body").fill('"Dune" is due')
    press(page, "Save and retry")
    expect(messages(page)).to_have_text(["Saved the arguments and retried the task."])

    assert Task.objects.get().args == ("[URGENT] Your book", '"Dune" is due')
    assert page.go_back().request.method == "GET"
    expect(page.get_by_role("heading", name="Timeline")).to_be_visible()


@pytest.mark.parametrize("aim", ["hover", "focus"])
def test_a_refresh_moves_no_button_that_is_aimed_at(page, visit, aim):
    add_tasks("failed", 2, error_type="KeyError", finished_at=ago(600))
    page.clock.install()
    visit(ROOT + "task/failures/")
    button = page.get_by_role("button", name="Retry all")
    getattr(button, aim)()
    place = button.bounding_box()

    add_task("failed", error_type="KeyError", finished_at=ago(600))
    page.clock.fast_forward(5000)
    expect(page.locator(".bgt-count")).to_have_text("3")
    add_task("failed", error_type="OSError")
    page.clock.fast_forward(5000)
    expect(page.get_by_text("Holding still")).to_be_visible()
    assert (button.bounding_box(), page.get_by_text("OSError").count()) == (place, 0)

    page.mouse.click(5, 700)
    page.clock.fast_forward(5000)
    expect(page.get_by_text("OSError")).to_be_visible()


def test_an_action_after_the_session_expired_logs_in_and_returns(page, visit, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    User.objects.create_superuser("ann", password="secret")
    task = add_task("failed")
    visit(f"{ROOT}task/{task.pk}/change/")
    address = page.url
    Session.objects.all().delete()

    press(page, "Retry")
    page.get_by_label("Username").fill("ann")
    page.get_by_label("Password").fill("secret")
    press(page, "Log in")

    expect(messages(page)).to_have_text(["Nothing was changed, as you had to log in. Try again."])
    assert (page.url, Task.objects.get().status) == (address, "failed")
    press(page, "Retry")
    expect(messages(page)).to_have_text(["Retried 1 task."])


def test_an_operator_sends_a_value_and_ends_a_sleep(page, visit):
    task = fulfil.enqueue()
    run_tasks()
    visit(f"{ROOT}task/{task.pk}/change/")

    expect(page.get_by_text("It waits for a value named “paid”. It times out in")).to_be_visible()
    page.get_by_role("link", name="Send a value").click()
    expect(page.get_by_label("Name")).to_have_value("paid")
    page.get_by_label("Value").fill('{"amount": 5}')
    press(page, "Send")
    expect(messages(page)).to_have_text(["Sent “paid”."])
    run_tasks()
    page.reload()
    expect(page.get_by_text("It sleeps at “cooling off”. It wakes in")).to_be_visible()
    press(page, "End the sleep")
    expect(page.get_by_text("Woken by")).to_be_visible()

    run_tasks()
    assert task.join(0).result == {"amount": 5}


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
