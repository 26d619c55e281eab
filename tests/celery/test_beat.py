"""Workers send what Celery Beat would, and nothing is sent by both."""

import json
import sys
import textwrap
from importlib.util import find_spec
from zoneinfo import ZoneInfo

import pytest

from django_bgtasks.models import Schedule
from tests.waiting import wait_until

pytestmark = pytest.mark.once

PROJECT = "tests.celery.beat_project"
ENV = {"DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings"}


def test_workers_send_each_entry_as_beat_would(commands, ledger):
    commands.start("run_bgtasks", "--queues", "reports,slow", env=ENV)

    first, second, *_ = ledger.wait_for("often", count=2)

    assert first.id != second.id
    assert first.number != second.number
    assert (first.queue, first.headers["team"]) == ("reports", "sales")
    monthly = Schedule.objects.get(name="first-monday")
    for tick in monthly.next_runs(12):
        assert (tick.weekday(), tick.hour, tick.tzinfo) == (0, 9, ZoneInfo("Asia/Tokyo"))
        assert tick.day <= 7
    monthly.run_now()
    assert ledger.wait_for("monthly")[0].queue == "slow"
    Schedule.objects.get(name__contains="added").run_now()
    assert ledger.wait_for("added")[0].number == list(range(100))
    unsendable = Schedule.objects.get(name="unsendable")
    unsendable.run_now()
    wait_until(lambda: "positional argument" in str(unsendable.tasks.get().error))


def test_a_check_names_each_entry_that_workers_cannot_send(manage):
    run = manage("check", env=ENV)

    assert run.returncode == 0
    assert run.stderr.count("bgtasks.W004") == 2
    assert "'moody' of Celery's beat_schedule. No schedule can follow a 'Moody'" in run.stderr
    assert "unexpected keyword argument 'arg'" in run.stderr


def test_celery_beat_sends_only_what_workers_do_not(commands, ledger, tmp_path):
    env = ENV | {"WITHOUT_MISTAKES": "1"}
    commands.start("run_bgtasks", env=env)
    ledger.wait_for("often")
    often = Schedule.objects.get(name="often")
    often.disable()

    beat = commands.start_program(
        *(sys.executable, "-m", "celery", f"--app={PROJECT}.tasks", "beat", "--loglevel=info"),
        f"--schedule={tmp_path / 'beat'}",
        env=env,
    )

    beat.wait_for_log("Not sending 'often'")
    ledger.wait_for("moody", count=2)
    assert ledger.count("often") <= often.tasks.count()


ROWS = """
    from datetime import UTC, datetime, timedelta
    from django.core.management import call_command
    from django_celery_beat.models import *

    call_command("migrate", run_syncdb=True, verbosity=0)
    now, later = datetime.now(UTC), datetime(2090, 1, 1, tzinfo=UTC)
    daily = IntervalSchedule.objects.create(every=1, period="days")
    mondays = CrontabSchedule.objects.create(
        minute=0, hour=9, day_of_week="mon", day_of_month="1-7", timezone="Europe/Berlin"
    )
    for name, fields in {
        "overdue": dict(
            interval=daily, last_run_at=now - timedelta(hours=25), kwargs='{"number": 7}',
            queue="slow", headers='{"team": "sales"}', expire_seconds=3600,
        ),
        "recent": dict(interval=daily, last_run_at=now - timedelta(hours=1)),
        "off": dict(interval=daily, enabled=False),
        "first-monday": dict(interval=daily, enabled=False),
        "mondays": dict(crontab=mondays, start_time=later),
        "once": dict(clocked=ClockedSchedule.objects.create(clocked_time=later), one_off=True),
        "sunset": dict(solar=SolarSchedule.objects.create(event="sunset", latitude=0, longitude=0)),
        "damaged": dict(interval=daily, kwargs="{"),
    }.items():
        PeriodicTask.objects.create(name=name, task="report", args=f'["{name}"]', **fields)
"""
SCHEDULES = """
    import json
    from django_bgtasks.models import Schedule

    print(json.dumps({
        each.name: [each.status, each.run_count, str(each.next_run_at)]
        for each in Schedule.objects.all()
    }))
"""


@pytest.mark.skipif(not find_spec("django_celery_beat"), reason="needs django-celery-beat")
def test_one_command_imports_django_celery_beats_rows(manage, commands, ledger, tmp_path):
    project = {
        "env": ENV | {"WITH_DJANGO_CELERY_BEAT": "1"},
        "database": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db")},
    }

    def shell(code):
        run = manage("shell", "-v0", "--command", textwrap.dedent(code), **project)
        assert run.returncode == 0, run.stderr
        return run.stdout

    shell(ROWS)
    before = manage("check", "--database=default", **project)
    imported = manage("bgtasks", "import-beat", **project)
    commands.start("run_bgtasks", **project)
    [overdue] = ledger.wait_for("overdue")
    again = manage("bgtasks", "import-beat", "--json", **project)
    schedules = json.loads(shell(SCHEDULES))

    assert "['damaged', 'mondays', 'once', 'overdue', 'recent', 'sunset']" in before.stderr
    assert imported.returncode == 1
    assert "Left out 'sunset'" in imported.stdout
    assert "Left out 'damaged'" in imported.stdout
    assert not any(each["is_new"] for each in json.loads(again.stdout))
    assert (overdue.number, overdue.queue) == (7, "slow")
    assert overdue.headers.items() >= {"team": "sales", "periodic_task_name": "overdue"}.items()
    assert schedules["recent"][:2] == ["on", 0]
    assert schedules["off"] == schedules["first-monday"] == ["off", 0, "None"]
    assert schedules["mondays"] == ["on", 0, "2090-01-02 08:00:00+00:00"]
    assert schedules["once"] == ["on", 0, "2090-01-01 00:00:00+00:00"]
