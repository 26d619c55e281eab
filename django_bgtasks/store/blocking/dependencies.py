"""`depends_on`. An edge is checked after its commit, and again whenever its parent ends."""

from collections import defaultdict
from collections.abc import Collection

from django.db.models import Exists, OuterRef

from django_bgtasks.db import deleting, notify
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import (
    among,
    batches,
    execute,
    fetch,
    fetch_by_index,
    for_update,
    id_list,
)
from django_bgtasks.db.transactions import BATCH, transactional
from django_bgtasks.models import Dependency, Task
from django_bgtasks.status import ENDED, DependencyState, Status, WaitingFor
from django_bgtasks.store import transitions
from django_bgtasks.store.attempt import Problem
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.transitions import Locked

Edge = tuple[int, int, int, str | None]


@transactional
def check() -> int:
    """Check a batch of edges, and release or end their tasks. Return how many were checked."""
    after = 0
    busy: set[int] = set()
    while edges := _lock_unchecked(after, busy):
        after, busy = edges[-1][0], set()
        reminders = {edge[0]: edge[2] for edge in edges if edge[1] == transitions.NO_TASK}
        checked = _check([edge for edge in edges if edge[0] not in reminders], busy)
        checked += _answer(reminders)
        # A full batch may all wait on locked tasks, with other work behind it.
        if checked or len(edges) < BATCH:
            return checked
    return 0


def _answer(reminders: dict[int, int]) -> int:
    """Recheck the edges to each reminder's parent, and drop it unless one is still locked."""
    if not reminders:
        return 0
    locked = transitions.recheck_dependants(set(reminders.values()))
    answered = [pk for pk, parent_id in reminders.items() if parent_id not in locked]
    return deleting.by_id("bgtasks_dependency", answered)


def _lock_unchecked(after: int, busy: set[int]) -> list[Edge]:
    """Return each edge's id, its task, its parent, and the parent's status as it was just now."""
    later = f"AND id > {after:d}" if after else ""
    ids = id_list(busy)
    not_busy = f"AND task_id NOT IN ({ids}) AND parent_id NOT IN ({ids})" if busy else ""
    return fetch(f"""
        SELECT id, task_id, parent_id,
            (SELECT status FROM bgtasks_task WHERE bgtasks_task.id = parent_id)
        FROM bgtasks_dependency WHERE state = 'unchecked' {later} {not_busy}
        ORDER BY id LIMIT {BATCH} {for_update(skip_locked=True)}""")


def _check(edges: list[Edge], busy: set[int]) -> int:
    """Settle the edges whose tasks nobody else has locked, and add the others' to `busy`."""
    # Under its lock a parent has either ended already, or will see `has_dependants` when it does.
    # Under the dependant's lock, two checkers cannot each miss the other's last edge.
    # Success is final, so that needs no lock.
    ids = {task_id for _, task_id, _, _ in edges}
    ids |= {parent_id for *_, parent_id, status in edges if status != Status.SUCCEEDED}
    rows = {row.id: row for row in transitions.lock(ids)}
    busy |= _existing(ids - set(rows))
    # A worker that came for one of these meanwhile passed over it.
    notify.wake({row.queue_name for row in rows.values() if row.status == Status.READY})

    states = defaultdict(list)
    watched, hopeful = set(), {}
    doomed: dict[Status, dict[int, Problem]] = {Status.CANCELLED: {}, Status.FAILED: {}}
    for edge_id, task_id, parent_id, parent_status in edges:
        if task_id in busy or parent_id in busy:
            continue
        task, parent = rows.get(task_id), rows.get(parent_id)
        is_met = parent_status == Status.SUCCEEDED or (task is not None and _is_met(task, parent))
        states[DependencyState.MET if is_met else DependencyState.PENDING].append(edge_id)
        if task is None or task.waiting_for != WaitingFor.TASKS:
            continue
        if is_met:
            hopeful[task_id] = task
        elif parent is None:
            doomed[Status.FAILED][task_id] = _missing(parent_id)
        elif parent.status == Status.CANCELLED:
            doomed[Status.CANCELLED][task_id] = _cancelled(parent_id)
        elif not parent.has_dependants:
            watched.add(parent_id)

    for state, edge_ids in states.items():
        sql = f"UPDATE bgtasks_dependency SET state = %s WHERE id IN ({id_list(edge_ids)})"
        execute(sql, [state.value])
    if watched:
        transitions.update(watched, has_dependants=True)
    for status, problems in doomed.items():
        problems = {task_id: each for task_id, each in problems.items() if task_id in rows}
        transitions.add_errors(problems)
        # This very batch may have added the first edge to one of them.
        transitions.end(
            [rows.pop(task_id)._replace(has_dependants=True) for task_id in problems], status
        )
    _release(hopeful)
    return sum(map(len, states.values()))


