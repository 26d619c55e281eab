"""Checking a schedule's fields, and working out what follows from them. Nothing is written."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import msgspec
from django.core.exceptions import ValidationError

from django_bgtasks import codec, options, registry
from django_bgtasks.db import clock
from django_bgtasks.exceptions import InvalidOption, Undecodable, UnknownTask, Unstorable
from django_bgtasks.scheduling import timetable
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store.calls import Call

if TYPE_CHECKING:
    from django_bgtasks.models import Schedule

# How long after its time a tick still counts as on time.
LATENESS = timedelta(seconds=5)

# What a declaration in code sets, and what can be changed besides.
DEFINITION = frozenset({*timetable.RULES, "args", "kwargs"})
EDITABLE = DEFINITION | {"status", "run_count", "next_run_at"}
_TIMING = frozenset({"cron", "every", "at", "timezone", "start_at"})
_CALL = frozenset({"task_name", "args", "kwargs", "options"})
# What `settle` and `prepare` set.
SETTLED = ("status", "next_run_at", "owed_at", "problem", "is_dormant")
PREPARED = ("task_name", "payload", "call", "prepared_for")

_decode_call = msgspec.json.Decoder(Call).decode


def validate_new(row: "Schedule", now: datetime) -> None:
    given = {"next_run_at"} if row.next_run_at else set()
    revise(row, {*DEFINITION, "status", "run_count", *given}, now)


def revise(row: "Schedule", changed: Collection[str], now: datetime) -> None:
    """Check what has changed in `row`, and work out all that follows. This writes nothing."""
    _checked("task_name", options.unbound, row.task_name)
    if "status" in changed:
        row.status = _checked("status", _switch, row.status)
    if "run_count" in changed:
        row.run_count = _checked("run_count", options.whole_number(0), row.run_count)
    if "next_run_at" in changed and row.next_run_at is not None:
        row.next_run_at = _checked("next_run_at", timetable.instant, row.next_run_at)
    # However broken a schedule is, it can be switched off.
    if row.status != ScheduleStatus.OFF or set(changed) - {"status"}:
        _assign(row, timetable.clean({name: getattr(row, name) for name in timetable.RULES}))
        # Workers keep only the schedules that are on in line with the code.
        is_current = row.call and not row.problem and row.status == ScheduleStatus.ON
        if not (is_current and _CALL.isdisjoint(changed)) or "status" in changed:
            prepare(row)
    retime(row, changed)
    settle(row, row.next_run_at or row.owed_at or _first_tick(row, now))


def retime(row: "Schedule", changed: Collection[str]) -> None:
    """Drop the next tick if it came from a rule that has changed. Any other edit keeps it."""
    if not _TIMING.isdisjoint(changed) and "next_run_at" not in changed:
        row.owed_at, row.next_run_at = None, row.at


def prepare(row: "Schedule") -> None:
    """Store in `row` all that firing needs, as housekeeping has no task code to ask."""
    kwargs = None
    try:
        definition = registry.find(row.task_name)
        args, kwargs = timetable.clean_arguments(row.args, row.kwargs)
        call = definition.task.using(**row.options).prepare(*args, **kwargs)
    except UnknownTask as error:
        raise ValidationError({"task_name": str(error)}) from None
    except InvalidOption as error:
        raise ValidationError({"options": str(error)}) from None
    except (TypeError, Undecodable, Unstorable) as error:
        raise ValidationError({"kwargs" if kwargs else "args": str(error)}) from None
    if not row._state.adding:
        # The runs belong to whoever made the schedule, say a tenant, and not to who edits it.
        call.options = call.options.with_captured(_captured(row))
    row.task_name, row.prepared_for, row.problem = definition.name, fingerprint(definition), None
    row.payload, call.payload = call.payload, ""
    row.call = msgspec.json.encode(call).decode()


def fingerprint(definition: Any) -> str:
    """Stand for all of a task's code that goes into a prepared call."""
    resolved, known = vars(definition).get("fingerprinted", (None, ""))
    if resolved is not definition.resolved:
        parameters = definition.signature.parameters.values()
        shape = [(each.name, int(each.kind), each.default is each.empty) for each in parameters]
        templates = [definition.declared.get(name) for name in ("unique", "limit_key")]
        enqueue_options = msgspec.json.encode(definition.enqueue_options({})).decode()
        known = codec.fingerprint([enqueue_options, shape, templates])
        definition.fingerprinted = definition.resolved, known
    return str(known)


