import sys
from datetime import UTC, datetime

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_bgtasks import enqueue_many
from django_bgtasks.db.transactions import BATCH
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Dependency, Task
from django_bgtasks.store import prune
from django_bgtasks.store.blocking import dependencies
from django_bgtasks.testing import run_tasks
from tests.callers import uncommitted
from tests.testapp.models import Note
from tests.testapp.tasks.holds import collect, collect_async, fail_until_fixed, give, mark
from tests.waiting import DEADLINE, wait_until

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.only_on("postgres", "mariadb", "mysql")


def statuses(*tasks):
    return [Task.objects.get(pk=task.pk).status for task in tasks]


def after(*parents, **options):
    return collect.using(depends_on=parents, **options).enqueue()


def prune_all_that_may_go():
    Task.objects.exclude(prune_at=None).update(prune_at=datetime(2000, 1, 1, tzinfo=UTC))
    prune.prune()


@pytest.mark.parametrize("collector", [collect, collect_async], ids=["sync", "async"])
def test_a_dependant_waits_for_all_and_sees_them_in_order(collector):
    first, late, third = give.enqueue(1), give.using(run_after=60).enqueue(2), give.enqueue(3)
    waiting = collector.using(depends_on=[third, late.pk, first], priority=100)
    task = async_to_sync(waiting.aenqueue)()

    run_tasks()
    assert Task.objects.values_list("status", "waiting_for").get(pk=task.pk) == ("waiting", "tasks")
    late.run_now()
    run_tasks()
    assert task.join(0).result == [("succeeded", 3), ("succeeded", 2), ("succeeded", 1)]


@pytest.mark.parametrize(
    "given",
    [lambda t: t, lambda t: t.pk, lambda t: iter([t, t]), lambda t: Task.objects.all()],
    ids=["task", "id", "twice", "queryset"],
)
def test_a_parent_that_has_already_succeeded_holds_nothing_up(given):
    parent = give.enqueue(1)
    run_tasks()
    task = collect.using(depends_on=given(parent)).enqueue()
    run_tasks()
    assert set(task.join(0).result) == {("succeeded", 1)}


def test_an_empty_list_of_parents_holds_nothing_up():
    assert after().status == "ready"


def test_a_dependant_waits_while_its_parent_is_failed_and_goes_on_after_a_retry():
    parent = fail_until_fixed.enqueue()
    task = after(parent)
    run_tasks()
    assert statuses(parent, task) == ["failed", "waiting"]
    assert [edge.parent for edge in task.dependencies.exclude(state="met")] == [parent]

    Note.objects.create(text="fixed")
    parent.retry()
    run_tasks()
    assert task.join(0).result == [("succeeded", "fixed")]


def test_even_if_failed_waits_only_for_the_end():
    failing, cancelled = fail_until_fixed.enqueue(), give.using(run_after=60).enqueue(1)
    task = after(failing, cancelled, even_if_failed=True)
    run_tasks()
    assert statuses(task) == ["waiting"]

    cancelled.cancel()
    run_tasks()
    assert task.join(0).result == [("failed", None), ("cancelled", None)]


def test_even_if_failed_waits_again_for_a_parent_that_is_retried():
    retried, other = (give.using(run_after=60).enqueue(n) for n in (1, 2))
    task = after(retried, other, even_if_failed=True)
    retried.cancel()
    run_tasks()
    retried.retry()
    other.run_now()
    run_tasks()
    assert statuses(retried, other, task) == ["scheduled", "succeeded", "waiting"]


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize("end", [Task.cancel, Task.delete])
def test_cancelling_reaches_all_dependants_at_once_but_spares_a_clean_up(end, is_checked):
    root = give.using(run_after=60).enqueue(1)
    left, right = after(root), after(root)
    joined = after(left, right)
    clean_up = after(joined, even_if_failed=True)
    if is_checked:
        run_tasks()
    root_id = root.pk
    end(root)

    assert statuses(left, right, joined) == ["cancelled"] * 3
    assert f"Task {root_id}," in left.join(0).error.message
    run_tasks()
    assert statuses(clean_up) == ["succeeded"]


def test_a_dependant_of_a_task_that_is_cancelled_or_expires_is_cancelled():
    cancelled = give.enqueue(1)
    expiring = give.using(run_after=60, expires=datetime(2000, 1, 1, tzinfo=UTC)).enqueue(1)
    cancelled.cancel()
    tasks = [after(cancelled), after(expiring)]
    tasks.append(after(tasks[1]))
    run_tasks()
    assert statuses(*tasks) == ["cancelled"] * 3


def test_a_cancelled_workflow_can_be_retried_as_a_whole_but_not_from_the_middle():
    parent = give.enqueue(1)
    task = after(parent)
    parent.cancel()
    task.retry()
    run_tasks()
    assert statuses(task) == ["cancelled"]

    assert Task.objects.all().retry() == 2
    run_tasks()
    assert task.join(0).result == [("succeeded", 1)]


