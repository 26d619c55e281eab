"""A project that uses the models gets their real types from mypy."""

import re
import subprocess
import sys

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.once

PROGRAM = """
from datetime import datetime, timedelta
from typing import assert_type

from django_bgtasks import background_task
from django_bgtasks.models import Queue, Schedule, Task, TaskError, WorkerProcess

@background_task
def send(order_id: int) -> None: ...

task = send.enqueue(1)
assert_type(task.pk, int)
assert_type(task.status, str)
assert_type(task.run_after, datetime)
assert_type(task.finished_at, datetime | None)
assert_type(task.schedule, Schedule | None)
assert_type(task.schedule_id, int | None)
assert_type(task.errors.last(), TaskError | None)
assert_type(task.errors.get().task, Task)
assert_type(task.errors.get().created_at, datetime)
assert_type(task.join(timeout=5).retry(), bool)
assert_type(Task.objects.get(pk=1), Task)
assert_type(Task.objects.filter(status="failed").order_by("id").retry(), int)
assert_type(Task.objects.for_ref("order:1").cancel(), int)
assert_type(Task.objects.all().for_ref(task).first(), Task | None)

schedule = Schedule.objects.create(name="s", task_name=send.name, args=[1], every=timedelta(1))
schedule.max_runs = 6
Schedule.objects.create(**{"name": "u", "task_name": send.name, "every": 60})
Schedule(name="t", task_name=send.name, kwargs={"order_id": 1}, every=60).save()
assert_type(schedule.next_run_at, datetime | None)
assert_type(schedule.run_now(), Task)
assert_type(schedule.tasks.filter(status="failed").retry(), int)
assert_type(Schedule.objects.filter(name="s").disable(), int)
assert_type(Queue.objects.get().paused, bool)
assert_type(WorkerProcess.objects.get().heartbeat_at, datetime)

async def later() -> None:
    assert_type(await Task.objects.filter(name="send").acancel(), int)
    assert_type(await send.aenqueue(1), Task)

Task.objects.filter(name="send").disable()  # wrong
Task.objects.retry()  # wrong
Task.objects.for_ref(1)  # wrong
Schedule.objects.all().retry()  # wrong
Queue.objects.get().status  # wrong
task.finished_at.year  # wrong
task.run_after + 1  # wrong
task.errors.get().reason  # wrong
schedule.max_runs = []  # wrong
"""
PLUGIN = """
plugins = mypy_django_plugin.main
[mypy.plugins.django-stubs]
django_settings_module = tests.settings
"""


@pytest.mark.parametrize("plugin", [PLUGIN, ""], ids=["with-plugin", "without-plugin"])
def test_type_checkers_accept_right_uses_and_refuse_wrong_ones(plugin, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    (config := tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = true\n{plugin}")
    cache_dir = ROOT / ".mypy_cache" / ("with-plugin" if plugin else "without-plugin")
    options = [f"--config-file={config}", f"--cache-dir={cache_dir}", "--follow-imports=silent"]

    command = [sys.executable, "-m", "mypy", *options, str(program)]
    mypy = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    errors = {int(number) for number in re.findall(r"program\.py:(\d+): error:", mypy.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}
    assert errors == wrong, mypy.stdout + mypy.stderr
