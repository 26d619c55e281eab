"""Schedules under real `run_bgtasks` processes."""

import random
import signal
from datetime import timedelta

import pytest
from django.db.models import Sum

from django_bgtasks.db import clock
from django_bgtasks.models import Schedule, Task, WorkerProcess
from tests.store.schedules.making import fresh, make, make_due
from tests.testapp.tasks.basics import echo, mark
from tests.waiting import wait_until


def declaring(**entry):
    return {"SCHEDULES": {"job": {"task_name": mark.name, **entry}}}


def test_five_workers_under_random_kills_fire_each_tick_exactly_once(start_worker):
    step, chance = timedelta(seconds=0.1), random.Random(5)
    start = clock.now()
    for number in range(5):
        make(f"s{number}", every=step, start_at=start, overlap=True)
    ticking = declaring(cron="0 0 1 1 *") | {"DEAD_AFTER": 2}
    workers = [start_worker("--threads", 1, bgtasks=ticking) for _ in range(5)]
    for worker in workers:
        worker.wait_for_log("Worker started")

    for _ in range(3):
        enough = Task.objects.count() + chance.randint(20, 40)
        wait_until(lambda enough=enough: Task.objects.count() >= enough)
        workers.pop(chance.randrange(5)).signal_all(signal.SIGKILL)
        workers.append(start_worker("--threads", 1, bgtasks=ticking))
    assert Schedule.objects.all().disable() == 6

    for schedule in Schedule.objects.exclude(name="job"):
        fired_at = list(schedule.tasks.order_by("pk").values_list("created_at", flat=True))
        assert len(fired_at) == schedule.run_count > 5
        # The nth run cannot come before the nth tick, so no tick has had two.
        assert all(at >= start + n * step for n, at in enumerate(fired_at))


def test_ticks_due_together_are_neither_lost_nor_repeated_by_kills(start_worker):
    workers = [start_worker("--queues", "unserved") for _ in range(3)]
    wait_until(lambda: WorkerProcess.objects.exclude(release_id=None).count() == 3)
    Schedule.objects.bulk_create(
        Schedule(name=f"s{n}", task_name=echo.name, at=clock.now()) for n in range(1500)
    )

    for worker, fired in zip(workers, [1, 600], strict=False):
        wait_until(lambda fired=fired: Task.objects.count() >= fired, interval=0.002)
        worker.signal_all(signal.SIGKILL)
    wait_until(lambda: not Schedule.objects.exclude(status="finished").exists())

    fired = Task.objects.values_list("schedule_id", flat=True)
    assert sorted(fired) == sorted(Schedule.objects.values_list("pk", flat=True))


def test_a_schedule_is_made_edited_and_switched_while_a_worker_runs(start_worker, ledger):
    start_worker().wait_for_log("Worker started")
    schedule = make(task=mark, args=["first"], cron="* * * * * *")
    ledger.wait_for("start", label="first")

    schedule.disable()
    Schedule.objects.update(args=["second"], cron=None, every=0.1, max_runs=schedule.run_count + 3)
    schedule.enable()
    wait_until(lambda: fresh(schedule).status == "finished")

    assert len(ledger.wait_for("start", 3, label="second")) == 3


def test_a_burst_declares_catches_up_and_fires_nothing_that_was_dropped(manage, ledger):
    def burst(**bgtasks):
        finished = manage("run_bgtasks", "--burst", "--processes", 2, bgtasks=bgtasks)
        assert finished.returncode == 0, finished.stderr

    burst(**declaring(every=3600))
    make_due(Schedule.objects.get(), 6 * 3600)
    burst()
    assert (Schedule.objects.get().is_dormant, Task.objects.count()) == (True, 0)

    burst(**declaring(every=3600, args=["back"]))
    assert [entry.label for entry in ledger.entries("start")] == ["back"]


def test_a_schedule_of_an_unregistered_task_stops_no_other(manage, ledger):
    stranded, sound = make("stranded"), make("sound", mark)
    for each in (stranded, sound):
        make_due(each)
    Schedule.rows.filter(pk=stranded.pk).update(task_name="removed.task")

    finished = manage("run_bgtasks", "--burst")

    assert (finished.returncode, ledger.count("start"), Task.objects.count()) == (0, 1, 1)
    assert "removed.task" in fresh(stranded).problem
    assert "stranded" in finished.stderr


def test_a_rolling_deploy_and_its_rollback(start_worker):
    def start(rule):
        return start_worker(bgtasks=declaring(cron=rule) | {"DEAD_AFTER": 3})

    def rule_in_force():
        return list(Schedule.objects.values_list("cron", flat=True))

    old = start("0 1 1 1 *")
    wait_until(rule_in_force)
    new = start("0 2 1 1 *")
    wait_until(lambda: rule_in_force() == ["0 2 1 1 *"])

    old.stop()
    start("0 1 1 1 *")
    wait_until(lambda: WorkerProcess.objects.exclude(release_id=None).count() == 2)
    new.stop()

    wait_until(lambda: rule_in_force() == ["0 1 1 1 *"])


@pytest.mark.once
def test_a_bad_rule_in_the_settings_keeps_a_worker_from_starting(manage):
    finished = manage("run_bgtasks", bgtasks=declaring(cron="every day"))

    assert finished.returncode == 1
    assert "has 2 fields" in finished.stderr


@pytest.mark.only_on("postgres")
def test_a_worker_that_starts_during_an_outage_declares_afterwards(start_worker, proxy, ledger):
    proxy.cut(refuse=True)
    worker = start_worker(bgtasks=declaring(every=0.1), database={"PORT": proxy.port})
    worker.wait_for_log("Worker started")

    proxy.restore()

    assert ledger.wait_for("start")


@pytest.mark.only_on("postgres")
def test_two_workers_fire_through_a_pooler(start_worker, pgbouncer, ledger):
    for _ in range(2):
        start_worker(bgtasks=declaring(every=0.1, max_runs=12), database={"PORT": pgbouncer.port})

    ledger.wait_for("start", 12)

    assert Schedule.objects.aggregate(runs=Sum("run_count"))["runs"] == Task.objects.count() == 12


class ToOther:
    def db_for_write(self, model, **hints):
        return "other" if model._meta.app_label == "django_bgtasks" else None


@pytest.mark.django_db(databases=["default", "other"], transaction=True)
def test_schedules_fire_on_the_routed_database(settings, manage, ledger):
    routed = {"DATABASE_ROUTERS": [f"{__name__}.ToOther"]}
    settings.DATABASE_ROUTERS = routed["DATABASE_ROUTERS"]
    make_due(make(task=mark))

    manage("run_bgtasks", "--burst", bgtasks=declaring(at="2020-01-01 00:00"), settings=routed)

    assert ledger.count("start") == Task.objects.using("other").count() == 2
    assert not Schedule.objects.using("default").exists()
