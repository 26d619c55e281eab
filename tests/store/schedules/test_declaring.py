"""Deploys, played out in one process: each `Deployed` is a worker with code of its own."""

from types import SimpleNamespace

import pytest
from django.core import checks
from django.core.exceptions import ValidationError

from django_bgtasks import background_task, registry
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Schedule, Task
from django_bgtasks.store import workers
from django_bgtasks.store.schedules import ticks
from django_bgtasks.worker.engine import schedule_sync
from django_bgtasks.worker.supervisor.heartbeat import new_worker_id
from tests.store.schedules.making import fire, fresh, make, make_due
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db

DETAILS = {"hostname": "one-host", "pid": 1, "threads": 1, "async_tasks": 1}


def no_arguments(): ...


class Deployed:
    """A worker whose code has the task "job" with these options, or with `None` lacks it."""

    def __init__(self, function=no_arguments, **options):
        self.function, self.options = function, {"name": "job", **options}
        self.engine = SimpleNamespace(worker_id=new_worker_id(), is_claiming=True)
        workers.register(self.engine.worker_id, DETAILS)
        self.load()
        self.declarer = schedule_sync.ScheduleSync(self.engine, lambda: None)
        self.declarer.disconnect = lambda: None
        self.step()

    def load(self):
        for name in ("job", "renamed"):
            registry.by_name.pop(name, None)
        self.task = self.function and background_task(self.function, **self.options)

    def step(self):
        self.load()
        self.declarer.work()

    def stop(self):
        workers.unregister(self.engine.worker_id)


@pytest.fixture
def wait(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(schedule_sync, "monotonic", lambda: clock.now)
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


def job():
    return Schedule.objects.get(name="job")


def test_a_schedule_exists_once_however_often_it_is_declared():
    Deployed(every=60)
    missed = make_due(job(), 600)

    for _ in range(3):
        Deployed(every=60).stop()

    assert Schedule.objects.get().next_run_at == missed


def test_an_old_worker_that_restarts_during_a_deploy_changes_nothing():
    old = Deployed(cron="0 1 * * *", queue_name="old")
    Deployed(cron="0 2 * * *", queue_name="new")

    old.step()
    old.stop()
    Deployed(cron="0 1 * * *", queue_name="old")

    assert (job().cron, job().next_run_at.hour) == ("0 2 * * *", 2)
    assert fire(job()).tasks.get().queue_name == "new"


def test_after_a_rollback_the_old_definition_holds_again():
    Deployed(cron="0 1 * * *").stop()
    Deployed(cron="0 2 * * *").stop()

    Deployed(cron="0 1 * * *")

    assert job().cron == "0 1 * * *"


def test_the_old_code_takes_over_only_once_the_new_is_really_gone(wait):
    old, new = Deployed(cron="0 1 * * *"), Deployed(cron="0 2 * * *")
    old.step()

    new.stop()
    old.step()
    assert job().cron == "0 2 * * *"

    wait(6)
    old.step()
    assert job().cron == "0 1 * * *"


def test_an_operators_off_survives_a_deploy_and_dormancy():
    Deployed(every=60).stop()
    job().disable()

    Deployed(None).stop()
    Deployed(every=120)

    assert (job().status, job().next_run_at, job().every.seconds) == ("off", None, 120)


def test_a_schedule_lies_dormant_once_no_running_code_declares_it():
    old, new = Deployed(every=60), Deployed()
    missed = make_due(job(), 30)
    assert not job().is_dormant

    old.stop()
    new.step()
    assert (job().is_dormant, job().status, ticks.fire_due()) == (True, "on", 0)
    job().save()
    assert job().next_run_at is None

    Deployed(every=60)
    assert (job().is_dormant, job().next_run_at) == (False, missed)


def test_a_renamed_task_fires_under_one_name_and_stays_off():
    Deployed(every=60)
    job().disable()

    Deployed(every=60, name="renamed", aliases=["job"])
    Deployed(every=60)

    assert job().is_dormant
    assert Schedule.objects.get(is_dormant=False).status == "off"


def test_a_declared_schedule_is_changed_in_the_code_only():
    Deployed(every=60)

    with pytest.raises(ValidationError, match="declared in code"):
        Schedule.objects.update(every=5)
    assert Schedule.objects.update(every="1m", status="off") == 1


def test_a_stored_schedule_follows_its_tasks_newest_options():
    schedule = make(task=Deployed(queue_name="old").task, options={"priority": 9})

    Deployed(queue_name="new")
    Deployed(queue_name="old")

    assert fire(schedule).tasks.values_list("queue_name", "priority").get() == ("new", 9)


@pytest.mark.parametrize(
    ("function", "cause"), [(None, "No running worker knows"), (lambda x: x, "does not fit")]
)
def test_a_schedule_that_the_code_no_longer_fits_waits_for_code_that_does(function, cause):
    old = Deployed()
    stranded, sound = make("stranded", old.task), make("sound")
    for each in (stranded, sound):
        make_due(each)
    old.stop()

    Deployed(function).stop()
    ticks.fire_due()
    assert cause in fresh(stranded).problem
    assert (Task.objects.get().schedule, fresh(sound).problem) == (sound, None)

    Deployed()
    ticks.fire_due()
    assert (fresh(stranded).problem, stranded.tasks.count()) == (None, 1)


def test_settings_declare_schedules_with_arguments(settings):
    entry = {"task_name": echo.name, "args": [1], "cron": "@daily", "options": {"priority": 5}}
    settings.BGTASKS = {"SCHEDULES": {"job": entry, "typo": entry | {"task_name": "nope"}}}
    Deployed(None).stop()
    missed = make_due(job(), 60)

    settings.BGTASKS = {"SCHEDULES": {"job": entry | {"args": [2], "options": {}}}}
    assert "nope" in Schedule.objects.get(name="typo", next_run_at=None).problem
    Deployed(None)

    assert job().next_run_at == missed
    task = fire(job()).tasks.get()
    assert (task.args, task.priority) == ((2,), 0)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "0 25 * * *"}, "'25' as its hour"),
        ({"every": 0}, "at least"),
        ({"cron": "@daily", "every": 5}, "not both"),
        ({"cron": "@daily"}, "missing a required argument: 'user_id'"),
    ],
)
def test_the_decorator_refuses_a_bad_schedule_at_import(options, cause):
    def needs_one(user_id): ...

    with pytest.raises(InvalidOption, match=cause):
        background_task(needs_one, **options)


