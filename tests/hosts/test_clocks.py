"""The queue follows a clock that a test moves with the real time-machine or freezegun."""

import datetime as dt
from functools import partial

import freezegun
import pytest
import time_machine
from django.utils import timezone

from django_bgtasks import background_task, enqueue_many
from django_bgtasks.models import Schedule, Task
from django_bgtasks.testing import run_tasks
from tests.hosts.clocks.tasks import charge, ping, remind
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db

PAST = dt.datetime(2001, 2, 3, 2, 30, 0, 123_789, dt.UTC)
FUTURE = dt.datetime(2061, 2, 3, 2, 30, 0, 456_123, dt.UTC)
MINUTE, HOUR = dt.timedelta(minutes=1), dt.timedelta(hours=1)
FROZEN = {
    "time-machine": partial(time_machine.travel, tick=False),
    "freezegun": freezegun.freeze_time,
}
TICKING = {
    "time-machine ticking": time_machine.travel,
    "freezegun ticking": partial(freezegun.freeze_time, tick=True),
}
frozen = pytest.mark.parametrize("travel", FROZEN.values(), ids=FROZEN)
any_clock = pytest.mark.parametrize("travel", (FROZEN | TICKING).values(), ids=FROZEN | TICKING)


def run_at(clock, moment):
    clock.move_to(moment)
    return run_tasks()


@any_clock
@pytest.mark.parametrize("start", [PAST, FUTURE], ids=["past", "future"])
def test_delays_retries_expiry_and_rates_follow_the_clock(travel, start):
    with travel(start) as clock:
        echo.using(run_after=HOUR).enqueue("late")
        expiring = echo.using(run_after=2 * HOUR, expires=3 * HOUR).enqueue("never")
        charge.enqueue()
        enqueue_many([ping.prepare()] * 3)

        assert run_tasks() == 3
        assert run_at(clock, start + 9 * MINUTE) == 0
        assert run_at(clock, start + 15 * MINUTE) == 1
        assert run_at(clock, start + 59 * MINUTE) == 0
        assert run_at(clock, start + 61 * MINUTE) == 2
        assert run_at(clock, start + 4 * HOUR) == 0

    expiring.refresh_from_db()
    assert expiring.status == "cancelled"


@frozen
@pytest.mark.parametrize("start", [PAST, FUTURE], ids=["past", "future"])
def test_rows_have_the_tests_time_to_the_microsecond(travel, start):
    with travel(start) as clock:
        now = timezone.now()
        remind.using(run_after=HOUR).enqueue(now)
        remind.using(run_after=now + HOUR, unique=True).enqueue(now)
        enqueue_many(
            remind.using(run_after=now + HOUR, expires=now + n * HOUR).prepare(now) for n in (2, 3)
        )

        assert run_at(clock, start + HOUR - dt.timedelta.resolution) == 0
        assert run_at(clock, start + HOUR) == 4

    rows = {
        (row.created_at, row.started_at, row.finished_at, row.result) for row in Task.objects.all()
    }
    assert rows == {(start, start + HOUR, start + HOUR, start)}
    assert abs(echo.enqueue(1).created_at - timezone.now()) < MINUTE


@frozen
def test_going_back_blocks_nothing_that_is_due(travel):
    remind.enqueue()
    echo.using(run_after=HOUR).enqueue("not yet")
    with travel(PAST) as clock:
        assert run_tasks() == 1
        for moment in (PAST + 9 * HOUR, PAST):
            clock.move_to(moment)
            enqueue_many([ping.prepare()] * 2)
            assert run_tasks() == 2


@frozen
def test_a_start_that_had_passed_is_waited_for_after_going_back(travel):
    at_the_time = echo.using(run_after=PAST + HOUR)
    at_the_time.enqueue("due")
    with travel(PAST):
        at_the_time.enqueue("not yet")
        assert run_tasks() == 1


@any_clock
def test_schedules_fire_as_the_clock_passes_their_ticks(travel):
    @background_task(cron="0 * * * *")
    def hourly():
        pass

    Schedule.objects.create(name="stored", task_name=ping.name, every=2 * HOUR)
    runs = Task.objects.filter(status="succeeded", name__in=[hourly.name, ping.name])
    with travel(PAST) as clock:
        counts = []
        for minutes in (0, 29, 31, 32, 121, -60, -29):
            run_at(clock, PAST + minutes * MINUTE)
            counts.append(runs.count())

    assert counts == [0, 0, 1, 1, 3, 3, 4]


@frozen
def test_an_eager_task_skips_its_waits_on_a_frozen_clock(travel, settings):
    settings.BGTASKS = {"EAGER": True}
    with travel(PAST):
        task = charge.using(run_after=HOUR).enqueue()
        enqueue_many([ping.prepare()] * 3)

    assert (task.status, task.attempts, task.finished_at) == ("failed", 2, PAST)
    assert not Task.objects.filter(finished_at=None).exists()


@pytest.mark.django_db(transaction=True)
def test_nothing_hangs_as_freezegun_moves_the_monotonic_clock():
    for moment in (FUTURE, PAST):
        with freezegun.freeze_time(moment):
            task = remind.enqueue()
            assert run_tasks() == 1
            assert task.join(timeout=1).status == "succeeded"

    remind.enqueue()
    assert run_tasks() == 1


@pytest.mark.only_on("postgres")
def test_workers_are_still_woken_after_a_frozen_clock(start_worker):
    with freezegun.freeze_time(FUTURE):
        echo.enqueue("frozen").delete()
    start_worker(bgtasks={"IDLE_SLEEP": 600, "MAX_IDLE_SLEEP": 600, "DEAD_AFTER": 600})

    assert [echo.enqueue(n).join(60).result for n in range(3)] == [0, 1, 2]
