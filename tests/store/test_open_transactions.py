"""However long a caller's transaction lasts, unrelated work goes on and skipped work follows.

A case is a generator. It sets the scene and yields a write, which is then held open. It next checks
what must go on meanwhile, yields again, is told whether the write committed, and checks the rest.
All the cases of a test are held open at once, against one worker.
"""

from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from uuid import uuid4

import pytest
from django.db import connection
from django.db.models import QuerySet
from django.utils import timezone

from django_bgtasks import enqueue_many, pause_queue, resume_queue
from django_bgtasks.models import Schedule, Tally, Task
from django_bgtasks.testing import run_tasks
from tests.admin.visitor import Visitor
from tests.callers import uncommitted
from tests.store.schedules.making import fresh, make
from tests.testapp.tasks import locks
from tests.testapp.tasks.holds import give, mark, refresh, serial, ten_a_second
from tests.waiting import wait_until
from tests.worker.watching import QUICK, SERVERS, complaints, ended, errors

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.only_on(*SERVERS),
    pytest.mark.parametrize("commits", [True, False], ids=["commit", "rollback"]),
]

HOUR = 3600


def reaches(status, *tasks):
    for task in tasks:
        wait_until(lambda task=task: fresh(task).status == status)


def running(gate="go"):
    reaches("running", task := mark.enqueue("gated", gate))
    return task


def after(parent, **options):
    """Return a dependant that the workers have seen."""
    task = give.using(depends_on=parent, **options).enqueue(1)
    wait_until(lambda: not task.dependencies.filter(state="unchecked").exists())
    return task


def fires(schedule):
    count = fresh(schedule).run_count
    wait_until(lambda: fresh(schedule).run_count > count)


def play(cases, commits, meanwhile):
    writes = [next(case) for case in cases]
    with ExitStack() as stack:
        for write in writes:
            stack.enter_context(uncommitted(write, roll_back=not commits))
        meanwhile()
        for case in cases:
            next(case)
    for case in cases:
        with suppress(StopIteration):
            case.send(commits)


def every_role_goes_on(ledger):
    pause_queue("shut")
    parent = give.using(run_after=0.05).enqueue(1)
    tasks = [
        give.using(depends_on=parent).enqueue(2),
        serial.enqueue("unrelated"),
        ten_a_second.enqueue("unrelated"),
        *(refresh.enqueue(f"unrelated {number}") for number in range(20)),
    ]
    expiring = refresh.using(queue_name="shut", expires=0.05).enqueue("expiring")
    failing, reporting = locks.end.enqueue("fail"), locks.report_progress.enqueue("seen")
    schedule = make("unrelated", refresh, args=["tick"], at=timezone.now())

    reaches("succeeded", *tasks)
    reaches("cancelled", expiring)
    reaches("failed", failing)
    wait_until(lambda: ledger.count("hook", task=failing.pk))
    wait_until(lambda: fresh(reporting).progress)
    wait_until(schedule.tasks.filter(status="succeeded").exists)


def enqueue_with_each_option():
    parent = running()
    calls = [
        give.prepare(1),
        give.using(run_after=0.01, expires=HOUR, priority=9, ref="ref").prepare(1),
        give.using(depends_on=parent).prepare(1),
        serial.prepare("unrelated"),
        ten_a_second.prepare("held"),
        refresh.prepare(uuid4()),
    ]
    ids = []

    def write():
        ids.extend(enqueue_many(calls))
        ids.append(give.using(depends_on=parent).enqueue(1).pk)
        ids.extend([serial.enqueue("unrelated").pk, refresh.enqueue(uuid4()).pk])

    sibling = after(parent)
    yield write
    reaches("succeeded", parent, sibling)
    committed = yield
    tasks = list(Task.objects.filter(pk__in=ids))
    assert len(tasks) == len(ids) * committed
    reaches("succeeded", *tasks)


def enqueue_the_equal_of_a_waiting_task():
    duplicates = [
        refresh.using(run_after=HOUR).enqueue(f"duplicate {number}") for number in range(2)
    ]
    yield lambda: (refresh.enqueue("duplicate 0"), enqueue_many([refresh.prepare("duplicate 1")]))
    committed = yield
    reaches("succeeded" if committed else "scheduled", *duplicates)


def enqueue_the_equal_of_a_schedules_run():
    schedule = make("equal", refresh, args=[key := uuid4()], every=HOUR)
    yield lambda: refresh.enqueue(key)
    Schedule.objects.filter(pk=schedule.pk).update(next_run_at=timezone.now())
    fires(make("behind", every=0.2))
    assert fresh(schedule).run_count == 0
    yield
    wait_until(lambda: fresh(schedule).run_count == 1)
    reaches("succeeded", Task.objects.get(pk=schedule.last_task_id))


def change_a_dependant(change):
    parent = running()
    task, sibling = after(parent), after(parent)
    if change is Task.retry:
        task.cancel()
    yield partial(change, task)
    reaches("succeeded", parent, sibling)
    committed = yield
    if committed == (change is Task.retry):
        reaches("succeeded", task)
    wait_until(lambda: not parent.dependants.exclude(state="met").exists())