@pytest.mark.once
@pytest.mark.parametrize(
    ("entry", "check", "cause"),
    [
        ("0 3 * * *", "E010", "must be a dict"),
        ({"task": echo.name, "every": 5}, "E010", "Did you mean 'task_name'"),
        ({"every": 5}, "E010", "task_name is needed"),
        ({"task_name": echo.name, "cron": "0 0 31 2 *"}, "E010", "never comes"),
        ({"task_name": echo.name, "every": 5, "args": [object()]}, "E010", "cannot be stored"),
        ({"task_name": "nope", "every": 5}, "E011", "No task is called 'nope'"),
        ({"task_name": echo.name, "every": 5, "args": [1, 2]}, "E011", "does not fit"),
    ],
)
def test_a_system_check_names_what_is_wrong_in_the_settings(settings, entry, check, cause):
    settings.BGTASKS = {"SCHEDULES": {"nightly": entry}}

    [error] = [each for each in checks.run_checks(databases=[]) if each.id.startswith("bgtasks")]

    assert error.id == f"bgtasks.{check}"
    assert "['nightly']" in error.msg
    assert cause in error.msg


@pytest.mark.once
def test_a_system_check_finds_a_bad_rule_on_a_decorator(settings, tmp_path, monkeypatch):
    source = "import django_bgtasks as b\n@b.background_task(cron='3 * *')\ndef nightly(): ..."
    (tmp_path / "bad_rule.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings.BGTASKS = {"IMPORTS": ["bad_rule"]}

    [error] = [each for each in checks.run_checks(databases=[]) if each.id == "bgtasks.E012"]

    assert "bad_rule.nightly: cron '3 * *' has 3 fields" in error.msg


def test_an_operators_schedule_keeps_its_name_until_they_give_it_up(wait, caplog):
    make("job", every=7)
    before = Schedule.objects.values().get()

    worker = Deployed(every=60)
    wait(61)
    worker.step()
    assert Schedule.objects.values().get() == before
    assert caplog.text.count("'job' that the code declares does not run") == 1

    Schedule.objects.update(name="mine")
    wait(122)
    worker.step()
    assert (job().is_declared, job().every.seconds) == (True, 60)
