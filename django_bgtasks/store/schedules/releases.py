"""Bringing the schedules in line with the code, while several versions of it may be running.

Each schedule and each task belongs to the newest running release that has its name. So an old
worker that restarts during a deploy changes nothing, and after a rollback the old code takes over.
"""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from django_bgtasks import codec, registry
from django_bgtasks.db import clock, lock_waits
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import among, batches
from django_bgtasks.db.transactions import locking, transactional
from django_bgtasks.exceptions import InvalidOption, UnknownTask
from django_bgtasks.models import Release, Schedule, WorkerProcess
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store.schedules import declarations, editing, revising

logger = logging.getLogger(__name__)

# Code that returns after this long with no worker counts as new again.
_FORGET_AFTER = 86400.0


class Code:
    """What this process has imported."""

    def __init__(self) -> None:
        self.declared = declarations.collect()
        self.tasks = dict.fromkeys(registry.by_name, "")
        for name in self.tasks:
            # What is wrong with a task is told when a schedule is prepared for it.
            with suppress(InvalidOption, UnknownTask):
                self.tasks[name] = revising.fingerprint(registry.by_name[name])
        # A renamed task's schedule is renamed too, and must not fire under both names.
        self.successors = {
            alias: definition.name
            for alias in self.tasks
            if (definition := registry.by_name[alias]).name in self.declared
            and alias != definition.name
        }
        self.stamps = {name: codec.fingerprint(fields) for name, fields in self.declared.items()}
        parts = [*self.tasks.items(), *self.stamps.items()]
        self.fingerprint = codec.fingerprint(sorted(codec.fingerprint(part) for part in parts))


class Rivals(NamedTuple):
    """The names that other running releases have: newer ones, and any."""

    newer: set[str]
    any: set[str]


def enlist(code: Code, worker_id: int) -> int | None:
    """Say that a worker runs `code`. Return the release's id, or None if it has no row yet."""
    known = Release.objects.filter(fingerprint=code.fingerprint)
    if not known.update(seen_at=Now()):
        release = Release(
            fingerprint=code.fingerprint,
            task_names=sorted(code.tasks),
            schedule_names=sorted({*code.declared, *code.successors}),
            seen_at=Now(),
        )
        Release.objects.bulk_create([release], ignore_conflicts=True)
        Release.objects.filter(seen_at__lt=Now(-_FORGET_AFTER)).delete()
    release_id = known.values_list("pk", flat=True).get()
    is_enlisted = WorkerProcess.objects.filter(pk=worker_id).update(release_id=release_id)
    return release_id if is_enlisted else None


def running() -> set[int]:
    workers = WorkerProcess.objects.filter(is_stopping=False, release_id__isnull=False)
    return {release_id for release_id in workers.values_list("release_id", flat=True) if release_id}


@transactional
def declare(code: Code, own_id: int, lingering: Collection[int] = ()) -> tuple[Rivals, bool]:
    """Store the declared schedules that are this release's to say, and put the unclaimed to sleep.

    `lingering` releases count as running. Return the rivals for the names of tasks, and
    whether all is done: a schedule that someone has locked is left for another try.
    """
    # Workers that start together take turns.
    list(locking(Release.objects.order_by("pk"), skip_locked=False).values_list("pk"))
    others = list(Release.objects.filter(pk__in=among({*running(), *lingering} - {own_id})))

    def rivals(field: str) -> Rivals:
        newer = {name for each in others if each.pk > own_id for name in getattr(each, field)}
        return Rivals(newer, {name for each in others for name in getattr(each, field)})

    claimed = rivals("schedule_names")
    stored = Schedule.rows.filter(declaration__isnull=False, is_dormant=False)
    awake = dict(stored.values_list("name", "declaration"))
    stale = [n for n in code.declared if n not in claimed.newer and awake.get(n) != code.stamps[n]]
    done = [_store(code, names) for names in batches(stale, editing.BATCH)]
    unclaimed = (awake.keys() - claimed.any) | (awake.keys() & code.successors) - claimed.newer
    for names in batches(sorted(unclaimed - code.declared.keys()), editing.BATCH):
        free, is_all = editing.lock_free(stored.filter(name__in=names))
        done.append(is_all)
        if dormant := sorted(free.values_list("name", flat=True)):
            editing.hold(free, is_dormant=True, problem=None)
            logger.info(
                "No running code declares these schedules, so they lie dormant: %r", dormant
            )
    return rivals("task_names"), all(done)