def retry_a_dependant_of_a_task_that_expires():
    parent = give.using(run_after=HOUR).enqueue(1)
    task, sibling = after(parent), after(parent)
    task.cancel()
    yield task.retry
    Task.objects.filter(pk=parent.pk).update(expires_at=timezone.now())
    reaches("cancelled", parent, sibling)
    yield
    reaches("cancelled", task)


def cancel_a_parent():
    parent, other = give.using(run_after=HOUR).enqueue(1), running()
    task = after([parent, other], even_if_failed=True)
    yield parent.cancel
    reaches("succeeded", other)
    if not (yield):
        parent.run_now()
    reaches("succeeded", task)


def cancel_a_running_task():
    reaches("running", task := locks.report_progress.enqueue("go"))
    yield task.cancel
    yield
    assert (ended(task).attempts, task.progress.done) == (1, 2)


def hold_a_checkpoint(ledger):
    task = locks.checkpoint_in_a_transaction.enqueue("over")
    ledger.wait_for("checkpointed")
    yield lambda: None
    ledger.record("over")
    yield
    reaches("succeeded", task)


def change_a_waiting_task(name, change, **options):
    """The task becomes ready or due while the write holds it."""
    pause_queue(name)
    task = give.using(queue_name=name, **options).enqueue(1)
    behind = give.using(queue_name=name, **options).enqueue(2)
    yield partial(change, task)
    resume_queue(name)
    assert ended(behind)
    yield
    wait_until(lambda: not Task.objects.filter(queue_name=name, finished_at=None).exists())


def change_a_task_that_expires():
    pause_queue("expiring")
    task, behind = (give.using(queue_name="expiring", expires=2).enqueue(n) for n in (1, 2))
    yield partial(rename, task)
    reaches("cancelled", behind)
    yield
    reaches("cancelled", task)


def rename(task):
    task.title = "Renamed"
    task.save()


def promote(task):
    Task.objects.filter(pk=task.pk).update(priority=5)


def correct_a_failed_task():
    reaches("failed", task := locks.end.enqueue("fail"))
    form = Visitor("view_task", "retry_task", "change_task").open(f"task/{task.pk}/correct/")
    yield lambda: form.press("Save and retry", typing={"how": "well"})
    reaches("succeeded" if (yield) else "failed", task)


def change_the_first_held_task():
    reaches("running", serial.enqueue("line", gate="go"))
    first, second = serial.enqueue("line"), serial.enqueue("line")
    yield partial(rename, first)
    reaches("succeeded", second)
    yield
    reaches("succeeded", first)


def resume_a_queue():
    pause_queue("resumed")
    in_queue = serial.using(queue_name="resumed")
    early = in_queue.enqueue("early")
    yield lambda: resume_queue("resumed")
    late = in_queue.enqueue("late")
    reaches("succeeded", serial.enqueue("late"))
    if not (yield):
        assert resume_queue("resumed")
    reaches("succeeded", early, late)


def pause_a_queue():
    yield lambda: pause_queue("paused")
    reaches("succeeded", serial.using(queue_name="paused").enqueue("paused"))
    assert (yield) == resume_queue("paused")


def change_a_schedule(name, change):
    schedule = make(name, every=0.5)
    yield lambda: change(Schedule.objects.filter(pk=schedule.pk))
    yield
    if Schedule.objects.filter(pk=schedule.pk, status="on").exists():
        fires(schedule)
        schedule.disable()


def save_a_schedule(rows):
    (schedule := rows.get()).overlap = True
    schedule.save()


def test_no_open_write_holds_up_a_running_worker(start_worker, ledger, commits):
    worker = start_worker("--threads", 16, bgtasks={"MAX_IDLE_SLEEP": 0.1})
    changes = [Task.cancel, Task.delete, rename, promote]
    cases = [
        enqueue_with_each_option(),
        enqueue_the_equal_of_a_waiting_task(),
        enqueue_the_equal_of_a_schedules_run(),
        *map(change_a_dependant, [Task.retry, Task.cancel, Task.delete]),
        retry_a_dependant_of_a_task_that_expires(),
        cancel_a_parent(),
        cancel_a_running_task(),
        hold_a_checkpoint(ledger),
        correct_a_failed_task(),
        change_the_first_held_task(),
        resume_a_queue(),
        pause_a_queue(),
        change_a_schedule("saved", save_a_schedule),
        change_a_schedule("updated", lambda rows: rows.update(overlap=True)),
        change_a_schedule("disabled", lambda rows: rows.disable()),
        change_a_schedule("run now", lambda rows: rows.run_now()),
        change_a_schedule("deleted", lambda rows: rows.delete()),
        *(change_a_waiting_task(change.__name__, change) for change in changes),
        change_a_waiting_task("due", Task.run_now, run_after=2),
        change_a_task_that_expires(),
    ]

    def meanwhile():
        ledger.record("go")
        every_role_goes_on(ledger)
        ledger.record("seen")

    play(cases, commits, meanwhile)

    assert [
        line for line in complaints(worker) if " failed" not in line and "tick" not in line
    ] == []
    assert "Housekeeping failed" not in worker.log


