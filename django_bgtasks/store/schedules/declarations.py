"""Keeps the schedules in line with the code, which declares them on decorators and in settings.

During a deploy several releases of the code run at once. Each schedule and each task follows the
newest running release that has its name. So an old worker that restarts changes nothing, and after
a rollback the old code takes over.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from django_bgtasks import codec, registry, validators
from django_bgtasks.conf import settings
from django_bgtasks.db import clock
from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import among, batches
from django_bgtasks.db.transactions import locking, skip_blocked, transactional
from django_bgtasks.exceptions import InvalidOption, UnknownTask, Unstorable
from django_bgtasks.models import Release, Schedule, WorkerProcess
from django_bgtasks.scheduling import timetable
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store.schedules import editing, validation

logger = logging.getLogger(__name__)

# The cleaned fields of a `Schedule`, with `args` and `kwargs` encoded as its `payload`.
Declaration = dict[str, Any]

_SETTING_KEYS = {*timetable.RULES, "args", "kwargs"} - {"name"}
# A release that comes back after this many seconds without a worker counts as new again.
_FORGET_AFTER = 86400.0


def in_settings() -> dict[str, Declaration]:
    """Read `BGTASKS["SCHEDULES"]` without importing any task, or raise `InvalidOption`."""
    found: dict[str, Declaration] = {}
    for name, given in settings.SCHEDULES.items():
        try:
            declaration = _read(name, given)
            if found.setdefault(declaration["name"], declaration) is not declaration:
                raise ValidationError("Another entry has the same name.")
        except ValidationError as error:
            raise InvalidOption(f"{where(name)}: {' '.join(error.messages)}") from None
    return found


def where(name: object) -> str:
    """Name an entry of the setting, for an error message."""
    return f"BGTASKS['SCHEDULES'][{name!r}]"


def _on_decorators() -> dict[str, Declaration]:
    return {
        each.name: _read(each.name, {"task_name": each.name, kind: each.declared[kind]})
        for each in registry.definitions()
        for kind in ("cron", "every")
        if each.declared.get(kind)
    }


def _read(name: str, given: object) -> Declaration:
    if not isinstance(given, Mapping):
        example = {"task_name": "shop.tasks.clean_up", "cron": "0 3 * * *"}
        raise ValidationError(f"It must be a dict such as {example}, not {given!r:.100}.")
    for key in given:
        if key not in _SETTING_KEYS:
            hint = validators.suggest(key, _SETTING_KEYS)
            raise ValidationError(f"A schedule has no {key!r}. {hint}")
    fields = timetable.clean({**given, "name": name})
    args, kwargs = timetable.clean_arguments(given.get("args"), given.get("kwargs"))
    try:
        return fields | {"payload": codec.encode_call(args, kwargs)}
    except Unstorable as error:
        raise ValidationError(f"Argument {error.argument!r}: {error}") from None


class LocalRelease:
    """Describes the tasks and declared schedules that this process has imported."""

    def __init__(self) -> None:
        adopted = {name: _read(name, given) for name, given in registry.schedules.items()}
        self.declarations = _on_decorators() | adopted | in_settings()
        # The fingerprint of each declaration and of each task, by name.
        self.schedules = {name: codec.fingerprint(each) for name, each in self.declarations.items()}
        self.tasks = dict.fromkeys(registry.by_name, "")
        for name in self.tasks:
            # A task's errors are reported when a schedule's call is prepared.
            with suppress(InvalidOption, UnknownTask):
                self.tasks[name] = validation.task_fingerprint(name)
        # New names by old. A schedule is renamed with its task, and must not fire under both names.
        self.renamed = {
            alias: name
            for alias in self.tasks
            if (name := registry.by_name[alias].name) != alias and name in self.schedules
        }
        # The names that an operator's schedule has, and that were logged for it.
        self.reported_clashes: set[str] = set()
        parts = [*self.tasks.items(), *self.schedules.items()]
        self.fingerprint = codec.fingerprint(sorted(codec.fingerprint(part) for part in parts))


class NamesElsewhere(NamedTuple):
    """Holds the names of the tasks, or of the schedules, that other running releases have."""

    in_newer: set[str]
    in_any: set[str]


def register_release(local: LocalRelease, worker_id: int) -> int | None:
    """Record that a worker runs `local`. Return the release's id, or None if it has no row yet."""
    known = Release.objects.filter(fingerprint=local.fingerprint)
    if not known.update(seen_at=Now()):
        release = Release(
            fingerprint=local.fingerprint,
            task_names=sorted(local.tasks),
            schedule_names=sorted({*local.schedules, *local.renamed}),
            seen_at=Now(),
        )
        Release.objects.bulk_create([release], ignore_conflicts=True)
        Release.objects.filter(seen_at__lt=Now(-_FORGET_AFTER)).delete()
    release_id = known.values_list("pk", flat=True).get()
    has_row = WorkerProcess.objects.filter(pk=worker_id).update(release_id=release_id)
    return release_id if has_row else None


