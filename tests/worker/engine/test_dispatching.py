"""Which tasks a worker claims, when, and how many at a time."""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from django.db import connection, transaction
from django.utils import timezone

from django_bgtasks import Priority, Worker, enqueue_many
from django_bgtasks.db import notify
from django_bgtasks.models import Task, WorkerProcess
from django_bgtasks.store import claim
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine import prefetch
from django_bgtasks.worker.engine.capacity import Load, Wait, plan_claim
from tests.callers import uncommitted
from tests.testapp.tasks.basics import aecho, agated, echo, gated, lenient, mark
from tests.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def count(status):
    return Task.objects.filter(status=status).count()


def labels(ledger):
    return [entry.label for entry in ledger.entries("start")]


@pytest.fixture
def claim_sizes(monkeypatch):
    """How many tasks each claim of an embedded worker took."""
    sizes, real_claim = [], claim.claim

    def counting(request):
        batch = real_claim(request)
        if batch.attempts:
            sizes.append(len(batch.attempts))
        return batch

    monkeypatch.setattr(claim, "claim", counting)
    return sizes


def test_tasks_start_by_priority_and_then_by_id(ledger):
    priorities = [0, Priority.LOW, Priority.HIGH, 0, 100, Priority.HIGH]
    enqueue_many(mark.using(priority=each).prepare(n) for n, each in enumerate(priorities))

    Worker(threads=1, burst=True).run()

    assert labels(ledger) == [4, 2, 5, 0, 3, 1]


@pytest.mark.once
@pytest.mark.parametrize(("claim_seconds", "claims_below"), [(0.002, 8 + 12), (0.05, 125)])
def test_the_quicker_a_claim_is_the_later_it_comes(claim_seconds, claims_below):
    config = Config.of("A test", threads=8)
    window = prefetch.PrefetchWindow(config)
    for _ in range(200):
        window.observe([SimpleNamespace(duration=0.004)] * 100)
        window.observe_claim(claim_seconds)

    def plan(unfinished):
        load = Load(unfinished, unfinished, 0, prefetch.HELD_BYTES, 0, knows_async_tasks=False)
        return plan_claim(load, config, window, must_pick=False)

    assert isinstance(plan(claims_below + 1), Wait)
    assert plan(claims_below - 1).size == pytest.approx(208 - claims_below + 1, abs=1)


def test_with_a_prefetch_of_32_nothing_is_claimed_until_19_are_left(ledger, claim_sizes):
    enqueue_many(gated.prepare(number) for number in range(100))

    with Worker(threads=1, prefetch=32):
        for number in range(12):
            ledger.record(f"go {number}")
        wait_until(lambda: count("succeeded") == 12)
        ledger.wait_for("start", 13)
        assert (count("running"), claim_sizes) == (20, [32])

        ledger.record("go 12")
        wait_until(lambda: len(claim_sizes) == 2)
        assert (count("running"), claim_sizes) == (32, [32, 13])

        for number in range(13, 100):
            ledger.record(f"go {number}")
        wait_until(lambda: count("succeeded") == 100)

    # Each refill but the last takes at least 13, so 100 tasks need at most 7 claims.
    assert min(claim_sizes[:-1]) >= 13
    assert sum(claim_sizes) == 100


@pytest.mark.once
def test_the_quicker_the_tasks_the_more_are_prefetched():
    def prefetched_after(duration):
        sized = prefetch.PrefetchWindow(Config.of("a test"))
        sized.observe([SimpleNamespace(duration=duration)] * 1000)
        return sized.prefetched

    assert prefetched_after(1) == 0 < prefetched_after(0.01) < 200 < prefetched_after(0.0001)


def test_a_full_window_goes_back_once_all_tasks_are_slow_and_not_for_one():
    sized = prefetch.PrefetchWindow(Config.of("a test"))
    quick, slow = SimpleNamespace(duration=0.00001), SimpleNamespace(duration=5)

    sized.observe([quick] * 10 + [slow])
    assert not sized.is_overfull(4000)
    sized.observe([slow] * 2)
    assert sized.is_overfull(4000)
    assert not sized.is_overfull(0)


def test_instant_tasks_are_claimed_in_large_batches_and_each_keeps_its_result(
    claim_sizes, monkeypatch
):
    # A busy machine can stretch any task, and here that must not make it count as slow.
    monkeypatch.setattr(prefetch, "_SLOW", DEADLINE)
    monkeypatch.setattr(prefetch, "_HORIZON", 100 * DEADLINE)
    ids = enqueue_many((aecho if n % 7 else echo).prepare(n or None) for n in range(3_000))

    Worker(burst=True).run()

    tasks = Task.objects.in_bulk()
    assert [tasks[pk].result for pk in ids] == [None, *range(1, 3_000)]
    assert {task.attempts for task in tasks.values()} == {1}
    assert max(claim_sizes) > 200