def _cancelled(parent_id: int) -> Problem:
    return Problem("DependencyCancelled", f"Task {parent_id}, which this needs, was cancelled.")


def cancel_dependants(cancelled_ids: Collection[int]) -> None:
    """Cancel all that waits for the success of these tasks, here and now."""
    doomed = _doomed_by(cancelled_ids)
    for batch in batches(doomed):
        _cancel({task_id: _cancelled(doomed[task_id]) for task_id in batch})


@transactional
def _cancel(reasons: dict[int, Problem]) -> None:
    rows = [
        row for row in transitions.lock(reasons, wait=True) if row.waiting_for == WaitingFor.TASKS
    ]
    transitions.add_errors({row.id: reasons[row.id] for row in rows})
    transitions.end(rows, Status.CANCELLED)


def _doomed_by(cancelled_ids: Collection[int]) -> dict[int, int]:
    """Return every task that waits on these, however indirectly, with the parent it waits on."""
    doomed: dict[int, int] = {}
    frontier = list(cancelled_ids)
    while frontier:
        parents, frontier = frontier, []
        for batch in batches(parents):
            for task_id, parent_id, waiting_for, terms in fetch_by_index(f"""
                SELECT task_id, parent_id, waiting_for, terms
                FROM bgtasks_dependency JOIN bgtasks_task ON bgtasks_task.id = task_id
                WHERE parent_id IN ({id_list(batch)})"""):
                is_waiting = waiting_for == WaitingFor.TASKS and task_id not in doomed
                if is_waiting and not StoredOptions.decode(terms).even_if_failed:
                    doomed[task_id] = parent_id
                    frontier.append(task_id)
    return doomed


def meet_edges_of(succeeded_ids: Collection[int]) -> None:
    """Count these successes now, as their rows are about to go."""
    edges = Dependency.objects.filter(parent_id__in=among(succeeded_ids))
    unmet = edges.exclude(state=DependencyState.MET).exclude(task_id=transitions.NO_TASK)
    if task_ids := set(unmet.values_list("task_id", flat=True)):
        unmet.update(state=DependencyState.MET)
        rows = transitions.lock(task_ids, wait=True)
        _release({row.id: row for row in rows if row.waiting_for == WaitingFor.TASKS})


def reopen(task_ids: Collection[int]) -> set[int]:
    """Have the edges to and from retried tasks checked again. Return those that have parents."""
    edges = Dependency.objects.all()
    # An `even_if_failed` dependant counted the failure as met, and must now wait again.
    met = edges.filter(parent_id__in=among(task_ids), state=DependencyState.MET)
    met.update(state=DependencyState.UNCHECKED)
    own = edges.filter(task_id__in=among(task_ids))
    # Read first, as on MySQL a DELETE locks the parents that its subquery looks at.
    orphaned = own.exclude(Exists(Task.rows.filter(pk=OuterRef("parent_id"))))
    deleting.by_id("bgtasks_dependency", list(orphaned.values_list("pk", flat=True)))
    own.update(state=DependencyState.UNCHECKED)
    return set(own.values_list("task_id", flat=True).distinct())


def _is_met(task: Locked, parent: Locked | None) -> bool:
    if parent is not None and parent.status == Status.SUCCEEDED:
        return True
    return StoredOptions.decode(task.terms).even_if_failed and (
        parent is None or parent.status in ENDED
    )


def _missing(parent_id: int) -> Problem:
    return Problem(
        "DependencyMissing",
        f"Task {parent_id}, which this needs, was deleted. Retry to run without it.",
    )


def _existing(ids: set[int]) -> set[int]:
    tasks = Task.rows.filter(pk__in=among(ids))
    return set(tasks.values_list("id", flat=True)) if ids else set()


def _release(hopeful: dict[int, Locked]) -> None:
    if not hopeful:
        return
    # A probe for each task, which stops at the first open edge of even a very wide fan-in.
    free = fetch(f"""
        SELECT id FROM bgtasks_task WHERE id IN ({id_list(hopeful)}) AND (
            SELECT 1 FROM bgtasks_dependency
            WHERE task_id = bgtasks_task.id AND state IN ('pending', 'unchecked') LIMIT 1
        ) IS NULL""")
    rows = [hopeful[task_id] for (task_id,) in free]
    transitions.send_on([row for row in rows if row.due_in > 0], later=True)
    transitions.send_on([row for row in rows if row.due_in <= 0], run_after=Now())
