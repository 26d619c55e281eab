"""Validates a schedule and derives its call, status and next tick. Nothing here writes a row."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.core.exceptions import ValidationError

from django_bgtasks import codec, registry, validators
from django_bgtasks.db import clock
from django_bgtasks.exceptions import InvalidOption, Undecodable, UnknownTask, Unstorable
from django_bgtasks.models import Schedule
from django_bgtasks.scheduling import timetable
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store.calls import Call

# How long after its time a tick still counts as on time.
GRACE = timedelta(seconds=5)

# The fields that `set_next_tick` and `prepare_call` set.
STATE_FIELDS = ("status", "next_run_at", "owed_at", "problem", "is_dormant")
PREPARED_FIELDS = ("task_name", "payload", "call", "prepared_for")

# Only code can change these in a schedule that it declares.
_DEFINITION = frozenset({*timetable.RULES, "args", "kwargs"})
_EDITABLE = _DEFINITION | {"status", "run_count", "next_run_at"}
_MOVES_NEXT_TICK = frozenset({"cron", "every", "at", "timezone", "start_at"})
_OUTDATES_CALL = frozenset({"task_name", "args", "kwargs", "options", "status"})

_decode_call = msgspec.json.Decoder(Call).decode


def validate_new(row: Schedule, now: datetime) -> None:
    validate(row, _EDITABLE if row.next_run_at else _EDITABLE - {"next_run_at"}, now)


def apply_edit(row: Schedule, changes: Mapping[str, object], now: datetime) -> None:
    """Make a person's `changes` to `row`, and validate it."""
    if unknown := sorted(set(changes) - _EDITABLE):
        hint = validators.suggest(unknown[0], _EDITABLE)
        raise ValidationError(f"A schedule has no {unknown[0]!r} that can be changed. {hint}")
    changed = assign(row, changes)
    if row.is_declared and (fixed := sorted(changed & _DEFINITION)):
        message = "This schedule is declared in code. Change it there, or disable it and add one."
        raise ValidationError(dict.fromkeys(fixed, message))
    validate(row, changed, now)


def assign(row: Schedule, values: Mapping[str, object]) -> set[str]:
    """Set `values` on `row` and return the names that changed. Another spelling is no change."""
    changed = {name for name in values if not _is_same(row, name, values[name])}
    for name in changed:
        setattr(row, name, values[name])
    return changed


def validate(row: Schedule, changed: Collection[str], now: datetime) -> None:
    """Clean the `changed` fields and update what depends on them, or raise `ValidationError`."""
    _cleaned(row, "task_name", validators.unbound)
    if "status" in changed:
        row.status = _cleaned(row, "status", _on_or_off)
    if "run_count" in changed:
        row.run_count = _cleaned(row, "run_count", validators.whole_number(0))
    if "next_run_at" in changed and row.next_run_at is not None:
        row.next_run_at = _cleaned(row, "next_run_at", timetable.instant)
    # However broken a schedule is, it can be switched off.
    if row.status != ScheduleStatus.OFF or set(changed) - {"status"}:
        cleaned = timetable.clean({name: getattr(row, name) for name in timetable.RULES})
        for name, value in cleaned.items():
            setattr(row, name, clock.as_shown(value) if isinstance(value, datetime) else value)
        # Workers keep the call up to date only while the schedule is on.
        is_current = row.call and not row.problem and row.status == ScheduleStatus.ON
        if not (is_current and _OUTDATES_CALL.isdisjoint(changed)):
            prepare_call(row)
    reschedule(row, changed, now)


def reschedule(row: Schedule, changed: Collection[str], now: datetime) -> None:
    """Set the status and the next tick that follow from the `changed` fields."""
    drop_outdated_tick(row, changed)
    set_next_tick(row, row.next_run_at or row.owed_at or _first_tick(row, now))


def drop_outdated_tick(row: Schedule, changed: Collection[str]) -> None:
    """Drop the next tick if it came from a rule that has changed. Any other edit keeps it."""
    is_outdated = "at" in changed if row.at else not _MOVES_NEXT_TICK.isdisjoint(changed)
    if is_outdated and "next_run_at" not in changed:
        row.owed_at, row.next_run_at = None, row.at


def set_next_tick(row: Schedule, tick: datetime | None) -> None:
    """Make `tick` the next one, or end the schedule if it has no run left."""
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


def prepare_call(row: Schedule) -> None:
    """Put a ready-made call in `row`, as the process that fires it imports no task code."""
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
        # Runs keep the middleware context (a tenant, say) of the schedule's author, not its editor.
        call.options = call.options.with_captured(_captured_context(row))
    row.task_name, row.problem = definition.name, None
    row.prepared_for = task_fingerprint(definition.name)
    row.payload, call.payload = call.payload, ""
    row.call = msgspec.json.encode(call).decode()


def prepared_call(row: Schedule, payload: str) -> Call:
    """Return the call that `prepare_call` put in `row`, ready to enqueue."""
    call = _decode_call(row.call)
    call.options, call.payload = msgspec.structs.replace(call.options, schedule_id=row.pk), payload
    return call


def task_fingerprint(task_name: str) -> str:
    """Return a hash of all in a task's declaration that a prepared call depends on."""
    definition = registry.find(task_name)
    parameters = definition.signature.parameters.values()
    shape = [(each.name, int(each.kind), each.default is each.empty) for each in parameters]
    templates = [definition.declared.get(name) for name in ("unique", "limit_key")]
    if fair_key := definition.declared.get("fair_key"):
        templates.append(fair_key)
    enqueue_options = msgspec.json.encode(definition.enqueue_options({})).decode()
    return codec.fingerprint([enqueue_options, shape, templates])


def unambiguous(value: object) -> object:
    """Make a datetime aware, as with `USE_TZ = False` the times of a repeated hour are equal."""
    return clock.aware(value) if isinstance(value, datetime) else value


def _first_tick(row: Schedule, now: datetime) -> datetime | None:
    if row.status == ScheduleStatus.OFF:
        return None
    times, last = row.timetable, row.last_run_at and clock.aware(row.last_run_at)
    if times.at:
        return None if last and last >= times.at else times.at
    # `start_at=now()` has just passed by the time it gets here.
    if times.start_at and not last and now - GRACE <= times.start_at <= now:
        now = times.start_at - timedelta.resolution
    return times.next_after(now)


def _is_same(row: Schedule, name: str, value: object) -> bool:
    try:
        return _normalised(name, getattr(row, name)) == _normalised(name, value)
    except (TypeError, ValueError):
        return False


def _normalised(name: str, value: object) -> object:
    validators.unbound(value, name)
    if name in ("args", "kwargs"):
        return codec.encode(list(value) if isinstance(value, tuple) else value)
    return timetable.clean_field(name, value) if name in timetable.RULES else unambiguous(value)


def _captured_context(row: Schedule) -> str | None:
    try:
        return _decode_call(row.call).options.stored.captured
    except msgspec.DecodeError:
        return None


def _on_or_off(value: object, what: str) -> str:
    if (status := str(value).strip().lower()) not in (ScheduleStatus.ON, ScheduleStatus.OFF):
        raise ValueError(f'{what} can be set to "on" or "off", not {value!r:.100}.')
    return status


def _cleaned(row: Schedule, name: str, rule: validators.Validator) -> Any:
    try:
        return rule(getattr(row, name), name)
    except (TypeError, ValueError) as error:
        raise ValidationError({name: str(error)}) from None
