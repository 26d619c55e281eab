"""`run_bgtasks` as a person starts it."""

import pytest
from django.core import checks
from django.core.management import CommandError, call_command

from django_bgtasks.models import Task
from tests.testapp.tasks.basics import echo, lenient

CONSOLE = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}


@pytest.mark.once
@pytest.mark.parametrize("logging", [{}, CONSOLE])
def test_it_logs_a_summary_and_each_failure_once(manage, logging):
    echo.enqueue("a secret")
    failed = lenient.enqueue("fail")

    ran = manage("run_bgtasks", "--burst", "--threads", 3, settings={"LOGGING": logging})

    assert ran.returncode == 0
    assert ran.stderr.count("threads 3") == 1
    assert ran.stderr.count(f"#{failed.pk} failed on attempt 1: Fail: no such order") == 1
    assert "succeeded" not in ran.stderr
    assert "secret" not in ran.stderr


@pytest.mark.once
def test_in_development_it_logs_a_line_for_each_task_to_its_logfile(manage, tmp_path):
    task = echo.enqueue(7)
    logfile = tmp_path / "worker.log"

    ran = manage("run_bgtasks", "--burst", "--logfile", logfile, settings={"DEBUG": True})

    assert (ran.returncode, ran.stderr, task.join().result) == (0, "", 7)
    assert logfile.read_text().count(f"{echo.name} #{task.pk} succeeded in") == 1


@pytest.mark.once
def test_its_pidfile_names_it_keeps_a_second_out_and_goes_with_it(start_worker, manage, tmp_path):
    pidfile = tmp_path / "worker.pid"
    pidfile.write_text("1\n")
    worker = start_worker("--pidfile", pidfile)
    worker.wait_for_log(r"Worker started: known tasks \d+; processes")

    second = manage("run_bgtasks", "--pidfile", pidfile)

    assert pidfile.read_text() == f"{worker.pid}\n"
    assert f"belongs to process {worker.pid}" in second.stderr
    assert worker.stop() == 0
    assert not pidfile.exists()


@pytest.mark.once
def test_settings_are_the_defaults_of_its_flags(manage):
    served, other = echo.using(queue_name="mail").enqueue(), echo.enqueue()

    ran = manage("run_bgtasks", "--threads", 2, bgtasks={"BURST": True, "QUEUES": ["mail:2"]})

    assert "queues mail:2; threads 2" in ran.stderr
    assert [Task.objects.get(pk=t.pk).status for t in (served, other)] == ["succeeded", "ready"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threads", "0"], "threads must be a whole number from 1"),
        (["--queues", "a:x"], "must be a whole number, as in"),
        (["--queues", "a,A"], "each once"),
        (["--queues", ","], "at least one queue"),
        (["--prefetch", "many"], 'unless it is "auto"'),
        (["--grace", "-1"], "grace must be between"),
        (["--logfile", "/no/such/folder/log"], "No such file"),
    ],
)
def test_a_bad_flag_is_refused(flags, message):
    with pytest.raises(CommandError, match=message):
        call_command("run_bgtasks", *flags)


@pytest.mark.once
def test_missing_migrations_are_named(manage, tmp_path):
    ran = manage("run_bgtasks", database={"NAME": str(tmp_path / "empty.sqlite3")})

    assert ran.returncode == 1
    assert "manage.py migrate" in ran.stderr
    assert "Traceback" not in ran.stderr


@pytest.mark.once
@pytest.mark.parametrize(
    ("bgtasks", "code", "message"),
    [
        ({"THREDS": 2}, "E001", "Did you mean 'THREADS'"),
        ({"threads": 2}, "E001", "Did you mean 'THREADS'"),
        ({"THREADS": "8"}, "E001", "THREADS must be a whole number"),
        ({"DATABASE": "queue"}, "E001", "not an alias in DATABASES"),
        ({"IMPORTS": "shop.attempts"}, "E001", "must be a list"),
        ([], "E001", "must be a dict"),
        ({"IMPORTS": ["shop.attempts"]}, "E002", "cannot be imported"),
        ({"MIDDLEWARE": ["tests.Nothing"]}, "E002", "cannot be imported"),
    ],
)
def test_a_system_check_names_a_bad_setting(settings, bgtasks, code, message):
    settings.BGTASKS = bgtasks

    [error] = checks.run_checks(tags=["bgtasks"])

    assert error.id == f"bgtasks.{code}"
    assert message in error.msg


@pytest.mark.once
def test_a_bad_setting_stops_the_worker_at_its_start(manage):
    ran = manage("run_bgtasks", bgtasks={"DEAD_AFTER": 0})

    assert ran.returncode == 1
    assert "DEAD_AFTER must be more than 0" in ran.stderr
