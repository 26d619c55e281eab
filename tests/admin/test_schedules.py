from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User

from django_bgtasks import background_task
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.models import Schedule, Task
from tests.store.schedules.making import fresh, make
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db

LIST = "/admin/django_bgtasks/schedule/"


@pytest.fixture
def report():
    @background_task(name="report")
    def report(day: date, password: str = "", price: Decimal | None = None, copies: int = 1): ...

    return report


def form_of(client, schedule):
    """What a browser would send back, untouched."""
    form = client.get(f"{LIST}{schedule.pk}/change/").context["adminform"].form
    return {field.name: field.value() for field in form if field.value() not in (None, False)}


def save(client, schedule=None, **fields):
    """Submit the form, and return its errors."""
    start = form_of(client, schedule) if schedule else {"name": "s", "task_name": echo.name}
    url = f"{LIST}{schedule.pk}/change/" if schedule else f"{LIST}add/"
    response = client.post(url, start | fields)
    return {} if response.status_code == 302 else response.context["adminform"].form.errors


def act(client, action, *schedules):
    data = {"action": action, "_selected_action": [each.pk for each in schedules]}
    return [str(each) for each in client.post(LIST, data, follow=True).context["messages"]]


def test_the_form_converts_arguments_and_reads_times_in_the_schedules_zone(admin_client, report):
    errors = save(
        admin_client,
        task_name="report",
        args='["2030-01-31"]',
        kwargs='{"price": 1.10}',
        options='{"expires": "5m"}',
        every="1h 30m",
        timezone="Asia/Tokyo",
        start_at="2090-01-01T09:00",
    )

    schedule = Schedule.objects.get()
    assert (errors, schedule.args) == ({}, [date(2030, 1, 31)])
    assert (str(schedule.kwargs["price"]), schedule.options) == ("1.10", {"expires": 300})
    assert schedule.next_run_at == datetime(2090, 1, 1, tzinfo=UTC)


@pytest.mark.once
@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"cron": "0 0 30 2 *"}, "cron", "never comes"),
        ({"cron": ""}, "cron", "Say when"),
        ({"cron": "", "every": "often"}, "every", "5m"),
        ({"cron": "", "at": "soon"}, "at", "a date and a time"),
        ({"end_at": "2030-02-31 00:00"}, "end_at", "range"),
        ({"start_at": "2030-10-27T02:30", "timezone": "Europe/Berlin"}, "start_at", "twice"),
        ({"timezone": "Mars"}, "timezone", "not a known"),
        ({"task_name": "os.system"}, "task_name", "No task is called"),
        ({"task_name": "report"}, "args", "missing a required argument"),
        ({"task_name": "report", "args": '["monday"]'}, "args", "'day'"),
        ({"kwargs": '{"valeu": 1}'}, "kwargs", "Did you mean 'value'"),
        ({"args": "[1,"}, "args", "cannot be read"),
        ({"args": "\0"}, "args", "Null"),
        ({"options": "[]"}, "options", "object"),
        ({"options": '{"priority": 999}'}, "options", "-100 to 100"),
        ({"max_runs": "0"}, "max_runs", "whole number"),
    ],
)
def test_each_mistake_gets_one_message_at_its_field(admin_client, report, fields, field, cause):
    errors = save(admin_client, **{"cron": "@daily"} | fields)

    assert list(errors) == [field]
    assert cause in errors[field][0]
    assert not Schedule.objects.exists()


def test_a_name_that_is_taken_gets_one_message(admin_client):
    make("taken")

    errors = save(admin_client, name=" taken ", cron="@daily")

    assert list(errors) == ["name"]
    assert "already exists" in errors["name"][0]
    assert Schedule.objects.count() == 1


@pytest.mark.parametrize("use_tz", [True, False])
def test_saving_an_untouched_form_changes_nothing(admin_client, report, settings, use_tz):
    settings.USE_TZ = use_tz
    schedule = make(
        task=report,
        args=[date(2030, 1, 1), "hunter2"],
        options={"priority": 5},
        every=90.5,
        timezone="Europe/Berlin",
        start_at="2090-10-29 02:30:00.123456+01:00",
    )
    before = Schedule.objects.values().get()

    assert save(admin_client, schedule) == {}
    assert Schedule.objects.values().get() == before


