"""`run_bgtasks` in the place of `celery worker`: its processes, crashes, limits and control."""

import os
import signal
import sys
import tomllib

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError, TimeLimitExceeded, WorkerLostError

from django_bgtasks.models import Task, WorkerProcess
from tests.celery import project
from tests.celery.conftest import SETTINGS
from tests.celery.project import add, app, hold, on_error, quick, total
from tests.processes import ROOT
from tests.testapp.tasks import basics
from tests.waiting import DEADLINE, wait_until

QUICK_DEATH = {"DEAD_AFTER": 2}


def row(result):
    return Task.objects.for_ref(result.id).get()


def error_of(result):
    return result.get(DEADLINE, propagate=False, follow_parents=False)


def holds_only_one(counts):
    """Whether the worker has settled. It may claim once more as it records the last quick task."""
    counts.append(Task.objects.filter(status="running").count())
    return counts[-15:] == [1] * 15


def test_a_large_chord_on_several_processes_calls_its_body_once(start_worker):
    start_worker(CELERY_WORKER_CONCURRENCY=3)

    result = chord([add.s(n, n) for n in range(150)], project.echo.s()).delay()

    assert result.get(DEADLINE, follow_parents=False) == [2 * n for n in range(150)]
    assert Task.objects.filter(name=project.echo.name).count() == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "settings", "expected"),
    [
        ([], {"CELERY_WORKER_CONCURRENCY": 2}, (2, 1)),
        ([], {"CELERY_WORKER_POOL": "threads", "CELERY_WORKER_CONCURRENCY": 3}, (1, 3)),
        (["--threads", 4], {"CELERY_WORKER_CONCURRENCY": 2, "bgtasks": {"PROCESSES": 1}}, (1, 4)),
    ],
)
def test_celerys_settings_size_the_worker_unless_ours_do(start_worker, flags, settings, expected):
    worker = start_worker(*flags, **settings)

    found = worker.wait_for_log(r"processes (\d+);.* threads (\d+);")

    assert tuple(map(int, found.groups())) == expected


@pytest.mark.only_on("postgres")
def test_a_process_keeps_its_connection_and_is_replaced_as_celerys_are(start_worker, ledger):
    results = [project.whereabouts.delay() for _ in range(4)]

    assert start_worker("--burst", CELERY_WORKER_MAX_TASKS_PER_CHILD=2).wait() == 0

    first, second, third, fourth = [result.get() for result in results]
    assert first == second != third == fourth
    starts = ledger.count("signal", name="worker_process_init")
    assert starts == ledger.count("signal", name="worker_process_shutdown") >= 2
    assert ledger.count("signal", name="worker_ready") == 1


def test_a_crash_fails_the_task_that_had_begun_and_no_other(start_worker, ledger):
    before = [quick.delay(n) for n in range(30)]
    crash = chord([project.die.s("kill").on_error(on_error.s()), add.s(1, 1)], total.s()).delay()
    exits = project.die.delay("exit")
    after = [add.delay(n, n) for n in range(30)]

    start_worker()

    assert [result.get(DEADLINE) for result in after] == [2 * n for n in range(30)]
    assert isinstance(error_of(crash), ChordError)
    assert isinstance(error_of(crash.parent[0]), WorkerLostError)
    assert isinstance(error_of(exits), WorkerLostError)
    ledger.wait_for("error callback", error="WorkerLostError")
    assert (ledger.count("dying"), ledger.count("quick")) == (2, 30)
    assert {row(result).status for result in before} == {"succeeded"}


def test_a_crash_changes_nothing_for_the_tasks_that_had_just_ended(start_worker, ledger):
    short, long = "é" * 100, "é" * 1000
    results = [project.echo.delay(value) for value in (None, short, long)]
    joined = chord([add.s(1, 1), add.s(2, 2)], total.s()).delay()
    failure = project.fail.apply_async(link_error=on_error.s())
    retried = project.retry_in_transaction.delay(1)
    late = (project.add_late.s(1, 1) | project.note.s()).delay()
    crash = project.die.delay("kill")
    start_worker(bgtasks={"IMPORTS": ["tests.celery.project", "tests.celery.unrecorded"]})

    assert isinstance(error_of(crash), WorkerLostError)
    wait_until(lambda: not Task.objects.filter(finished_at=None).exists())

    assert [result.get() for result in results] == [None, short, long]
    assert (joined.get(), retried.get(), row(late.parent).attempts) == (6, 1, 1)
    assert (row(failure).error_type, type(failure.result)) == ("ValueError", ValueError)
    assert (ledger.count("error callback"), ledger.count("noted")) == (1, 1)