def settle(row: "Schedule", tick: datetime | None) -> None:
    """Set the status and `next_run_at` of a schedule whose next tick, if any, is `tick`."""
    if row.status == ScheduleStatus.OFF:
        tick = row.problem = None
    elif (row.max_runs and row.run_count >= row.max_runs) or (row.at and tick is None):
        row.status, tick = ScheduleStatus.FINISHED, None
    elif tick is None or not row.timetable.covers(clock.aware(tick)):
        row.status, tick = ScheduleStatus.EXPIRED, None
    else:
        row.status = ScheduleStatus.ON
    tick = tick and clock.as_shown(clock.aware(tick))
    row.next_run_at, row.owed_at = (None, tick) if row.problem or row.is_dormant else (tick, None)


def apply(row: "Schedule", changes: Mapping[str, Any], now: datetime) -> None:
    """Make a person's `changes` to `row`. A value that is only spelled anew is no change."""
    if unknown := sorted(set(changes) - EDITABLE):
        hint = options.suggest(unknown[0], EDITABLE)
        raise ValidationError(f"A schedule has no {unknown[0]!r} that can be changed. {hint}")
    changed = assign(row, changes)
    if row.is_declared and (fixed := sorted(changed & DEFINITION)):
        message = "This schedule is declared in code. Change it there, or disable it and add one."
        raise ValidationError(dict.fromkeys(fixed, message))
    revise(row, changed, now)


def assign(row: "Schedule", values: Mapping[str, Any]) -> set[str]:
    """Set `values` on `row`, and return the names of those that differ from what it had."""
    changed = {name for name in values if not _is_same(row, name, values[name])}
    for name in changed:
        setattr(row, name, values[name])
    return changed


def call_of(row: "Schedule", payload: str) -> Call:
    call = _decode_call(row.call)
    call.options, call.payload = msgspec.structs.replace(call.options, schedule_id=row.pk), payload
    return call


def _first_tick(row: "Schedule", now: datetime) -> datetime | None:
    if row.status == ScheduleStatus.OFF:
        return None
    times, last = row.timetable, row.last_run_at and clock.aware(row.last_run_at)
    if times.at:
        return None if last and last >= times.at else times.at
    # `start_at=now()` has just passed by the time it gets here.
    if times.start_at and not last and now - LATENESS <= times.start_at <= now:
        now = times.start_at - timedelta.resolution
    return times.next_after(now)


def _assign(row: "Schedule", cleaned: Mapping[str, Any]) -> None:
    for name, value in cleaned.items():
        setattr(row, name, clock.as_shown(value) if isinstance(value, datetime) else value)


def _is_same(row: "Schedule", name: str, value: Any) -> bool:
    try:
        return bool(_comparable(name, getattr(row, name)) == _comparable(name, value))
    except (TypeError, ValueError):
        return False


def _comparable(name: str, value: Any) -> Any:
    options.unbound(value, name)
    if name in ("args", "kwargs"):
        return codec.encode(list(value) if isinstance(value, tuple) else value)
    return timetable.clean_field(name, value) if name in timetable.RULES else exact(value)


def exact(value: Any) -> Any:
    """With `USE_TZ = False`, the two passes of a repeated hour would compare as equal."""
    return clock.aware(value) if isinstance(value, datetime) else value


def _captured(row: "Schedule") -> str | None:
    try:
        return _decode_call(row.call).options.stored.captured
    except msgspec.DecodeError:
        return None


def _switch(value: object, what: str) -> str:
    if (status := str(value).strip().lower()) not in (ScheduleStatus.ON, ScheduleStatus.OFF):
        raise ValueError(f'{what} can be set to "on" or "off", not {value!r:.100}.')
    return status


def _checked(name: str, rule: options.Rule, value: object) -> Any:
    try:
        return rule(value, name)
    except (TypeError, ValueError) as error:
        raise ValidationError({name: str(error)}) from None