def update_outdated(code: Code, rivals: Rivals, *, retry_broken: bool) -> bool:
    """Prepare anew the schedules that other code prepared, and set aside those of unknown tasks.

    Return whether all is done, as `declare` does.
    """
    done = []
    active = Schedule.rows.filter(status=ScheduleStatus.ON, is_dormant=False)
    groups = set(active.values_list("task_name", "prepared_for").distinct())
    if retry_broken:
        broken = active.filter(problem__isnull=False).values_list("task_name", flat=True)
        groups |= {(name, "") for name in broken.distinct()}
    for name in sorted({name for name, stamp in groups if stamp != code.tasks.get(name)}):
        rows = active.filter(task_name=name)
        if name in code.tasks and name not in rivals.newer:
            due = ~Q(prepared_for=code.tasks[name]) | Q(problem__isnull=False)
            ids = rows.filter(due).values_list("pk", flat=True)
            done += [_prepare_anew(code, batch) for batch in batches(ids, editing.BATCH)]
        elif name not in rivals.any:
            done.append(_set_aside_unknown(rows.filter(problem=None), name))
    return all(done)


@transactional
def _set_aside_unknown(rows: "QuerySet[Schedule]", task_name: str) -> bool:
    free, is_all = editing.lock_free(rows)
    advice = registry.unknown_advice(task_name)
    editing.set_aside(free, f"{advice} The schedule goes on once a worker knows it.")
    return is_all


@transactional
def _prepare_anew(code: Code, ids: Iterable[int]) -> bool:
    free, is_all = editing.lock_free(Schedule.rows.filter(pk__in=among(ids)))
    rows, now = list(free), clock.now()
    for row in rows:
        _revise(code, row, {"task_name"}, now)
    editing.write(rows)
    return is_all


def _store(code: Code, names: list[str]) -> bool:
    now = clock.now()
    known = Schedule.rows.filter(name__in=names)
    free, _ = editing.lock_free(known)
    rows = {row.name: row for row in free}
    locked = set(known.values_list("name", flat=True)) - rows.keys()
    former = Schedule.rows.filter(name__in=code.successors, status=ScheduleStatus.OFF)
    were_off = {code.successors[name] for name in former.values_list("name", flat=True)}
    new = []
    for name in names:
        if name in locked:
            continue
        if (row := rows.get(name)) is None:
            status = ScheduleStatus.OFF if name in were_off else ScheduleStatus.ON
            new.append(row := Schedule(status=status))
        changed = revising.assign(row, code.declared[name])
        row.declaration, row.is_dormant = code.stamps[name], False
        _revise(code, row, {*changed, "task_name"}, now)
    editing.write(list(rows.values()))
    # A caller may be making a schedule of the same name.
    blocked = lock_waits.skip_blocked(Schedule.rows.bulk_create, new)
    return not (locked or blocked)


def _revise(code: Code, row: "Schedule", changed: set[str], now: datetime) -> None:
    """One schedule that no longer fits the code must not keep the others from being stored."""
    known = row.problem
    try:
        revising.revise(row, changed, now)
    except ValidationError as error:
        row.problem, row.prepared_for = " ".join(error.messages), code.tasks.get(row.task_name, "")
        revising.retime(row, changed)
        row.next_run_at, row.owed_at = None, row.next_run_at or row.owed_at
        if row.problem != known:
            logger.error("The schedule %r is set aside. %s", row.name, row.problem)