def test_slow_tasks_are_claimed_only_for_free_threads(ledger, claim_sizes):
    enqueue_many(mark.prepare(seconds=0.2) for _ in range(8))

    Worker(threads=2, burst=True).run()

    assert (max(claim_sizes), ledger.count("start")) == (2, 8)


def test_prefetched_tasks_go_back_when_they_do_not_begin(ledger):
    enqueue_many(echo.prepare() for _ in range(200))
    gated.enqueue("slow")
    behind = enqueue_many(echo.prepare() for _ in range(5))

    with Worker(threads=1):
        ledger.wait_for("start")
        wait_until(lambda: count("running") == 1)
        assert set(Task.objects.filter(status="ready", attempts=0).values_list("pk")) == {
            (pk,) for pk in behind
        }
        urgent = mark.using(priority=Priority.HIGH).enqueue("urgent")
        ledger.record("go slow")
        assert urgent.join(60).started_at <= Task.objects.get(pk=behind[0]).join(60).started_at


def test_async_tasks_run_up_to_their_own_limit_while_the_threads_are_busy(ledger):
    gated.enqueue("sync")
    gated.enqueue("sync")
    enqueue_many(agated.prepare("async") for _ in range(5))

    with Worker(threads=1, async_tasks=3):
        ledger.wait_for("start", 4)
        assert (Counter(labels(ledger)), count("running")) == ({"sync": 1, "async": 3}, 4)
        ledger.record("go sync")
        ledger.record("go async")
        wait_until(lambda: count("succeeded") == 7)


@pytest.mark.once
def test_an_async_task_that_is_imported_after_the_start_runs(commands, tmp_path):
    (tmp_path / "late.py").write_text(
        "from django_bgtasks import background_task\n"
        "@background_task(on_crash='fail')\n"
        "async def late(): return 'ran'"
    )
    script = f"""
import sys, django
django.setup()
from django_bgtasks import Worker, background_task
sys.path.append({str(tmp_path)!r})
@background_task(name="early")
def early(): pass
with Worker():
    early.enqueue().join(30)
    from late import late
    tasks = [late.enqueue(), early.enqueue()]
    print([task.join(30).result for task in tasks])
"""
    # Without the test app, whose tasks include async ones.
    bare = {"INSTALLED_APPS": ["django_bgtasks"], "ROOT_URLCONF": None}

    program = commands.start_program(sys.executable, "-c", script, settings=bare)

    assert program.wait() == 0
    assert "['ran', None]" in program.log


def test_weights_share_the_work_and_no_queue_starves(ledger):
    for queue in ("critical", "default", "other"):
        enqueue_many(mark.using(queue_name=queue).prepare(queue) for _ in range(400))

    Worker(queues=" Critical:3, default ", threads=1, prefetch=20, burst=True).run()

    assert 280 <= labels(ledger)[:400].count("critical") <= 320
    assert Counter(labels(ledger)) == {"critical": 400, "default": 400}


def test_without_weights_all_queues_are_served_evenly(ledger):
    for queue in "abc":
        enqueue_many(mark.using(queue_name=queue).prepare(queue) for _ in range(200))

    Worker(threads=1, prefetch=20, burst=True).run()

    assert all(80 <= labels(ledger)[:300].count(queue) <= 120 for queue in "abc")


def test_each_of_many_queues_costs_one_claim(claim_sizes):
    enqueue_many(echo.using(queue_name=f"q{n // 2}").prepare() for n in range(300))

    Worker(prefetch=1000, burst=True).run()

    assert claim_sizes == [2] * 150


@pytest.mark.parametrize("never_prefetch", [False, True])
def test_retries_at_the_head_of_a_queue_share_it_with_first_attempts(ledger, never_prefetch):
    def enqueue(label, number, **options):
        return enqueue_many(mark.using(**options).prepare(label) for _ in range(number))

    enqueue("low", 2, priority=Priority.LOW)
    retries = enqueue("retry", 10) + enqueue("urgent retry", 3, priority=Priority.HIGH)
    Task.objects.filter(pk__in=retries).update(attempts=1, failures=1)
    enqueue("new", 6)
    Task.objects.update(never_prefetch=never_prefetch)

    Worker(threads=1, prefetch=1, burst=True).run()

    started = labels(ledger)
    assert started[:3] == ["urgent retry"] * 3
    assert started[3:] == ["retry", "new", "new", "new"] * 2 + ["retry"] * 8 + ["low"] * 2


