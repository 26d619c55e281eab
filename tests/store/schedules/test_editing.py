from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ValidationError
from django.db.models import F
from django.template import Context, Template
from django.utils import timezone

from django_bgtasks.db import clock
from django_bgtasks.models import Schedule, Task
from tests.store.schedules.making import fire, fresh, make, make_due
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo, mark

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)
LATER = datetime(2090, 6, 1, tzinfo=UTC)
BAD = [
    ({"cron": "0 0 30 2 *"}, "cron", "never comes"),
    ({"cron": None}, "cron", "Say when it runs"),
    ({"every": 60}, "every", "only one of"),
    ({"cron": None, "every": 0}, "every", "at least"),
    ({"cron": None, "every": "1:30"}, "every", "5m"),
    ({"cron": None, "at": "tomorrow"}, "at", "ISO 8601"),
    ({"cron": None, "at": LATER, "end_at": LATER - HOUR}, "at", "never run"),
    ({"start_at": LATER, "end_at": LATER - HOUR}, "end_at", "before start_at"),
    ({"timezone": "Berlin"}, "timezone", "Did you mean 'Europe/Berlin'"),
    ({"timezone": "../etc/passwd"}, "timezone", "not a known time zone"),
    ({"max_runs": 0}, "max_runs", "whole number"),
    ({"name": " "}, "name", "not empty"),
    ({"task_name": echo.name + "o"}, "task_name", "Did you mean"),
    ({"args": [1, 2]}, "args", "too many positional"),
    ({"args": "ab"}, "args", "must be a list"),
    ({"args": [object()]}, "args", "cannot be stored"),
    ({"kwargs": {"valeu": 1}}, "kwargs", "valeu"),
    ({"options": {"priorty": 1}}, "options", "Did you mean 'priority'"),
    ({"options": {"unique": "{nope}"}}, "options", "no parameter"),
    ({"options": {"expires": LATER}}, "options", "must be a duration"),
    ({"status": "finished"}, "status", '"on" or "off"'),
]


def changed(schedule, fields):
    for name, value in fields.items():
        setattr(schedule, name, value)
    return schedule


def unsaved(fields):
    return Schedule(**{"name": "new", "task_name": echo.name, "cron": "@daily", **fields})


WAYS_IN = {
    "create": lambda s, bad: unsaved(bad).save(),
    "bulk_create": lambda s, bad: Schedule.objects.bulk_create([unsaved({}), unsaved(bad)]),
    "save": lambda s, bad: changed(s, bad).save(),
    "update": lambda s, bad: Schedule.objects.update(**bad),
    "bulk_update": lambda s, bad: Schedule.objects.bulk_update([changed(s, bad)], list(bad)),
    "update_or_create": lambda s, bad: Schedule.objects.update_or_create(bad, name=s.name),
    "clean": lambda s, bad: changed(s, bad).clean(),
}


