"""The figures behind the dashboard, the command line and the metrics."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connections
from django.db.models import Value

from django_bgtasks.db import clock
from django_bgtasks.models import Checkpoint, Dependency, Progress, Tally
from django_bgtasks.store import stats
from django_bgtasks.store.reports import lineage, overview
from django_bgtasks.store.reports.overview import Count
from django_bgtasks.store.stats import Counts, Tallies
from django_bgtasks.task.queues import pause_queue
from tests.admin.rows import add_task, add_tasks, add_worker, ago
from tests.testapp.tasks.basics import echo
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db


def queues(**how):
    return {queue.name: queue for queue in overview.queues(**how)}


def test_each_queue_has_its_depth_by_status_and_its_oldest_task():
    add_tasks("ready", 2, queue_name="mail", run_after=ago(100))
    add_task("ready", queue_name="mail", priority=-50, run_after=ago(5000))
    for number, status in enumerate(["waiting", "scheduled", "running", "failed", "succeeded"], 1):
        add_tasks(status, number)
    pause_queue("idle")

    default, idle, mail = overview.queues()

    counts = [default.ready, default.waiting, default.scheduled, default.running, default.failed]
    assert counts == [Count(n) for n in range(5)]
    assert (default.oldest_age, idle.paused, mail.ready) == (None, True, Count(3))
    assert 5000 <= mail.oldest_age < 5500


def test_a_count_that_stopped_early_says_so_and_hides_no_other_queue():
    add_task("ready", queue_name="a", priority=-50, run_after=ago(5000))
    add_tasks("ready", 8, queue_name="a")
    add_tasks("ready", 2, queue_name="b")
    add_tasks("failed", 8, queue_name="b")

    found = queues(cap=5)

    assert [str(n) for n in (found["a"].ready, found["b"].ready, found["b"].failed)] == [
        "5+",
        "2",
        "5+",
    ]
    assert found["a"].oldest_age >= 5000


def test_a_queue_is_unserved_unless_a_live_worker_takes_from_it():
    for name in ("served", "dead", "stopping", "paused"):
        add_task("ready", queue_name=name)
    add_worker(queues={"served": 1})
    add_worker(queues={"dead": 1}, heartbeat_at=ago(600))
    add_worker(is_stopping=True)
    pause_queue("paused")

    assert [name for name, queue in queues().items() if queue.is_unserved] == ["dead", "stopping"]
    add_worker()
    assert not any(queue.is_unserved for queue in overview.queues())


def test_workers_come_with_what_they_run():
    busy, _ = add_worker(pid=1), add_worker(pid=2)
    add_tasks("running", 2, worker_id=busy.pk, name="quick")
    slow = add_task("running", worker_id=busy.pk, name="slow", started_at=ago(900))

    first, second = overview.workers()

    assert [(each.name, each.held) for each in first.running] == [("slow", 1), ("quick", 2)]
    assert (first.running[0].first_id, first.held, second.held) == (slow.pk, 3, 0)


def test_a_long_task_is_stuck_only_without_recent_progress_or_checkpoint():
    silent, stalled, reporting, saving = add_tasks("running", 4, started_at=ago(5000))
    add_task("running")
    Progress.objects.create(task=stalled, done=1, updated_at=ago(4000))
    Progress.objects.create(task=reporting, done=1, updated_at=ago(1))
    Checkpoint.objects.create(task=saving, name="checkpoint", value="1", updated_at=ago(1))

    assert set(overview.stuck()) == {silent, stalled}


def test_failures_are_grouped_by_task_and_error_with_the_latest_first():
    add_tasks("failed", 3, error_type="KeyError", finished_at=ago(900))
    add_task("failed", error_type="OSError", finished_at=ago(5000))
    newest = add_task("failed", error_type="OSError")
    add_task("cancelled", error_type="OSError")

    recent, older = overview.failure_groups()

    assert recent[:4] == ("shop.sync", "OSError", Count(2), newest.pk)
    assert (older.error_type, older.tasks) == ("KeyError", Count(3))
    assert recent.last_age < 900 < 5000 <= recent.first_age


@pytest.mark.parametrize("no_task", [0, -1])
def test_a_workers_reminder_is_no_dependant(no_task):
    parent, dependant = add_task("failed"), add_task("waiting")
    Dependency.objects.create(task_id=Value(no_task), parent=parent)
    assert lineage.around(parent.pk) is None

    Dependency.objects.create(task=dependant, parent=parent)
    found = lineage.around(parent.pk)

    assert (found.dependants, found.edges) == (Count(1), [(parent.pk, dependant.pk)])


@pytest.mark.parametrize("use_tz", [True, False])
def test_merging_changes_no_figure_and_forgets_only_old_periods(use_tz, settings):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"
    now = clock.now()

    def figures():
        sums = [sum(c.succeeded for _, c in stats.series(s, now)) for s in stats.SPANS.values()]
        return sums, stats.by_name(stats.SPANS["day"], now), stats.totals()

    for rounds in (1, 2):
        for hours, number in [(0, 1), (0, 2), (5, 10), (50, 100), (500, 1000)]:
            start = now - timedelta(hours=hours)
            Tally.objects.create(start=start, name="a", queue_name="q", succeeded=number)
        before = figures()
        stats.merge()

        assert figures() == before
        assert before[0] == [3 * rounds, 13 * rounds, 113 * rounds]
        assert before[2] == {("a", "q"): Counts(succeeded=1113 * rounds)}
    periods = [row.period for row in Tally.objects.filter(start__gt=now - timedelta(days=2))]
    assert periods.count(stats.HOUR) == 2
    assert Tally.objects.filter(period=stats.ALL_TIME).count() == 1
    assert Tally.objects.filter(period=stats.MINUTE).count() == 1


def test_totals_never_dip_while_several_hosts_write_and_merge(transactional_db):
    start = threading.Barrier(3)

    def host():
        start.wait()
        seen = []
        for _ in range(15):
            Tallies({("a", "q"): Counts(succeeded=1, run_seconds=0.1)}).write()
            stats.merge()
            total = stats.totals()["a", "q"]
            seen.append((total.succeeded, total.run_seconds))
        connections.close_all()
        return seen

    with ThreadPoolExecutor(3) as pool:
        readings = [future.result() for future in [pool.submit(host) for _ in range(3)]]

    assert all(seen == sorted(seen) for seen in readings)
    assert stats.totals()["a", "q"].succeeded == 45


def test_a_worker_merges_what_workers_counted(start_worker):
    echo.enqueue()
    start_worker("--burst").wait()
    start_worker()

    wait_until(lambda: Tally.objects.filter(period=stats.ALL_TIME, succeeded=1).exists())
