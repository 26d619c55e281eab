"""A schedule that stands for one of Celery's ticks exactly when Celery says that it is due."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.schedules import crontab, schedule

from django_bgtasks.celery.beat.times import fields_for
from django_bgtasks.scheduling import timetable
from django_bgtasks.scheduling.timetable import Timetable

pytestmark = pytest.mark.once

# Each zone, with the times in UTC at which its clocks change: by an hour, by half, at midnight.
CHANGES = {
    "UTC": ["2028-02-29 00:00", "2027-12-31 23:00"],
    "Europe/Berlin": ["2027-03-28 01:00", "2027-10-31 01:00"],
    "America/New_York": ["2027-03-14 07:00", "2027-11-07 06:00"],
    "Australia/Lord_Howe": ["2027-04-03 15:00", "2027-10-02 15:30"],
    "America/Havana": ["2027-03-14 05:00", "2027-11-07 05:00"],
    "America/Santiago": ["2027-04-04 03:00", "2027-09-05 04:00"],
    "Asia/Kathmandu": ["2027-06-30 18:15"],
}


def celery_app(zone):
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.timezone = zone
    return app


def timetable_for(when):
    fields = timetable.clean({"name": "entry", "task_name": "task", **fields_for(when)})
    return Timetable(fields["cron"], fields["every"], None, fields["timezone"], None, None)


def celerys_next(when, last_run):
    when.app.now = lambda: last_run.astimezone(when.app.timezone)
    return last_run + when.remaining_estimate(when.app.now())


def before_a_change(rng, zone):
    change = datetime.fromisoformat(rng.choice(CHANGES[zone])).replace(tzinfo=UTC)
    return change - timedelta(seconds=rng.uniform(1, rng.choice([3600, 4 * 3600, 3 * 86400])))


def some_field(rng, low, high):
    a, b = rng.randint(low, high), rng.randint(low, high)
    step = rng.randint(1, high)
    some = rng.choices(range(low, high + 1), k=rng.randint(1, 6))
    return rng.choice(["*", "*", a, f"{a}-{b}", f"*/{step}", f"{a}-{b}/{step}", some])


def assert_same_ticks(when, start):
    ours, last_run = timetable_for(when), start
    for _ in range(8):
        expected = celerys_next(when, last_run)
        assert ours.next_after(last_run) == expected, (when, ours, last_run)
        last_run = expected


@pytest.mark.parametrize("zone", CHANGES)
def test_a_crontab_ticks_at_celerys_times(zone):
    rng, app = random.Random(zone), celery_app(zone)
    for _ in range(150):
        days = {
            "day_of_week": some_field(rng, 0, 6),
            "day_of_month": some_field(rng, 1, 29),
            "month_of_year": some_field(rng, 1, 12),
        }
        hour = some_field(rng, 0, rng.choice([3, 23]))
        when = crontab(some_field(rng, 0, 59), hour, **rng.choice([days, {}]), app=app)

        assert_same_ticks(when, before_a_change(rng, zone))


@pytest.mark.parametrize("relative", [True, False])
@pytest.mark.parametrize("zone", CHANGES)
def test_an_interval_ticks_at_celerys_times(zone, relative):
    rng, app = random.Random(zone), celery_app(zone)
    for _ in range(150):
        seconds = rng.choice([1, 1.5, 2, 7, 15, 23]) * rng.choice([1, 60, 3600, 86400])

        assert_same_ticks(schedule(seconds, relative, app=app), before_a_change(rng, zone))


def test_both_day_fields_must_match():
    when = crontab(0, 9, day_of_week="mon", day_of_month="1-7", app=celery_app("Asia/Tokyo"))
    times = timetable_for(when)

    tick = times.next_after(datetime(2027, 1, 5, tzinfo=UTC))

    assert tick == datetime(2027, 2, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo"))
    assert "only when both the date and the day of the week match" in times.describe()


def test_a_start_in_a_repeated_hour_does_not_tick_over_and_over():
    times = timetable_for(crontab("*/15", app=celery_app("Europe/Berlin")))

    tick = times.next_after(datetime(2027, 10, 31, 1, 10, tzinfo=UTC))

    assert tick == datetime(2027, 10, 31, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("celery 0 9 * *", "five numeric fields"),
        ("celery relative 0", "five numeric fields"),
        ("celery 0 25 * * *", "as its hour"),
        ("celery 0 0 30 2 1", "never comes"),
    ],
)
def test_a_bad_rule_is_refused(rule, cause):
    with pytest.raises(ValueError, match=cause):
        timetable.clean_field("cron", rule)


def test_a_rule_is_read_however_it_is_typed():
    assert timetable.clean_field("cron", " Celery  0 9 1-7 * 1 ") == "celery 0 9 1-7 * 1"