def test_a_chord_goes_on_when_a_part_dies_between_its_result_and_its_count(start_worker):
    result = chord([project.die_once_stored.s(), add.s(1, 1)], project.echo.s()).delay()

    start_worker()

    assert result.get(DEADLINE, follow_parents=False) == ["long" * 1000, 2]


@pytest.mark.parametrize("flags", [[], ["--prefetch", 100]])
def test_the_death_of_a_host_fails_one_task_and_runs_those_behind_it(start_worker, ledger, flags):
    for _ in range(30):
        add.delay(1, 1)
    slow = hold.delay()
    for number in range(50):
        quick.delay(number)
    worker = start_worker(*flags, bgtasks=QUICK_DEATH)
    ledger.wait_for("started")
    counts = []
    wait_until(lambda: holds_only_one(counts))
    assert (slow.state, slow.info) == ("PROGRESS", {"done": 1})

    worker.kill_all()
    start_worker(bgtasks=QUICK_DEATH)

    assert isinstance(error_of(slow), WorkerLostError)
    assert sorted(entry.number for entry in ledger.wait_for("quick", 50)) == list(range(50))
    assert list(Task.objects.filter(status="failed")) == [row(slow)]
    assert ledger.count("started") == 1
    ledger.record("go")
    row(slow).retry()
    assert app.AsyncResult(slow.id).get(DEADLINE) == "held"


@pytest.mark.once
def test_with_acks_late_a_task_runs_again_after_a_crash(start_worker, ledger):
    result = project.hold_late.delay()
    start_worker()
    [first] = ledger.wait_for("started")

    os.kill(first.pid, signal.SIGKILL)

    ledger.wait_for("started", count=2)
    ledger.record("go")
    assert result.get(DEADLINE) == "late"


@pytest.mark.once
def test_a_stop_fails_only_the_task_that_may_not_start_twice(start_worker, ledger):
    once, again = hold.delay(), project.hold_late.delay()
    worker = start_worker("--grace", 0, "--processes", 2)
    ledger.wait_for("started", count=2)

    assert worker.stop() == 0

    assert (row(once).status, row(again).status) == ("failed", "ready")
    assert isinstance(once.result, WorkerLostError)


@pytest.mark.once
def test_by_default_a_stop_waits_for_the_task_that_it_would_fail(commands, ledger):
    once, again = hold.delay(), project.hold_late.delay()
    # Only the default is shortened, as a grace that someone gives applies to every task.
    code = """
from dataclasses import replace
from django.core.management import execute_from_command_line
from django_bgtasks import conf
conf.KEYS["GRACE"] = replace(conf.KEYS["GRACE"], default=2)
execute_from_command_line()"""
    (script := commands.directory / "manage.py").write_text(code)
    overrides = {"settings": SETTINGS, "bgtasks": {"IMPORTS": ["tests.celery.project"]}}
    worker = commands.start_program(
        sys.executable, script, "run_bgtasks", "--processes", 2, **overrides
    )
    ledger.wait_for("started", count=2)

    worker.signal(signal.SIGTERM)
    wait_until(lambda: row(again).status == "ready")
    ledger.record("go")

    assert worker.wait() == 0
    assert once.get() == "held"


@pytest.mark.once
@pytest.mark.parametrize("threads", [1, 2])
def test_time_limits_raise_and_fail_as_in_celery(start_worker, ledger, threads):
    soft = project.overrun.delay()
    hard = hold.apply_async(time_limit=1, link_error=on_error.s())

    start_worker("--threads", threads)

    assert soft.get(DEADLINE) == "cleaned up"
    assert isinstance(error_of(hard), TimeLimitExceeded)
    ledger.wait_for("error callback", error="TimeLimitExceeded")
    ledger.wait_for("on_failure", error="TimeLimitExceeded")
    assert (row(hard).status, row(hard).attempts) == ("failed", 1)


@pytest.mark.only_on("postgres")
def test_a_chain_goes_on_when_its_task_leaves_the_connection_unusable(start_worker):
    in_query = (project.overrun.s(in_query=True) | project.echo.s()).delay()
    idle = (project.lose_connection.s() | project.echo.s()).delay()

    start_worker()

    assert (in_query.get(DEADLINE), idle.get(DEADLINE)) == ("cleaned up", "unaware")


def test_a_busy_worker_starts_no_task_that_was_revoked_just_before_it_was_sent(start_worker):
    start_worker(CELERY_WORKER_CONCURRENCY=1)
    revoked = []

    for number in range(20):
        assert add.delay(1, 1).get(DEADLINE) == 2
        app.control.revoke(f"revoked-{number}")
        revoked.append(add.apply_async((1, 1), task_id=f"revoked-{number}"))

    assert {row(each).join(DEADLINE).status for each in revoked} == {"cancelled"}


