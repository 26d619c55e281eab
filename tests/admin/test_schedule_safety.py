"""In a real browser, a schedule does nothing that its operator did not mean, and says the truth."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from django_bgtasks.db import clock
from django_bgtasks.models import Schedule, Task
from django_bgtasks.testing import run_tasks
from tests.store.schedules.making import fire, fresh, make
from tests.testapp.tasks.basics import echo
from tests.waiting import DEADLINE

pytestmark = pytest.mark.once

expect.set_options(timeout=DEADLINE * 1000)

PAST = datetime(2020, 1, 31, 9, tzinfo=UTC)


@pytest.fixture
def visit(page, live_server, admin_client):
    """Opens the form of a schedule, or a path below the list. A script error fails the test."""
    faults = []
    page.on("pageerror", faults.append)
    cookie = admin_client.cookies["sessionid"]
    page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": live_server.url}])

    def visit(target="", tab=page):
        path = target if isinstance(target, str) else f"{target.pk}/change/"
        tab.goto(f"{live_server.url}/admin/django_bgtasks/schedule/{path}")

    yield visit
    assert faults == []


def save(page, **typed):
    for name, text in typed.items():
        page.fill(f"#id_{name}", text)
    with page.expect_navigation():
        page.click("[name=_continue]")


def error_at(page, name):
    return page.locator(f".field-{name} .errorlist")


def test_the_form_refuses_what_is_half_typed_and_takes_what_people_type(page, visit):
    visit("add/")
    page.select_option("#id_task_name", echo.name)

    save(page, name="s", every="x", start_at="2090-01", end_at="2090-02-31 09:00", max_runs="ten")
    expect(error_at(page, "start_at")).to_contain_text("Enter a date and a time")
    expect(error_at(page, "end_at")).to_contain_text("no such time")
    expect(error_at(page, "max_runs")).to_contain_text("whole number")
    expect(error_at(page, "every")).to_contain_text("“Or every” must be")
    save(page, every="1 week", start_at="2 Jan 2090, 9:00", end_at="2090-01-01 09:00", max_runs="")
    expect(error_at(page, "end_at")).to_contain_text("“End” is before “Start”")
    assert not Schedule.objects.exists()

    page.get_by_label("Search the zones").fill("new york")
    page.locator(".field-end_at .bgt-calendar").fill("2091-01-01T09:00")
    expect(page.locator("#id_timezone option")).to_have_text(["America/New_York"])
    expect(page.locator(".field-end_at")).to_contain_text("America/New_York")
    save(page)
    schedule = Schedule.objects.get()
    assert (schedule.every, schedule.end_at.year) == (timedelta(weeks=1), 2091)
    assert schedule.next_run_at == datetime(2090, 1, 2, 14, tzinfo=UTC)


def test_a_finished_one_off_runs_again_only_for_a_new_time(page, visit):
    schedule = make(at=clock.now() - timedelta(hours=1), timezone="Asia/Tokyo")
    run_tasks()
    visit(schedule)

    page.select_option("#id_timezone", "America/Lima")
    save(page, start_at="2020-01-01 00:00")
    assert (fresh(schedule).status, schedule.timezone) == ("finished", "America/Lima")

    save(page, at="2090-01-01 09:00")
    assert fresh(schedule).next_run_at == datetime(2090, 1, 1, 14, tzinfo=UTC)


def test_a_one_off_in_the_past_is_saved_or_enabled_only_after_a_question(page, visit):
    visit("add/")
    page.select_option("#id_task_name", echo.name)
    expect(page.get_by_label("Run it at once")).to_be_hidden()
    save(page, name="s", at="2020-01-31 09:00")
    expect(error_at(page, "at")).to_contain_text("This time has passed")
    assert not Schedule.objects.exists()
    page.get_by_label("Run it at once").check()
    save(page)
    schedule = Schedule.objects.get()
    assert schedule.is_due

    page.get_by_role("button", name="Disable").click()
    page.get_by_role("button", name="Enable").click()
    expect(page.get_by_text("has passed, so enabling it runs it at once")).to_be_visible()
    page.get_by_role("link", name="No, take me back").click()
    expect(page.get_by_text("The schedule is off.")).to_be_visible()

    visit()
    page.check("#action-toggle")
    page.select_option("[name=action]", "enable")
    page.click("[name=index]")
    page.get_by_role("button", name="Enable and run at once").click()
    expect(page.get_by_text("Enabled: 1 of 1.")).to_be_visible()
    assert fresh(schedule).is_due


def test_run_now_asks_about_edits_and_a_double_click_is_one_run(page, visit):
    visit(make())
    questions = []
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    run_now = page.get_by_role("button", name="Run now")

    page.fill("#id_every", "2h")
    run_now.click()
    assert "not saved" in questions.pop()
    save(page)
    assert (Schedule.objects.get().every, Task.objects.count()) == (timedelta(hours=2), 0)

    run_now.dblclick(delay=30)
    expect(page.get_by_text("Enqueued a run")).to_have_count(1)
    assert (Task.objects.count(), questions) == (1, [])


def test_a_button_pressed_after_the_session_expired_leads_to_a_login_and_back(page, visit):
    visit(make())
    address = page.url
    page.context.clear_cookies(name="sessionid")

    page.get_by_role("button", name="Run now").click()
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill("password")
    page.get_by_role("button", name="Log in").click()

    expect(page.get_by_text("nothing was changed")).to_be_visible()
    assert (page.url, Task.objects.count()) == (address, 0)


def test_two_tabs_keep_each_others_edits_and_report_a_conflict(page, visit):
    schedule = make(args=[1])
    with page.context.new_page() as other:
        visit(schedule)
        visit(schedule, other)
        save(other, every="2h", args="[2]")
        save(page, max_runs="5")
        assert (fresh(schedule).every.seconds, schedule.args, schedule.max_runs) == (7200, [2], 5)

        save(other, every="3h")
    save(page, every="4h")
    expect(error_at(page, "every")).to_contain_text("someone has changed this to “3 hours”")
    assert fresh(schedule).every == timedelta(hours=3)
    save(page)
    assert (fresh(schedule).every, schedule.max_runs) == (timedelta(hours=4), 5)


def test_the_preview_counts_the_runs_used_and_each_time_names_its_zone(page, visit):
    schedule = fire(make(cron="0 9 * * *", timezone="Asia/Tokyo", max_runs=2))
    runs = page.locator("#bgt-next-runs li")
    visit(schedule)
    expect(page.get_by_text("(last:")).to_contain_text("JST")

    page.fill("#id_max_runs", "4")
    expect(runs).to_contain_text(["09:00:00 JST"] * 3)
    expect(runs).to_have_count(3)
    page.fill("#id_max_runs", "1")
    expect(runs).to_contain_text(["used up"])
    schedule.disable()
    page.fill("#id_max_runs", "")
    expect(runs).to_contain_text(["The schedule is off."])

    Schedule.rows.update(declaration="from code", start_at=PAST)
    visit(schedule)
    expect(page.locator(".field-start")).to_contain_text("31 Jan 2020, 18:00:00 JST")


def test_deleting_says_what_becomes_of_queued_runs(page, visit):
    schedule = make()
    schedule.run_now().cancel()
    runs = [schedule.run_now(), schedule.run_now()]
    notice = page.get_by_text("2 runs are already queued, and will still go ahead.")

    visit(f"{schedule.pk}/delete/")
    expect(notice).to_be_visible()
    visit()
    page.check("#action-toggle")
    page.select_option("[name=action]", "delete_selected")
    page.click("[name=index]")
    expect(notice).to_be_visible()
    page.click("#content [type=submit]")
    expect(page.get_by_text("Successfully deleted")).to_be_visible()

    run_tasks()
    assert [fresh(task).status for task in runs] == ["succeeded"] * 2


def test_the_list_shows_a_name_clash_and_every_column_at_1280_px(page, visit, manage):
    name = "example_project.library.tasks.cleanup.delete_old_data"
    schedule = make(name, cron="*/15 9-17 1-7 * MON-FRI", timezone="America/Argentina/Cordoba")
    declared = {"SCHEDULES": {name: {"task_name": echo.name, "every": 60}}}
    manage("run_bgtasks", "--burst", bgtasks=declared)
    page.set_viewport_size({"width": 1280, "height": 800})

    visit()
    expect(page.get_by_text("The code also declares a schedule")).to_be_visible()
    assert page.locator(".results").evaluate("list => list.scrollWidth <= list.clientWidth")
    visit(schedule)
    expect(page.get_by_text("The code also declares a schedule")).to_be_visible()
    expect(page.locator("#id_cron")).to_have_value("*/15 9-17 1-7 * MON-FRI")