def test_cancelling_a_chain_deeper_than_the_stack_reaches_its_end():
    ids = enqueue_many([give.prepare(0)])
    ids += enqueue_many(
        collect.using(depends_on=ids).prepare() for _ in range(sys.getrecursionlimit() + 100)
    )
    # Relinked into a chain, which is quicker than enqueuing them one by one.
    Dependency.objects.all().delete()
    Dependency.objects.bulk_create(
        Dependency(task_id=task, parent_id=parent)
        for parent, task in zip(ids, ids[1:], strict=False)  # noqa: RUF007
    )
    Task.objects.get(pk=ids[0]).cancel()
    assert not Task.objects.exclude(status="cancelled").exists()


def test_a_dependant_also_waits_for_its_own_time():
    task = after(give.enqueue(1), run_after=60)
    run_tasks()
    assert statuses(task) == ["scheduled"]


def test_a_parent_is_kept_until_its_dependant_has_no_more_need_of_it():
    parent = give.enqueue(1)
    task = fail_until_fixed.using(depends_on=parent).enqueue()
    run_tasks()
    prune_all_that_may_go()
    assert statuses(parent, task) == ["succeeded", "failed"]

    Note.objects.create(text="fixed")
    task.retry()
    run_tasks()
    prune_all_that_may_go()
    assert not Task.objects.exists()
    assert not Dependency.objects.exists()


@pytest.mark.parametrize("parents", [[10**12], [0], [2**63], [True], "12", [None], [give], 1.0])
def test_a_bad_id_is_refused_and_nothing_is_queued(parents):
    with transaction.atomic():
        with pytest.raises(InvalidOption, match="depends_on"):
            collect.using(depends_on=parents).enqueue()
        assert not Task.objects.exists()


def test_a_task_cannot_wait_for_itself():
    next_id = give.enqueue(1).pk + 1
    with pytest.raises(InvalidOption, match=f"task {next_id}, which does not exist"):
        after(next_id)


def test_unique_is_refused_together_with_depends_on():
    with pytest.raises(InvalidOption, match="unique cannot be combined"):
        after(give.enqueue(1), unique=True)


@on_servers
def test_a_parent_that_ends_while_its_dependant_is_uncommitted_still_releases_it(
    start_worker, ledger
):
    parent = mark.enqueue("parent", "go")
    start_worker()
    ledger.wait_for("start")
    with uncommitted(lambda: after(parent)) as task:
        ledger.record("go")
        assert parent.join(DEADLINE).status == "succeeded"
    assert task.join(DEADLINE).status == "succeeded"


@on_servers
def test_a_parent_that_is_pruned_while_its_dependant_is_uncommitted_is_named():
    parent = give.enqueue(1)
    run_tasks()
    with uncommitted(lambda: after(parent)) as task:
        prune_all_that_may_go()
    run_tasks()
    assert (task.join(0).status, task.error.type) == ("failed", "DependencyMissing")


@on_servers
def test_a_locked_parent_of_many_does_not_hold_up_other_workflows():
    locked, free = give.using(run_after=60).enqueue(1), give.enqueue(2)
    run_tasks()
    waiting = collect.using(depends_on=locked)
    enqueue_many(waiting.prepare() for _ in range(BATCH + 1))
    task = after(free)

    with uncommitted(lambda: Task.objects.select_for_update().get(pk=locked.pk)):
        while dependencies.check():
            pass
        assert statuses(task) == ["ready"]


@on_servers
def test_a_dependant_goes_on_though_an_older_worker_has_checked_its_reminder():
    parent = give.using(run_after=60).enqueue(1)
    task = after(parent)
    run_tasks()
    parent.run_now()
    with uncommitted(task.delete, roll_back=True):
        run_tasks()
        # This is what the first release does with every unchecked edge to a task that succeeded.
        assert Dependency.objects.filter(state="unchecked").update(state="met") == 1

    while dependencies.check():
        pass

    assert statuses(parent, task) == ["succeeded", "ready"]
    assert Dependency.objects.count() == 1


def test_a_dependant_goes_on_when_its_parent_was_lost_with_its_worker(start_worker, ledger):
    task = after(mark.enqueue("parent", "go"))
    worker = start_worker()
    ledger.wait_for("start")
    worker.kill_all()
    ledger.record("go")
    start_worker(bgtasks={"DEAD_AFTER": 2})
    assert task.join(DEADLINE).status == "succeeded"


def test_under_several_workers_each_task_of_a_workflow_runs_once_after_its_parents(
    start_worker, ledger
):
    for _ in range(2):
        start_worker("--threads", 4)
    layers = [[]]
    for depth, width in enumerate([1, 150, 1, 10, 10, 1, 1, 1]):
        layer = mark.using(depends_on=layers[-1])
        layers.append(enqueue_many(layer.prepare(depth) for _ in range(width)))

    wait_until(lambda: not Task.objects.exclude(status="succeeded").exists())
    depths = [entry.label for entry in ledger.entries("start")]
    assert depths == [depth for depth, layer in enumerate(layers[1:]) for _ in layer]
