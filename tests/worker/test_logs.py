import logging
import sys

import pytest

from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, in_coroutine
from tests.testapp.tasks.basics import alenient, lenient
from tests.testapp.tasks.leftovers import configure_logging_and_fail

pytestmark = [pytest.mark.django_db, pytest.mark.once]

logger = logging.getLogger("shop")
TO_THE_CONSOLE = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "task": {
            "()": "logging.Formatter",
            "fmt": "project %(levelname)s %(bgtask_id)s/%(bgtask_attempt)s %(message)s",
            "defaults": {"bgtask_id": "-", "bgtask_attempt": "-"},
        }
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "task"}},
    "root": {"handlers": ["console"], "level": "INFO"},
}


@pytest.mark.parametrize("kind", [lambda body: body, in_coroutine])
def test_a_tasks_own_lines_say_which_task_they_are_from(caplog, kind):
    task = enqueue(kind(lambda: logger.warning("inside", extra={"task_id": "the project's"})))
    run_tasks(raise_failures=True)
    logger.warning("outside")

    inside, outside = caplog.records
    assert (inside.bgtask_name, inside.bgtask_id, inside.bgtask_attempt) == (task.name, task.pk, 1)
    assert not hasattr(outside, "bgtask_id")


@pytest.mark.parametrize("function", [lenient, alenient])
def test_only_the_final_failure_is_an_error(caplog, function):
    task = function.using(retries=1).enqueue("error")
    run_tasks(delayed=True)

    retry, final = caplog.records
    assert (retry.levelname, final.levelname) == ("WARNING", "ERROR")
    assert (final.bgtask_name, final.bgtask_id, final.bgtask_attempt) == (task.name, task.pk, 2)
    assert repr(final.exc_info[1]) == "ValueError('went wrong')"


def test_an_expected_failure_has_no_traceback(caplog):
    lenient.enqueue("fail")
    run_tasks()

    [record] = caplog.records
    assert (record.levelname, record.exc_info) == ("ERROR", None)


@pytest.mark.parametrize(("config", "start"), [(TO_THE_CONSOLE, "project ERROR {}/1"), ({}, "")])
def test_a_worker_process_prints_a_failure_once(start_worker, config, start):
    task = lenient.using(retries=0).enqueue("error")
    worker = start_worker("--burst", settings={"LOGGING": config})
    worker.wait()

    [line] = [line for line in worker.log.splitlines() if f"#{task.pk} failed" in line]
    assert line.startswith(start.format(task.pk))
    assert worker.log.count("Traceback") == 1


SWEEPING = {key: value for key, value in TO_THE_CONSOLE.items() if "disable" not in key}
EMBEDDED = """
import django
from django_bgtasks import Worker

django.setup()
django.setup()  # As importing wsgi.py does.
Worker(burst=True).run()
"""
SILENCING = """
import logging
from django.apps import AppConfig

class Silencing(AppConfig):
    name = "silencing"

    def ready(self):
        logging.getLogger("django_bgtasks.tasks").disabled = True
"""


@pytest.mark.parametrize("is_embedded", [False, True])
def test_failures_are_logged_though_existing_loggers_are_disabled(commands, is_embedded):
    task = lenient.using(retries=0).enqueue("error")
    program = ["-c", EMBEDDED] if is_embedded else ["-m", "django", "run_bgtasks", "--burst"]

    worker = commands.start_program(sys.executable, *program, settings={"LOGGING": SWEEPING})

    assert worker.wait() == 0
    assert "Worker started" in worker.log
    assert f"#{task.pk} failed" in worker.log


def test_a_failure_is_logged_after_the_task_has_configured_logging(start_worker):
    task = configure_logging_and_fail.enqueue()

    worker = start_worker("--burst")

    assert worker.wait() == 0
    assert f"#{task.pk} failed" in worker.log


@pytest.mark.parametrize("how", ["by level", "by code"])
def test_a_logger_that_the_project_silences_stays_silent(start_worker, settings, tmp_path, how):
    (tmp_path / "silencing.py").write_text(SILENCING)
    apps = [*settings.INSTALLED_APPS, "silencing.Silencing"]
    quiet = SWEEPING | {"loggers": {"django_bgtasks.tasks": {"level": "CRITICAL"}}}
    by_code = {"LOGGING": SWEEPING, "INSTALLED_APPS": apps}
    task = lenient.using(retries=0).enqueue("error")

    overrides = by_code if how == "by code" else {"LOGGING": quiet}
    worker = start_worker("--burst", "--pythonpath", tmp_path, settings=overrides)

    assert (worker.wait(), task.join(0).status) == (0, "failed")
    assert f"#{task.pk} failed" not in worker.log