def test_a_secret_is_never_shown_and_survives_an_edit(admin_client, report):
    schedule = make(task=report, args=[date(2030, 1, 1), "hunter2"])
    assert "hunter2" not in admin_client.get(f"{LIST}{schedule.pk}/change/").text
    assert admin_client.get(f"{LIST}?payload__contains=hunter").status_code == 400

    assert save(admin_client, schedule, kwargs='{"price": "2.50"}') == {}
    assert fresh(schedule).args == [date(2030, 1, 1), "hunter2"]
    assert schedule.kwargs == {"price": Decimal("2.50")}

    errors = save(admin_client, schedule, task_name=echo.name, args=f'["{MASK}"]', kwargs="")
    assert "hidden value" in errors["args"][0]


def test_a_viewer_sees_no_secret_and_can_do_nothing(client, report):
    schedule = make("<b>x</b>", report, args=[date(2030, 1, 1), "hunter2"], cron="0 9 * * 1-5")
    viewer = User.objects.create(username="viewer", is_staff=True)
    viewer.user_permissions.add(Permission.objects.get(codename="view_schedule"))
    client.force_login(viewer)

    page = client.get(f"{LIST}{schedule.pk}/change/").text

    assert "At 09:00 on Monday through Friday" in page
    assert MASK in page
    assert not any(text in page for text in ("hunter2", "<b>x</b>", "Run now"))
    for url in (f"{LIST}{schedule.pk}/act/", f"{LIST}preview/", f"{LIST}{schedule.pk}/change/"):
        assert client.post(url, {"action": "run_now"}).status_code == 403
    client.post(LIST, {"action": "run_now", "_selected_action": [schedule.pk]})
    assert not Task.objects.exists()


def test_actions_are_logged_and_a_broken_schedule_holds_up_no_other(admin_client):
    both = sound, broken = make("sound"), make("broken")
    Schedule.rows.filter(pk=broken.pk).update(task_name="removed")

    assert act(admin_client, "disable", *both) == ["Disabled: 2 of 2."]
    for action, done in [("enable", "Enabled"), ("run_now", "Enqueued a run")]:
        refusal, count = act(admin_client, action, *both)
        assert refusal.startswith("broken: No task is called 'removed'")
        assert count == f"{done}: 1 of 2."

    assert (fresh(sound).status, fresh(broken).status, sound.tasks.count()) == ("on", "off", 1)
    logged = LogEntry.objects.filter(object_id=sound.pk).order_by("pk")
    assert [entry.change_message for entry in logged] == ["Disabled.", "Enabled.", "Run now."]


def test_a_declared_schedule_can_only_be_switched(admin_client):
    url = f"{LIST}{make().pk}"
    Schedule.rows.update(declaration="from code")

    assert "declared in code" in admin_client.get(f"{url}/change/").text
    assert admin_client.post(f"{url}/change/").status_code == 403
    assert admin_client.post(f"{url}/delete/", {"post": "yes"}).status_code == 403
    admin_client.post(f"{url}/act/", {"action": "disable"})
    assert Schedule.objects.get().status == "off"

    Schedule.rows.update(is_dormant=True)
    admin_client.post(f"{url}/delete/", {"post": "yes"})
    assert not Schedule.objects.exists()


def test_the_list_takes_no_query_for_each_row(admin_client, django_assert_max_num_queries):
    for number in range(30):
        make(f"s{number}", cron="@hourly")

    with django_assert_max_num_queries(8):
        assert admin_client.get(f"{LIST}?status__exact=on&q=s").text.count("schedule_id=") == 30


@pytest.mark.once
def test_an_operator_makes_previews_runs_and_disables_a_schedule(page, live_server, admin_client):
    cookie = admin_client.cookies["sessionid"]
    page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": live_server.url}])
    page.goto(f"{live_server.url}{LIST}add/")
    preview = page.locator("#bgt-next-runs")

    page.fill("#id_name", "Morning report")
    page.select_option("#id_task_name", echo.name)
    page.fill("#id_cron", "0 9 31 2 *")
    preview.get_by_text("never comes").wait_for()
    page.select_option("#id_timezone", "Asia/Tokyo")
    page.fill("#id_cron", "0 9 * * mon-fri")
    preview.get_by_text("At 09:00 on Monday through Friday (Asia/Tokyo)").wait_for()
    assert preview.get_by_text("09:00:00 JST").count() == 5

    page.click("[name=_continue]")
    page.get_by_role("button", name="Run now").click()
    page.get_by_role("button", name="Disable").click()
    preview.get_by_text("No run is coming.").wait_for()
    page.get_by_text("See its runs").click()

    page.locator(f"a[href*='/task/{Task.objects.get().pk}/']").first.wait_for()
    assert Schedule.objects.get().status == "off"