def test_control_calls_are_answered_from_the_rows(start_worker, ledger):
    inspect = app.control.inspect(timeout=10 * DEADLINE)
    assert (inspect.ping(), app.control.ping()) == (None, [])
    running, waiting, other = hold.delay(), add.delay(1, y=2), add.delay(3, 4)
    later = add.apply_async((1, 1), countdown=3600)
    ours = basics.echo.using(queue_name="celery", run_after=3600).enqueue()
    start_worker()
    ledger.wait_for("started")

    node = f"celery@{WorkerProcess.objects.get().hostname}"
    assert inspect.ping() == {node: {"ok": "pong"}}
    assert [each["id"] for each in inspect.active()[node]] == [running.id]
    assert [each["request"]["id"] for each in inspect.scheduled()[node]] == [later.id]
    assert [(each["args"], each["kwargs"]) for each in inspect.reserved()[node]] == [
        ([1], {"y": 2}),
        ([3, 4], {}),
    ]
    with app.connection_for_write() as connection:
        assert connection.channel().client.llen("celery") == 2
    with pytest.raises(NotImplementedError, match="no control call 'stats'"):
        inspect.stats()
    with pytest.raises(NotImplementedError, match="no control call 'shutdown'"):
        app.control.shutdown()

    app.control.revoke([waiting.id, running.id])
    assert (waiting.state, row(running).cancel_requested) == ("REVOKED", False)
    assert app.control.purge() == 2
    assert not Task.objects.for_ref(other.id).exists()
    assert Task.objects.filter(pk=ours.pk).exists()
    running.revoke(terminate=True)
    assert repr(error_of(running)) == repr(TaskRevokedError("terminated"))


@pytest.mark.once
def test_a_worker_autodiscovers_and_like_celerys_lets_no_task_wait_for_another(start_worker):
    found = app.send_task("tests.celery.found.discovered")
    result = project.wait_for_another.delay()

    start_worker()

    assert found.get(DEADLINE) == "found"
    assert "Never call result.get() within a task" in str(error_of(result))


@pytest.mark.once
def test_sentry_and_opentelemetry_report_each_task_once(start_worker, ledger):
    (add.s(1, 1) | project.fail.s()).delay()
    imports = ["tests.celery.observed", "tests.celery.project"]

    worker = start_worker("--burst", bgtasks={"IMPORTS": imports})

    assert worker.wait() == 0
    assert worker.log.count('raise ValueError("no good")') == 1
    assert [entry.type for entry in ledger.entries("sentry error")] == ["ValueError"]
    assert [entry.name for entry in ledger.entries("sentry task")] == [add.name, project.fail.name]
    runs = [entry for entry in ledger.entries("span") if entry.name.startswith("run/")]
    assert [entry.name for entry in runs] == [f"run/{add.name}", f"run/{project.fail.name}"]
    assert runs[0].trace == runs[1].trace


@pytest.mark.once
def test_celery_worker_stops_at_once_and_names_its_replacement(commands):
    command = [sys.executable, "-m", "celery", "-A", "tests.celery.project", "worker"]
    worker = commands.start_program(*command, settings=SETTINGS)

    assert worker.wait() != 0
    assert "manage.py run_bgtasks" in worker.log


@pytest.mark.once
def test_celerys_other_commands_know_this_broker(commands, start_worker):
    # The plugin as it is declared now, whenever the package was installed.
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (installed := commands.directory / "plugin-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    lines = ["[celery.commands]", *map(" = ".join, declared["celery.commands"].items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, commands.directory]))}

    def celery(*arguments):
        command = [sys.executable, "-m", "celery", "-A", "tests.celery.project", *arguments]
        process = commands.start_program(*command, settings=SETTINGS, env=env)
        return process.wait(), process.log

    start_worker()
    celery("call", add.name, "--args", "[20, 22]")
    wait_until(Task.objects.filter(status="succeeded").exists)
    later = add.apply_async((1, 1), countdown=3600)

    assert celery("result", Task.objects.get(status="succeeded").ref) == (0, "42\n")
    assert celery("control", "terminate", "SIGTERM", later.id)[0] == 0
    assert later.state == "REVOKED"
    code, output = celery("events", "--dump")
    assert code != 0
    assert "it sends no events" in output


@pytest.mark.once
def test_a_project_without_celery_never_imports_it(manage):
    code = """
import sys
from django.core.management import call_command
from django_bgtasks.testing import run_tasks
import django_bgtasks.management.commands.run_bgtasks
call_command("check")
run_tasks()
PACKAGES = ("celery", "kombu", "django_bgtasks.celery")
for name in sys.modules:
    assert not name.startswith(PACKAGES), name"""

    result = manage("shell", "-c", code)

    assert result.returncode == 0, result.stderr
