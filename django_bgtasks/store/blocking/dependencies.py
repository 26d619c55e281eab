"""Applies `depends_on`: a task waits until its parents have succeeded.

Each `Dependency` row is an edge from a task to one parent. An enqueue inserts it unchecked, as the
parent may end before the commit. Housekeeping then finds it met or pending, and checks a pending
edge again when its parent ends, unless the worker that recorded a success has done so already.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from django.db.models import Exists, OuterRef

from django_bgtasks.db import notify
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import (
    among,
    batches,
    delete_by_id,
    execute,
    fetch,
    fetch_by_index,
    id_list,
)
from django_bgtasks.db.transactions import BATCH, for_update, transactional
from django_bgtasks.models import Dependency, Task
from django_bgtasks.status import ENDED, DependencyState, Status, WaitingFor
from django_bgtasks.store import enqueue, transitions
from django_bgtasks.store.attempt import Problem
from django_bgtasks.store.blocking import rechecks
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.transitions import LockedTask

_PARENT_CANCELLED = "DependencyCancelled"
# How far down a chain one query looks. MySQL and MariaDB stop a recursion after 1,000 rounds.
_READ_AHEAD = 500


class Edge(NamedTuple):
    """An unchecked `Dependency` row that this transaction has locked."""

    id: int
    task_id: int
    parent_id: int
    # As it was before the parent was locked. None if the parent is gone.
    parent_status: str | None


@transactional
def check() -> int:
    """Check a batch of edges, and advance or end their tasks. Return how many rows were done."""
    done = rechecks.follow_reminders()
    after = 0
    busy: set[int] = set()
    while edges := _lock_unchecked(*_beyond(after, busy)):
        checked, busy = _check(edges)
        # A full batch may be all about locked tasks, with other work behind it.
        if checked or len(edges) < BATCH:
            return done + checked
        after = edges[-1].id
    return done


def check_edges_to(parent_ids: Collection[int]) -> None:
    """Check a batch of the edges to tasks that this transaction has ended."""
    _check(_lock_unchecked(f"parent_id IN ({id_list(parent_ids)})"))


def cancel_dependants(cancelled_ids: Collection[int]) -> None:
    """Cancel at once every task that needs one of these to succeed, however indirectly."""
    parent_of = waiting_dependants(cancelled_ids)
    for batch in batches(parent_of):
        _cancel({task_id: _parent_cancelled(parent_of[task_id]) for task_id in batch})


def waiting_dependants(parent_ids: Collection[int]) -> dict[int, int]:
    """Map each task that waits for the success of these, however indirectly, to its parent."""
    parent_of: dict[int, int] = {}
    unread = list(parent_ids)
    while unread:
        dependants = _read_dependants({*unread, *_chain_below(unread[-1])})
        to_visit, unread = unread, []
        while to_visit:
            if (parent_id := to_visit.pop()) in dependants:
                found = [task_id for task_id in dependants[parent_id] if task_id not in parent_of]
                parent_of |= dict.fromkeys(found, parent_id)
                to_visit += found
            else:
                unread.append(parent_id)
    return parent_of


def cancelled_dependants(parent_ids: Collection[int]) -> set[int]:
    """Return the tasks that were cancelled for needing these, however indirectly.

    Leave out any that also needs another cancelled task, as a retry would only cancel it again.
    """
    retried, found = set(parent_ids), set[int]()
    while parent_ids:
        candidates = {
            task_id
            for batch in batches(parent_ids)
            for (task_id,) in fetch_by_index(f"""
                SELECT task_id FROM bgtasks_dependency WHERE parent_id IN ({id_list(batch)}) AND (
                    SELECT status = 'cancelled' AND error_type = '{_PARENT_CANCELLED}'
                    FROM bgtasks_task WHERE bgtasks_task.id = task_id)""")
        } - retried
        still_blocked = {
            task_id
            for batch in batches(candidates)
            for task_id, parent_id in fetch_by_index(f"""
                SELECT task_id, parent_id FROM bgtasks_dependency
                WHERE task_id IN ({id_list(batch)}) AND (
                    SELECT status = 'cancelled'
                    FROM bgtasks_task WHERE bgtasks_task.id = parent_id)""")
            if parent_id not in retried
        }
        parent_ids = candidates - still_blocked
        retried.update(parent_ids)
        found.update(parent_ids)
    return found


def meet_edges_of(succeeded_ids: Collection[int]) -> None:
    """Mark the edges to these tasks as met now, as the tasks are about to be deleted."""
    edges = Dependency.objects.filter(parent_id__in=among(succeeded_ids))
    unmet = edges.exclude(state=DependencyState.MET).exclude(task_id=rechecks.REMINDER)
    if task_ids := set(unmet.values_list("task_id", flat=True)):
        unmet.update(state=DependencyState.MET)
        _advance_if_free({task.id: task for task in _lock_waiting(task_ids)})


def reopen(task_ids: Collection[int]) -> set[int]:
    """Have the edges to and from retried tasks checked again. Return those that have parents."""
    # An `even_if_failed` dependant counted the failure as met, and must now wait again.
    met = Dependency.objects.filter(parent_id__in=among(task_ids), state=DependencyState.MET)
    met.update(state=DependencyState.UNCHECKED)
    own = Dependency.objects.filter(task_id__in=among(task_ids))
    # Read first, as on MySQL a DELETE locks the parents that its subquery looks at.
    orphaned = own.exclude(Exists(Task.rows.filter(pk=OuterRef("parent_id"))))
    delete_by_id("bgtasks_dependency", list(orphaned.values_list("pk", flat=True)))
    own.update(state=DependencyState.UNCHECKED)
    return set(own.values_list("task_id", flat=True).distinct())


def _chain_below(task_id: int) -> list[int]:
    """Return a dependant of this task, one of that, and so on. It spares a query for each."""
    first = "(SELECT task_id FROM bgtasks_dependency WHERE parent_id = {} LIMIT 1)".format
    rows = fetch_by_index(f"""
        WITH RECURSIVE links(link, depth) AS (
            SELECT {first(task_id)}, 1
            UNION ALL
            SELECT {first("link")}, depth + 1 FROM links WHERE link > 0 AND depth < {_READ_AHEAD}
        )
        SELECT link FROM links WHERE link > 0""")
    return [link for (link,) in rows]


def _read_dependants(parent_ids: Collection[int]) -> dict[int, list[int]]:
    """Map each of these tasks to the tasks that wait for its success."""
    dependants: dict[int, list[int]] = {parent_id: [] for parent_id in parent_ids}
    for batch in batches(parent_ids):
        for task_id, parent_id, waiting_for, stored in fetch_by_index(f"""
            SELECT task_id, parent_id, waiting_for, terms
            FROM bgtasks_dependency JOIN bgtasks_task ON bgtasks_task.id = task_id
            WHERE parent_id IN ({id_list(batch)})"""):
            if waiting_for == WaitingFor.TASKS and not StoredOptions.decode(stored).even_if_failed:
                dependants[parent_id].append(task_id)
    return dependants


def _beyond(after: int, busy: set[int]) -> Iterator[str]:
    """Yield the conditions for an edge past the id `after` that touches no `busy` task."""
    if after:
        yield f"id > {after:d}"
    if ids := id_list(busy):
        yield f"task_id NOT IN ({ids}) AND parent_id NOT IN ({ids})"


def _lock_unchecked(*only: str) -> list[Edge]:
    """Lock a batch of the unchecked edges that meet the conditions in `only`."""
    conditions = ["state = 'unchecked'", f"task_id <> {rechecks.REMINDER}", *only]
    sql = f"""
        SELECT id, task_id, parent_id,
            (SELECT status FROM bgtasks_task WHERE bgtasks_task.id = parent_id)
        FROM bgtasks_dependency WHERE {" AND ".join(conditions)}
        ORDER BY id LIMIT {BATCH} {for_update(skip_locked=True)}"""
    return list(map(Edge._make, fetch(sql)))


def _lock_both_ends(edges: list[Edge]) -> tuple[dict[int, LockedTask], set[int]]:
    """Return the tasks that were locked by id, and the ids of those that others have locked."""
    # Under the dependant's lock, two workers cannot each miss the other's last edge.
    ids = {edge.task_id for edge in edges}
    # Under its lock a parent has either ended already, or will see `has_dependants` when it does.
    # Success is final, so that needs no lock.
    ids |= {edge.parent_id for edge in edges if edge.parent_status != Status.SUCCEEDED}
    tasks = {task.id: task for task in transitions.lock(ids)}
    # A claim that came for one of these in the meantime has skipped it.
    notify.wake({task.queue_name for task in tasks.values() if task.status == Status.READY})
    return tasks, enqueue.existing_ids(ids - tasks.keys())


def _check(edges: list[Edge]) -> tuple[int, set[int]]:
    """Mark edges met or pending. Return how many, and the locked tasks that held up the rest."""
    tasks, busy = _lock_both_ends(edges)
    states = defaultdict(list)
    new_parents, maybe_free = set(), {}
    to_end: dict[Status, dict[int, Problem]] = {Status.CANCELLED: {}, Status.FAILED: {}}
    for edge_id, task_id, parent_id, parent_status in edges:
        if task_id in busy or parent_id in busy:
            continue
        task, parent = tasks.get(task_id), tasks.get(parent_id)
        is_met = parent_status == Status.SUCCEEDED or (task is not None and _is_met(task, parent))
        states[DependencyState.MET if is_met else DependencyState.PENDING].append(edge_id)
        if task is None or task.waiting_for != WaitingFor.TASKS:
            continue
        if is_met:
            maybe_free[task_id] = task
        elif parent is None:
            to_end[Status.FAILED][task_id] = _parent_missing(parent_id)
        elif parent.status == Status.CANCELLED:
            to_end[Status.CANCELLED][task_id] = _parent_cancelled(parent_id)
        elif not parent.has_dependants:
            new_parents.add(parent_id)

    for state, edge_ids in states.items():
        sql = f"UPDATE bgtasks_dependency SET state = %s WHERE id IN ({id_list(edge_ids)})"
        execute(sql, [state.value])
    if new_parents:
        transitions.update(new_parents, has_dependants=True)
    for status, problems in to_end.items():
        # This very batch may have given one of them its first dependant.
        ending = [tasks.pop(pk)._replace(has_dependants=True) for pk in problems if pk in tasks]
        _end(ending, status, problems)
    _advance_if_free(maybe_free)
    return sum(map(len, states.values())), busy


def _is_met(task: LockedTask, parent: LockedTask | None) -> bool:
    if parent is not None and parent.status == Status.SUCCEEDED:
        return True
    return task.options.even_if_failed and (parent is None or parent.status in ENDED)


def _advance_if_free(tasks: Mapping[int, LockedTask]) -> None:
    """Advance those of the tasks whose edges are all met."""
    if not tasks:
        return
    # The subquery stops at a task's first unmet edge, however many parents it has.
    rows = fetch(f"""
        SELECT id FROM bgtasks_task WHERE id IN ({id_list(tasks)}) AND (
            SELECT 1 FROM bgtasks_dependency
            WHERE task_id = bgtasks_task.id AND state IN ('pending', 'unchecked') LIMIT 1
        ) IS NULL""")
    free = [tasks[task_id] for (task_id,) in rows]
    transitions.advance([task for task in free if task.due_in > 0], is_due=False)
    transitions.advance([task for task in free if task.due_in <= 0], is_due=True, run_after=Now())


@transactional
def _cancel(problems: Mapping[int, Problem]) -> None:
    _end(_lock_waiting(problems), Status.CANCELLED, problems)


def _lock_waiting(ids: Collection[int]) -> list[LockedTask]:
    tasks = transitions.lock(ids, wait=True)
    return [task for task in tasks if task.waiting_for == WaitingFor.TASKS]


def _end(tasks: list[LockedTask], status: Status, problems: Mapping[int, Problem]) -> None:
    transitions.add_errors({task.id: problems[task.id] for task in tasks})
    transitions.end(tasks, status)


def _parent_cancelled(parent_id: int) -> Problem:
    return Problem(_PARENT_CANCELLED, f"Task {parent_id}, which this needs, was cancelled.")


def _parent_missing(parent_id: int) -> Problem:
    message = f"Task {parent_id}, which this needs, was deleted. Retry to run without it."
    return Problem("DependencyMissing", message)