@pytest.mark.once
@pytest.mark.parametrize(("bad", "field", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_schedule_is_refused_on_every_way_in(bad, field, cause):
    schedule = make(cron="@daily")
    before = list(Schedule.objects.values())

    for way, write in WAYS_IN.items():
        with pytest.raises(ValidationError) as refusal:
            write(fresh(schedule), bad)

        assert cause in refusal.value.message_dict[field][0], way
        assert list(Schedule.objects.values()) == before, way


def test_input_is_stored_in_one_form():
    schedule = fresh(
        Schedule.objects.create(
            name=" report ",
            task_name=echo,
            cron=" 0  9 * * mon ",
            every="",
            timezone=" america/new york",
            start_at="2090-06-01t02:00+02:00",
            options={"priority": "high", "expires": HOUR},
        )
    )

    assert (schedule.name, schedule.task_name) == ("report", echo.name)
    assert (schedule.cron, schedule.timezone) == ("0 9 * * mon", "America/New_York")
    assert (schedule.start_at, schedule.options) == (LATER, {"priority": 50, "expires": 3600})
    assert schedule.describe() == "At 09:00 on Monday (America/New_York)"


def test_the_zone_is_the_projects_by_default(settings):
    settings.TIME_ZONE = "Asia/Tokyo"

    schedule = make(cron="0 0 1 * * *")

    assert schedule.next_run_at.astimezone(ZoneInfo("Asia/Tokyo")).strftime("%T") == "01:00:00"


def test_arguments_come_back_as_they_went_in():
    value = {"note": Note.objects.create(text="a"), "price": Decimal("1.10"), 3: ("\0", b"x")}

    schedule = fire(make(kwargs={"value": value}))

    assert schedule.kwargs == schedule.tasks.get().kwargs == {"value": value}


def test_lists_and_dicts_can_be_changed_in_place():
    schedule = Schedule.objects.get(pk=make(task=mark, args=["a"]).pk)

    schedule.args[0] = "b"
    schedule.kwargs["seconds"] = 1
    schedule.options["priority"] = 7
    schedule.save()

    task = fire(schedule).tasks.get()
    assert (task.args, task.kwargs, task.priority) == (("b",), {"seconds": 1}, 7)


def test_a_stale_save_overwrites_nothing():
    stale = make(args=[1], max_runs=2)
    assert stale.args == [1]
    Schedule.objects.update(args=[2])
    for _ in range(2):
        fire(Schedule.objects.get())
        Task.objects.all().cancel()

    stale.overlap = True
    stale.save()

    assert (stale.status, stale.run_count, stale.next_run_at) == ("finished", 2, None)
    assert (stale.args, stale.overlap) == ([2], True)


def test_a_stale_save_does_not_bring_a_deleted_schedule_back():
    stale = make()
    Schedule.objects.all().delete()

    with pytest.raises(ValidationError, match="has been deleted"):
        stale.save()


def test_update_fields_saves_only_those():
    schedule = changed(make(), {"max_runs": 3, "args": [1]})

    schedule.save(update_fields=["args"])

    assert schedule.max_runs == 3
    assert (fresh(schedule).max_runs, schedule.args) == (None, [1])


def test_only_a_new_rule_moves_the_next_run():
    schedule = make()
    missed = make_due(schedule, 60)

    Schedule.objects.update(args=[1], every="1h", end_at=LATER, name="renamed")
    assert fresh(schedule).next_run_at == missed

    Schedule.objects.update(every=7200)
    assert fresh(schedule).next_run_at > missed + 2 * HOUR


def test_more_runs_or_a_later_end_switch_a_schedule_on_again():
    used_up, over = fire(make("a", max_runs=1)), make("b", end_at=timezone.now() - HOUR)
    assert (used_up.status, over.status) == ("finished", "expired")
    assert not used_up.enable()

    Schedule.objects.update(max_runs=F("max_runs") + 1, end_at=LATER)

    assert list(Schedule.objects.order_by("name").values_list("status", "max_runs")) == [
        ("on", 2),
        ("on", None),
    ]
    assert not Schedule.objects.filter(next_run_at=None)


def test_nothing_is_made_up_for_the_time_that_a_schedule_was_off():
    schedule = make()
    make_due(schedule, 7200)

    assert (schedule.disable(), schedule.disable()) == (True, False)
    assert (schedule.status, schedule.next_run_at) == ("off", None)
    assert (async_to_sync(schedule.aenable)(), schedule.enable()) == (True, False)
    assert schedule.next_run_at > clock.now()


def test_run_now_adds_a_run_that_does_not_count():
    schedule = make(args=[7], max_runs=1, status="off")

    task = schedule.run_now()

    assert (task.args, task.status, task.schedule) == ((7,), "ready", schedule)
    assert (schedule.run_count, schedule.status) == (0, "off")


def test_the_next_runs_stop_at_the_end_or_the_last_run():
    hours = [LATER + count * HOUR for count in range(5)]

    assert make("a", start_at=LATER).next_runs() == hours
    assert make("b", cron="@hourly", start_at=LATER, end_at=hours[2]).next_runs() == hours[:3]
    assert make("c", start_at=LATER, max_runs=2).next_runs() == hours[:2]
    assert make("d", at=LATER).next_runs() == hours[:1]


def test_a_start_of_now_is_the_first_run():
    now = clock.now()

    assert make(start_at=now).next_run_at == now


def test_a_template_cannot_switch_or_run_a_schedule():
    schedule = make()

    source = "{{ s.disable }}{{ s.run_now }}{{ s.save }}{{ all.disable }}{{ all.run_now }}"
    Template(source).render(Context({"s": schedule, "all": Schedule.objects.all()}))

    assert (fresh(schedule).status, Task.objects.count()) == ("on", 0)
    assert not hasattr(Schedule.objects, "disable")


def test_a_finished_one_off_runs_again_only_for_a_new_time():
    at = clock.now() - HOUR
    schedule = fire(make(at=at))

    for edit in ({"timezone": "Asia/Tokyo"}, {"start_at": at - HOUR}, {"args": [1]}):
        Schedule.objects.update(**edit)
        assert (fresh(schedule).status, schedule.next_run_at) == ("finished", None), edit

    Schedule.objects.update(at=LATER + HOUR)
    assert (fresh(schedule).status, schedule.next_run_at) == ("on", LATER + HOUR)


@pytest.mark.once
def test_an_interval_is_read_as_people_write_it():
    hours = {"1 week": 168, " 2  Weeks ": 336, "1w 1d": 192, "Day": 24, "1 day and 2 hours": 26}

    assert {text: make(text, every=text).every / HOUR for text in hours} == hours
    with pytest.raises(ValidationError, match="Use a cron rule"):
        make(every="1 month")