def running_releases() -> set[int]:
    workers = WorkerProcess.objects.filter(is_stopping=False, release_id__isnull=False)
    return {release_id for release_id in workers.values_list("release_id", flat=True) if release_id}


def name_clashes() -> QuerySet[Schedule]:
    """Return the schedules made at run time whose names keep a declared one from being stored."""
    releases = Release.objects.order_by("-seen_at").values_list("schedule_names", flat=True)
    running = running_releases()
    current = releases.filter(pk__in=among(running)) if running else releases[:1]
    names = {name for declared in current for name in declared}
    return Schedule.objects.filter(declaration=None, name__in=names).order_by("name")


@transactional
def store_declared(
    local: LocalRelease, own_id: int, also_running: Collection[int] = ()
) -> tuple[NamesElsewhere, bool]:
    """Store the schedules that follow this release, and make dormant those that none declares.

    Return the task names of the other releases, and whether all was done. A schedule that
    someone has locked is left for the next call.
    """
    # This lock makes workers that start together go one at a time.
    list(locking(Release.objects.order_by("pk"), skip_locked=False).values_list("pk"))
    other_ids = {*running_releases(), *also_running} - {own_id}
    others = list(Release.objects.filter(pk__in=among(other_ids)))

    def names_elsewhere(field: str) -> NamesElsewhere:
        newer = {name for each in others if each.pk > own_id for name in getattr(each, field)}
        return NamesElsewhere(newer, {name for each in others for name in getattr(each, field)})

    in_newer, in_any = names_elsewhere("schedule_names")
    active = Schedule.rows.filter(declaration__isnull=False, is_dormant=False)
    stored = dict(active.values_list("name", "declaration"))
    changed = [
        name
        for name, fingerprint in local.schedules.items()
        if stored.get(name) != fingerprint and name not in in_newer
    ]
    replaced = (stored.keys() & local.renamed) - in_newer
    undeclared = ((stored.keys() - in_any) | replaced) - local.schedules.keys()
    done = [_store(local, names) for names in batches(changed, editing.BATCH)]
    for names in batches(sorted(undeclared), editing.BATCH):
        done.append(_make_dormant(active.filter(name__in=names)))
    return names_elsewhere("task_names"), all(done)


def update_outdated(local: LocalRelease, tasks: NamesElsewhere, *, retry_broken: bool) -> bool:
    """Prepare again the calls that other code prepared, and set aside schedules of unknown tasks.

    Return whether all was done, as `store_declared` does.
    """
    done = []
    active = Schedule.rows.filter(status=ScheduleStatus.ON, is_dormant=False)
    prepared = set(active.values_list("task_name", "prepared_for").distinct())
    if retry_broken:
        broken = active.filter(problem__isnull=False).values_list("task_name", flat=True)
        prepared |= {(name, "") for name in broken.distinct()}
    outdated = {name for name, fingerprint in prepared if fingerprint != local.tasks.get(name)}
    for name in sorted(outdated):
        rows = active.filter(task_name=name)
        if name in local.tasks and name not in tasks.in_newer:
            needs_it = ~Q(prepared_for=local.tasks[name]) | Q(problem__isnull=False)
            ids = rows.filter(needs_it).values_list("pk", flat=True)
            done += [_prepare_again(local, batch) for batch in batches(ids, editing.BATCH)]
        elif name not in tasks.in_any:
            done.append(_set_aside_unknown(rows.filter(problem=None), name))
    return all(done)


