"""An app's broken `tasks` module stops a worker only if it has tasks for this queue."""

import os
import sys

import pytest

from django_bgtasks import checks, registry
from tests.processes import PYTHONPATH
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.once

MISSING = "import no_such_celery\n"
OURS = "from django_bgtasks import background_task\n@background_task\ndef send(): ...\n"
DJANGOS = "from django.tasks import task\n@task\ndef send(): ...\n"
FOREIGN = {
    "celery": {"tasks.py": f"{MISSING}# from django_bgtasks import background_task"},
    "syntax": {"tasks.py": "print 'hello'"},
    "exit": {"tasks.py": "raise SystemExit('Set BROKER_URL')"},
    "package": {"tasks/__init__.py": "from . import mail", "tasks/mail.py": MISSING},
    "namesake": {"tasks.py": f"{MISSING}from background_task import background"},
}
DECLARING = {
    "after": {"tasks.py": OURS + MISSING},
    "before": {"tasks.py": MISSING + OURS},
    "syntax": {"tasks.py": f"print 'hello'\n{OURS}"},
    "submodule": {"tasks/__init__.py": f"{MISSING}from . import mail", "tasks/mail.py": OURS},
    "imported": {"tasks.py": "from . import jobs", "jobs.py": MISSING + OURS},
    "star": {"tasks.py": f"{MISSING}from .jobs import *", "jobs.py": OURS},
    "own decorator": {
        "tasks.py": f"{MISSING}from .queue import job\n@job\ndef send(): ...",
        "queue.py": "from django_bgtasks import background_task as job",
    },
}


@pytest.fixture
def project(tmp_path, settings):
    """Writes an app for each dict of files, and returns the overrides that install them."""

    def write(*apps):
        names = [f"app{number}" for number in range(len(apps))]
        for name, files in zip(names, apps, strict=True):
            for path, source in {"__init__.py": "", **files}.items():
                (file := tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(source)
        return {
            "settings": {"INSTALLED_APPS": [*names, *settings.INSTALLED_APPS]},
            "env": {"PYTHONPATH": os.pathsep.join([str(tmp_path), PYTHONPATH])},
        }

    return write


@pytest.mark.django_db(transaction=True)
def test_the_broken_modules_of_other_queues_stop_nothing(project, commands):
    overrides = project(*FOREIGN.values(), {"tasks.py": "from celery import shared_task\n1 / 0"})
    task = echo.enqueue(7)

    check = commands.run("check", **overrides)
    worker = commands.run("run_bgtasks", "--burst", **overrides)

    assert (check.returncode, check.stderr) == (0, "")
    assert worker.returncode == 0, worker.stderr
    assert worker.stderr.count("app0.tasks is skipped") == 1
    task.refresh_from_db()
    assert task.result == 7


@pytest.mark.django_db(transaction=True)
def test_a_broken_module_of_ours_stops_the_worker_but_not_migrate(project, commands):
    overrides = project(DECLARING["before"])

    migrate = commands.run("migrate", **overrides)
    worker = commands.run("run_bgtasks", "--burst", **overrides)

    assert (migrate.returncode, worker.returncode) == (0, 1)
    assert "bgtasks.W003" in migrate.stderr
    assert 'tasks.py", line 1' in worker.stderr


@pytest.mark.parametrize("case", [*DECLARING, "django.tasks"])
def test_our_tasks_are_noticed_wherever_the_module_breaks(
    project, tmp_path, settings, monkeypatch, case
):
    if case == "django.tasks":
        pytest.importorskip("django.tasks")
    overrides = project(DECLARING.get(case, {"tasks.py": MISSING + DJANGOS}))
    monkeypatch.syspath_prepend(tmp_path)
    settings.INSTALLED_APPS = overrides["settings"]["INSTALLED_APPS"]
    try:
        [warning] = checks.check_schedules()
        assert warning.id == "bgtasks.W003"
        assert "no_such_celery" in warning.msg or "SyntaxError" in warning.msg
    finally:
        for name in [name for name in sys.modules if name.startswith("app0")]:
            del sys.modules[name]
        registry.by_name.pop("app0.tasks.send", None)
        registry.by_name.pop("app0.jobs.send", None)