def keep_a_snapshot():
    """MySQL then keeps the index entries of keys that are no longer in use."""
    connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    Task.objects.count()


@pytest.mark.parametrize("is_claimed", [False, True])
def test_an_open_unique_call_holds_up_no_task_with_another_key_or_none(ledger, commits, is_claimed):
    with uncommitted(keep_a_snapshot):
        pair = [refresh.using(queue_name="unique").enqueue(uuid4()) for _ in range(2)]
        lowest, neighbour = sorted(pair, key=lambda task: task.unique_key)
        if is_claimed:
            Task.objects.filter(pk=lowest.pk).update(queue_name="default")
            assert run_tasks(queues="default") == 1
        Task.objects.filter(pk=neighbour.pk).update(expires_at=timezone.now())
        with uncommitted(lambda: refresh.enqueue(*lowest.args), roll_back=not commits):
            failing = locks.end.enqueue("fail")
            run_tasks(queues="default")
            assert ledger.count("hook", task=failing.pk) == 1
    run_tasks()
    assert (fresh(lowest).status, fresh(neighbour).status) == ("succeeded", "cancelled")
    assert Task.objects.filter(name=refresh.name).count() == 2 + (is_claimed and commits)


def declared(*names, every):
    return {
        "SCHEDULES": {name: {"task_name": give.name, "args": [1], "every": every} for name in names}
    }


def disable_a_schedule_that_the_code_changes():
    schedule = Schedule.objects.get(name="changed")
    yield schedule.disable
    fires(Schedule.objects.get(name="kept"))
    yield
    wait_until(lambda: fresh(schedule).every < timedelta(seconds=1))


def disable_a_schedule_that_the_code_drops():
    schedule = Schedule.objects.get(name="dropped")
    yield schedule.disable
    wait_until(Schedule.objects.filter(name="also dropped", is_dormant=True).exists)
    yield
    wait_until(lambda: fresh(schedule).is_dormant)


def make_a_schedule_that_the_code_adds(name, commits):
    yield lambda: make(name, give, args=[1])
    wait_until(Schedule.objects.filter(name="also added").exists)
    yield
    # If it was committed, the operator's stays.
    wait_until(Schedule.objects.filter(name=name, declaration__isnull=commits).exists)


def edit_a_schedule_of_other_code(name, task_name):
    rows = Schedule.objects.filter(pk=make(name, give, args=[1]).pk)
    QuerySet.update(rows, task_name=task_name, prepared_for="other code")
    yield lambda: rows.select_for_update().get()
    yield
    wait_until(lambda: rows.get().prepared_for != "other code")
    assert (rows.get().problem is None) == (task_name == give.name)


def retry_the_parent_of_a_task_that_is_pruned():
    parent = locks.end.enqueue("fail")
    task, other = give.using(depends_on=parent, even_if_failed=True).enqueue(1), give.enqueue(2)
    run_tasks(queues="default")
    old = Task.objects.filter(pk__in=[task.pk, other.pk])
    assert old.update(prune_at=timezone.now()) == 2
    yield parent.retry
    wait_until(lambda: list(old.all()) == [task])
    wait_until(Tally.objects.filter(period=60).exists)
    yield


def change_a_task_of_a_dead_worker(task, other):
    yield partial(rename, task)
    wait_until(lambda: errors(other) == ["WorkerCrashed"])
    yield
    reaches("succeeded", task, other)


def test_no_open_write_holds_up_a_worker_that_takes_over(start_worker, ledger, commits):
    names = ("kept", "changed", "dropped", "also dropped")
    old = start_worker(bgtasks=declared(*names, every=HOUR))
    orphans = running(), running()
    wait_until(lambda: Schedule.objects.count() == len(names))
    old.kill_all()
    # MySQL would lock the gaps around a name that an earlier test has used.
    added = f"added {uuid4().hex}"
    cases = [
        disable_a_schedule_that_the_code_changes(),
        disable_a_schedule_that_the_code_drops(),
        make_a_schedule_that_the_code_adds(added, commits),
        edit_a_schedule_of_other_code("outdated", give.name),
        edit_a_schedule_of_other_code("unknown", "no.such_task"),
        retry_the_parent_of_a_task_that_is_pruned(),
        change_a_task_of_a_dead_worker(*orphans),
    ]

    def meanwhile():
        ledger.record("go")
        new = declared("kept", "changed", added, "also added", every=0.5)
        start_worker(bgtasks=QUICK | new | {"RECOVERY_DELAY": 0})
        every_role_goes_on(ledger)
        ledger.record("seen")

    play(cases, commits, meanwhile)