def test_a_delayed_task_starts_once_it_is_due(ledger):
    with Worker():
        task = mark.using(run_after=0.5).enqueue().join(60)

    assert task.started_at >= task.run_after > task.created_at


def test_a_burst_runs_what_its_tasks_bring_and_leaves_the_future():
    first = echo.enqueue()
    echo.using(depends_on=[first]).enqueue()
    lenient.enqueue("error")
    echo.using(run_after=timezone.now()).enqueue()

    Worker(burst=True).run()

    assert (count("succeeded"), count("scheduled")) == (3, 1)
    assert not WorkerProcess.objects.exists()


@pytest.mark.only_on("postgres")
def test_a_claim_that_resumes_misses_neither_urgent_work_nor_the_tasks_after_it():
    ids = enqueue_many(echo.prepare() for _ in range(4))

    def take(after):
        request = claim.Request(queue_name="default", limit=9, after=after)
        return [each.id for each in claim.claim(request).attempts]

    assert take((0, ids[1])) == ids[2:]
    urgent = echo.using(priority=1).enqueue()
    echo.enqueue()
    assert take((0, ids[3])) == []
    assert take(None)[:3] == [urgent.pk, *ids[:2]]


@pytest.mark.only_on("postgres")
def test_a_crowd_of_large_claims_turns_away_only_a_claim_that_gives_way():
    enqueue_many(echo.prepare() for _ in range(10))

    def take(**details):
        return len(claim.claim(claim.Request(queue_name="default", limit=1, **details)).attempts)

    with ExitStack() as crowd:
        for _ in range(3):
            crowd.enter_context(uncommitted(partial(take, skips_if_crowded=True)))
        assert take(skips_if_crowded=True) == 1
        crowd.enter_context(uncommitted(partial(take, skips_if_crowded=True)))
        assert (take(skips_if_crowded=True), take()) == (0, 1)
    assert take(skips_if_crowded=True) == 1


@pytest.mark.only_on("postgres")
def test_a_worker_that_gave_way_to_a_crowd_comes_back_unasked(settings, monkeypatch):
    monkeypatch.setattr(prefetch.PrefetchWindow, "prefetched", 100)
    settings.BGTASKS = {"IDLE_SLEEP": 3600, "MAX_IDLE_SLEEP": 3600}
    enqueue_many(echo.prepare() for _ in range(10))
    one = claim.Request(queue_name="default", limit=1, skips_if_crowded=True)
    batches, real_claim = [], claim.claim

    def noting(request):
        batches.append(batch := real_claim(request))
        return batch

    monkeypatch.setattr(claim, "claim", noting)
    with ExitStack() as running:
        with ExitStack() as crowd:
            for _ in range(4):
                crowd.enter_context(uncommitted(partial(real_claim, one)))
            running.enter_context(Worker())
            wait_until(lambda: any(batch.was_crowded for batch in batches))
        wait_until(lambda: count("succeeded") >= 6)


@pytest.mark.only_on("postgres")
def test_a_notification_wakes_a_worker_that_would_sleep_for_an_hour(start_worker):
    start_worker(bgtasks={"IDLE_SLEEP": 3600, "MAX_IDLE_SLEEP": 3600, "DEAD_AFTER": 3600})
    echo.enqueue().join(60)

    # Most of these fall in the quiet period of an earlier one.
    for _ in range(10):
        tasks = [echo.using(queue_name="q" * 100).enqueue("x" * 9_000) for _ in range(3)]
        tasks[-1].join(60)
    echo.using(run_after=0.1).enqueue().join(60)


@pytest.mark.only_on("postgres")
def test_notifications_follow_the_commit_are_merged_and_can_be_switched_off(settings, monkeypatch):
    monkeypatch.setattr(notify, "QUIET_PERIOD", 60)
    monkeypatch.setattr(notify, "_sent_at", {})
    with connection.get_new_connection(connection.get_connection_params()) as listener:
        listener.autocommit = True
        listener.execute(f"LISTEN {notify.CHANNEL}")
        with transaction.atomic():
            echo.using(queue_name="undone").enqueue()
            transaction.set_rollback(True)
        for _ in range(3):
            echo.using(queue_name="merged").enqueue()
        settings.BGTASKS = {"NOTIFY": False}
        echo.using(queue_name="silent").enqueue()
        settings.BGTASKS = {}
        echo.using(queue_name="last").enqueue()

        heard = [each.payload for each in listener.notifies(timeout=60, stop_after=2)]

    assert heard == ["merged", "last"]