def _store(local: LocalRelease, names: list[str]) -> bool:
    """Create or update the declared schedules with these names. An operator's stays as it is."""
    now = clock.now()
    existing = Schedule.rows.filter(name__in=names)
    rows = {row.name: row for row in _try_lock(existing)[0]}
    busy = set(existing.values_list("name", flat=True)) - rows.keys()
    # A schedule that was switched off stays off under its new name.
    former = Schedule.rows.filter(name__in=local.renamed, status=ScheduleStatus.OFF)
    were_off = {local.renamed[name] for name in former.values_list("name", flat=True)}
    new = []
    for name in names:
        if name in busy:
            continue
        if (row := rows.get(name)) is None:
            status = ScheduleStatus.OFF if name in were_off else ScheduleStatus.ON
            new.append(row := Schedule(status=status))
        elif not row.is_declared:
            _report_clash(local, name)
            continue
        changed = validation.assign(row, local.declarations[name])
        row.declaration, row.is_dormant = local.schedules[name], False
        _validate_or_set_aside(local, row, {*changed, "task_name"}, now)
    editing.write(list(rows.values()))
    # A caller's open transaction may be creating a schedule of the same name.
    blocked = skip_blocked(Schedule.rows.bulk_create, new)
    return not (busy or blocked)


def _report_clash(local: LocalRelease, name: str) -> None:
    if name not in local.reported_clashes:
        local.reported_clashes.add(name)
        logger.error(
            "The schedule %r that the code declares does not run, as one of that name was made at "
            "run time. Rename or delete either.",
            name,
        )


def _make_dormant(rows: QuerySet[Schedule]) -> bool:
    locked, is_all = _try_lock(rows)
    if names := sorted(locked.values_list("name", flat=True)):
        editing.suspend(locked, is_dormant=True, problem=None)
        logger.info("No running code declares these schedules, so they lie dormant: %r", names)
    return is_all


@transactional
def _set_aside_unknown(rows: QuerySet[Schedule], task_name: str) -> bool:
    locked, is_all = _try_lock(rows)
    advice = registry.unknown_advice(task_name)
    editing.set_aside(locked, f"{advice} The schedule goes on once a worker knows it.")
    return is_all


@transactional
def _prepare_again(local: LocalRelease, ids: Iterable[int]) -> bool:
    locked, is_all = _try_lock(Schedule.rows.filter(pk__in=among(ids)))
    rows, now = list(locked), clock.now()
    for row in rows:
        _validate_or_set_aside(local, row, {"task_name"}, now)
    editing.write(rows)
    return is_all


def _validate_or_set_aside(
    local: LocalRelease, row: Schedule, changed: set[str], now: datetime
) -> None:
    """Note a validation error in the row, so that it does not keep the others from being stored."""
    old_problem = row.problem
    try:
        validation.validate(row, changed, now)
    except ValidationError as error:
        row.problem, row.prepared_for = " ".join(error.messages), local.tasks.get(row.task_name, "")
        validation.drop_outdated_tick(row, changed)
        row.next_run_at, row.owed_at = None, row.next_run_at or row.owed_at
        if row.problem != old_problem:
            logger.error("The schedule %r is set aside. %s", row.name, row.problem)


def _try_lock(rows: QuerySet[Schedule]) -> tuple[QuerySet[Schedule], bool]:
    """Lock those of `rows` that nobody else has locked. Return them, and whether that is all."""
    wanted = set(rows.values_list("pk", flat=True))
    locked = set(locking(rows.filter(pk__in=among(wanted))).values_list("pk", flat=True))
    return Schedule.rows.filter(pk__in=among(locked)), locked == wanted
