from datetime import UTC, datetime, timedelta

import pytest
from django.utils import translation

from django_bgtasks import background_task
from django_bgtasks.db import clock
from django_bgtasks.models import Schedule, Task
from django_bgtasks.store.schedules import editing, ticks
from django_bgtasks.testing import run_tasks
from tests.store.schedules.making import fire, fresh, make, make_due
from tests.testapp.tasks.basics import echo, strict

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


@pytest.fixture
def set_clock(monkeypatch):
    def set_clock(text):
        monkeypatch.setattr(clock, "now", lambda: datetime.fromisoformat(text).astimezone(UTC))

    return set_clock


def test_a_tick_enqueues_the_call_with_its_options_once():
    schedule = make(args=[7], options={"queue_name": "Mail", "title": "Seven", "expires": 60})
    assert ticks.fire_due() == 0
    due = make_due(schedule)

    assert (ticks.fire_due(), ticks.fire_due()) == (1, 0)

    task = schedule.tasks.get()
    assert (task.name, task.args, task.queue_name, task.title) == (echo.name, (7,), "mail", "Seven")
    assert task.expires_at - task.created_at == timedelta(seconds=60)
    assert (fresh(schedule).run_count, schedule.next_run_at) == (1, due + HOUR)


def test_six_hours_of_downtime_give_one_run(set_clock):
    set_clock("2030-01-01 06:00:30Z")
    by_cron, by_interval = make("a", cron="* * * * *"), make("b", every=60, overlap=True)

    set_clock("2030-01-01 12:00:10Z")
    assert (ticks.fire_due(), ticks.fire_due(), Task.objects.count()) == (2, 0, 2)

    assert fresh(by_cron).next_run_at.strftime("%T") == "12:01:00"
    assert fresh(by_interval).next_run_at.strftime("%T") == "12:00:30"


def test_a_tick_that_falls_between_two_workers_runs_once(set_clock):
    set_clock("2030-01-01 11:59:55Z")
    schedule = make(cron="0 12 * * *")
    assert ticks.fire_due() == 0

    set_clock("2030-01-01 12:00:20Z")

    assert (ticks.fire_due(), ticks.fire_due(), schedule.tasks.count()) == (1, 0, 1)


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_repeated_hour_is_told_apart(set_clock, settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Europe/Berlin"
    set_clock("2030-10-27 02:00+02:00")
    hourly, daily = make("a", cron="30 * * * *", overlap=True), make("b", cron="30 2 * * *")

    for time, due in [("02:30+02:00", 2), ("02:29+01:00", 0), ("02:30+01:00", 1)]:
        set_clock(f"2030-10-27 {time}")
        assert (ticks.fire_due(), ticks.fire_due()) == (due, 0)
        fresh(hourly).save()

    assert (hourly.tasks.count(), daily.tasks.count()) == (2, 1)


def test_a_tick_is_skipped_visibly_while_the_last_run_is_unfinished(caplog):
    schedule = fire(fire(fire(make(max_runs=2))))

    assert (schedule.run_count, schedule.skip_count, schedule.tasks.count()) == (1, 2, 1)
    assert caplog.text.count("skips a tick") == 1

    run_tasks()
    assert (fire(schedule).run_count, schedule.status) == (2, "finished")


def test_runs_may_overlap_when_asked():
    assert fire(fire(make(overlap=True))).tasks.count() == 2


def test_a_failed_run_does_not_block_the_next():
    schedule = fire(make(task=strict, args=["error"]))
    run_tasks()

    assert [task.status for task in fire(schedule).tasks.order_by("pk")] == ["failed", "ready"]


def test_a_one_off_runs_once_even_late_and_again_for_a_new_time():
    schedule = make(at=clock.now() - HOUR)

    assert (ticks.fire_due(), ticks.fire_due(), fresh(schedule).status) == (1, 0, "finished")
    schedule.disable()
    schedule.enable()
    Schedule.objects.update(args=[1])
    assert (ticks.fire_due(), fresh(schedule).status) == (0, "finished")

    Schedule.objects.update(at=clock.now() - HOUR / 2)
    assert (ticks.fire_due(), schedule.tasks.count()) == (1, 2)


@pytest.mark.parametrize(("now", "runs"), [("12:00:01", 1), ("15:00:00", 0)])
def test_the_last_tick_runs_on_time_but_is_not_made_up_after_the_end(set_clock, now, runs):
    set_clock("2030-01-01 11:30Z")
    schedule = make(cron="@hourly", end_at="2030-01-01 12:00Z")

    set_clock(f"2030-01-01 {now}Z")
    ticks.fire_due()

    assert (fresh(schedule).status, schedule.tasks.count()) == ("expired", runs)


def test_a_tick_and_its_task_are_undone_together(monkeypatch):
    schedule = make()
    due = make_due(schedule)

    def die(*args):
        raise SystemExit

    monkeypatch.setattr(editing, "write", die)
    with pytest.raises(SystemExit):
        ticks.fire_due()

    assert (Task.objects.count(), fresh(schedule).next_run_at) == (0, due)


@pytest.mark.parametrize("damage", [{"cron": "nonsense"}, {"timezone": "Mars/Base"}, {"call": "{"}])
def test_a_broken_schedule_is_set_aside_and_stops_no_other(damage, caplog):
    *_, broken, _ = all_four = [make(name, cron="@daily") for name in "abcd"]
    for each in all_four:
        make_due(each)
    Schedule.rows.filter(pk=broken.pk).update(**damage)

    assert (ticks.fire_due(), ticks.fire_due()) == (4, 0)

    assert sorted(Task.objects.values_list("schedule__name", flat=True)) == ["a", "b", "d"]
    assert list(Schedule.objects.exclude(problem=None)) == [broken]
    assert "set aside" in caplog.text
    assert fresh(broken).describe()

    Schedule.objects.filter(pk=broken.pk).update(cron="@hourly", timezone="UTC")
    assert fire(broken).problem is None
    assert broken.tasks.count() == 1


def test_a_tasks_limits_and_uniqueness_hold_for_its_ticks():
    @background_task(concurrency=1, limit_key="{account}", unique=True)
    def sync_account(account): ...

    waiting = sync_account.enqueue(1)

    twin, other = (fire(make(str(n), sync_account, args=[n])) for n in (1, 2))

    assert twin.last_task_id == waiting.pk
    assert other.tasks.get().limit_key == f"{sync_account.name} 2"


def test_runs_keep_what_was_captured_when_the_schedule_was_made(settings):
    settings.BGTASKS = {"MIDDLEWARE": ["django_bgtasks.middleware.LocaleMiddleware"]}

    @background_task
    def language(unused=None):
        return translation.get_language()

    with translation.override("de"):
        schedule = make(task=language)
    Schedule.objects.update(args=[1])
    fire(schedule)
    run_tasks()

    assert schedule.tasks.get().result == "de"


def test_many_schedules_fire_with_few_queries(django_assert_max_num_queries):
    due = clock.now() - HOUR
    Schedule.objects.bulk_create(
        Schedule(name=f"s{n}", task_name=echo.name, args=[n], every=7200 + n, next_run_at=due)
        for n in range(editing.BATCH + 20)
    )

    with django_assert_max_num_queries(50):
        assert (ticks.fire_due(), ticks.fire_due()) == (editing.BATCH, 20)

    for task in Task.objects.select_related("schedule"):
        assert (f"s{task.args[0]}", task.pk) == (task.schedule.name, task.schedule.last_task_id)
