"""Reads request bodies and query strings. Responses come from `presentation.serializers`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from django.core.exceptions import ValidationError as DjangoValidationError
from django.db import IntegrityError

from django_bgtasks import codec, options, validators
from django_bgtasks.api import fields
from django_bgtasks.api.fields import (
    Errors,
    QuerySerializer,
    StrictSerializer,
    ValidatedField,
    Values,
)
from django_bgtasks.api.parsers import parsed
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.exceptions import InvalidOption, Undecodable, Unstorable
from django_bgtasks.models import Schedule, Task
from django_bgtasks.presentation import arguments, filters, masking, serializers
from django_bgtasks.scheduling import timetable
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store import enqueue
from django_bgtasks.store.reports import listing
from django_bgtasks.task.definition import Definition

_NO_ARGUMENTS = {"args": msgspec.Raw(b"[]"), "kwargs": msgspec.Raw(b"{}")}
_TIME = "ISO 8601, in the project's zone if it has no offset."
_NAME_TAKEN = "Another schedule has this name."


def _choice(choices: Sequence[str], help_text: str, **more: Any) -> ValidatedField:
    """Return a field that takes one of `choices`, in any case."""

    def validate(value: object, what: str) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"{what} must be one of: {', '.join(choices)}.")
        return word

    return ValidatedField(validate, "string", help_text, enum=choices, **more)


class PageQuerySerializer(QuerySerializer):
    """Reads the parameters that every paged list takes."""

    cursor = ValidatedField(
        validators.text(200), "string", "Follow `next` rather than setting this."
    )
    page_size = ValidatedField(
        fields.page_size, "integer", "Results.", default=50, minimum=1, maximum=1000
    )


class TaskQuerySerializer(PageQuerySerializer):
    """Reads the filters and the order of a list of tasks."""

    ordering = _choice(listing.ORDERINGS, "A long list sorts by id or created_at.", default="-id")

    def get_fields(self) -> Values:
        return super().get_fields() | {
            name: ValidatedField(each.rule, "string", each.help)
            for name, each in filters.FILTERS.items()
        }


class ScheduleQuerySerializer(PageQuerySerializer):
    """Reads the filters of a list of schedules."""

    name = ValidatedField(validators.task_name, "string", "The schedule's name.")
    task_name = ValidatedField(validators.task_name, "string", "The task's name.")
    status = _choice(ScheduleStatus.values, "The schedule's status.")
    search = ValidatedField(validators.task_name, "string", "A part of the name.")


class NewTaskSerializer(StrictSerializer):
    """A task to enqueue: its name, its arguments and any options of `using()`."""

    name = ValidatedField(fields.marked_task, "string", "The task's name.", required=True)
    args = ValidatedField(fields.argument_texts, "array", "Positional arguments.")
    kwargs = ValidatedField(fields.argument_texts, "object", "Keyword arguments.")

    def get_fields(self) -> Values:
        return super().get_fields() | {
            name: ValidatedField(fields.option, f"{each.format.json_types} null", each.help)
            for name, each in options.USING.items()
        }

    def check_together(self, values: Values, errors: Errors) -> None:
        if not (definition := values.get("name")):
            return
        _convert_arguments(definition, values, errors)
        using = {name: value for name, value in values.items() if name in options.USING}
        # `using()` stops at the first option that does not fit the task, so go on without it.
        while "task" not in values:
            try:
                values["task"] = definition.task.using(**using)
            except InvalidOption as error:
                errors |= fields.by_field(error)
                if using.pop(error.option or "", None) is None:
                    return

    def create(self, validated_data: Values) -> Task:
        args, kwargs = validated_data["args"], validated_data["kwargs"]
        self.call = validated_data["task"].prepare(*args, **kwargs)
        return enqueue.enqueue(self.call)


class TaskChangeSerializer(StrictSerializer):
    """The status that a task should have."""

    ignored = serializers.TaskDetail.__struct_fields__
    status = ValidatedField(
        fields.task_status, "string", "Cancel, retry or end a sleep.", enum=["cancelled", "ready"]
    )


class MessageSerializer(StrictSerializer):
    """A value for the task's `wait_for()`."""

    name = ValidatedField(
        validators.value_name, "string", "The name that the task waits for.", required=True
    )
    value = ValidatedField(
        fields.storable,
        "object array string number boolean null",
        "What `wait_for()` returns.",
        default=None,
    )


class QueueChangeSerializer(StrictSerializer):
    """Whether a queue should be paused."""

    paused = ValidatedField(validators.flag, "boolean", "Start none of its tasks.", required=True)


class NewScheduleSerializer(StrictSerializer):
    """A whole schedule. It needs one of `cron`, `every` and `at`."""

    ignored = serializers.Schedule.__struct_fields__
    name = ValidatedField(
        fields.schedule_field, "string", "No two schedules share it.", required=True
    )
    task_name = ValidatedField(fields.marked_task, "string", "The task's name.", required=True)
    args = ValidatedField(fields.argument_texts, "array", "Positional arguments.")
    kwargs = ValidatedField(fields.argument_texts, "object", "Keyword arguments.")
    options = ValidatedField(fields.schedule_field, "object null", "Those of a task, for each run.")
    cron = ValidatedField(fields.schedule_field, "string null", "Five fields, or six with seconds.")
    every = ValidatedField(fields.schedule_field, "number string null", 'Seconds, or such as "5m".')
    at = ValidatedField(fields.schedule_field, "string null", _TIME)
    timezone = ValidatedField(fields.schedule_field, "string null", 'Such as "Europe/Berlin".')
    start_at = ValidatedField(fields.schedule_field, "string null", _TIME)
    end_at = ValidatedField(fields.schedule_field, "string null", _TIME)
    max_runs = ValidatedField(fields.schedule_field, "integer null", "Finish after so many runs.")
    overlap = ValidatedField(fields.schedule_field, "boolean", "Whether runs may overlap.")
    status = _choice(["on", "off"], "Switches the schedule on or off.")

    def defaults(self, data: Mapping[str, object]) -> Values:
        """Return the values of the fields that `data` may leave out."""
        nulls = dict.fromkeys(timetable.RULES.keys() - {"name", "task_name"})
        return nulls | _NO_ARGUMENTS | {"options": {}, "overlap": False, "status": "on"}

    def to_internal_value(self, data: Mapping[str, object]) -> Values:
        self.row = self.instance or Schedule()
        given = self.defaults(data) | dict(data.items())
        shown = msgspec.to_builtins(serializers.schedule(self.row)) if self.instance else {}
        if given.get("task_name", self.row.task_name) != self.row.task_name:
            shown = {name: shown[name] for name in shown if name not in _NO_ARGUMENTS}
        # A value that is sent back unchanged is not validated, as it may no longer be valid.
        for name in self.fields.keys() & given.keys() & shown.keys():
            if _is_same(parsed(given[name], name), shown[name]):
                del self.fields[name]
        return super().to_internal_value(given)

    def check_together(self, values: Values, errors: Errors) -> None:
        if values.keys() <= {"status"}:
            return  # Any schedule may be switched on or off. Other edits need more checks.
        if "name" in values:
            if Schedule.objects.filter(name=values["name"]).exclude(pk=self.row.pk).exists():
                errors["name"] = [_NAME_TAKEN]
        if "task_name" not in errors:
            self._check_call(values, errors)
        if errors.keys().isdisjoint(timetable.RULES):
            try:
                timetable.clean({k: values.get(k, getattr(self.row, k)) for k in timetable.RULES})
            except DjangoValidationError as error:
                errors |= fields.by_field(error)

    def _check_call(self, values: Values, errors: Errors) -> None:
        try:
            definition = values.get("task_name") or fields.marked_task(self.row.task_name, "")
        except ValueError:
            why = "is declared in code" if self.row.is_declared else "runs a task without api=True"
            errors["task_name"] = [f"This schedule {why}, so it can only be switched on or off."]
            return
        values["task_name"] = definition.name
        edited = _NO_ARGUMENTS.keys() & values.keys()
        call: Values = {"args": [], "kwargs": {}}
        if definition.name != self.row.task_name:
            # Nothing stored is kept: under other parameter names, old secrets might show.
            edited = set(call)
            # Nor may a hook that only code could name be handed another task.
            kept = values.get("options", self.row.options)
            for hook in filter(kept.get, options.HOOKS):
                try:
                    fields.marked_task(kept[hook], hook)
                except ValueError:
                    errors["options"] = [f"Its {hook} lacks api=True. Send options without it."]
        elif edited:
            with suppress(Undecodable):
                stored = codec.decode_call(self.row.payload, fetch=False)
                call["args"], call["kwargs"] = serializers.plain(stored)
        for name in edited & values.keys():
            if MASK.encode() in (text := msgspec.json.encode(values[name])):
                try:
                    values[name] = masking.unmask(arguments.load(text), call[name])
                except ValueError as error:
                    errors[name] = [str(error)]
            call[name] = values[name]
        if edited:
            _convert_arguments(definition, call, errors)
            values |= {name: call[name] for name in edited}

    def save(self, **kwargs: object) -> Schedule:
        for name, value in self.validated_data.items():
            setattr(self.row, name, value)
        try:
            self.row.save()
        except IntegrityError:
            raise fields.bad_request({"name": [_NAME_TAKEN]}) from None
        return self.row


class ScheduleChangeSerializer(NewScheduleSerializer):
    """The fields of a schedule to change."""

    name = ValidatedField(fields.schedule_field, "string", "No two schedules share it.")
    task_name = ValidatedField(fields.marked_task, "string", "A new task needs its arguments too.")

    def defaults(self, data: Mapping[str, object]) -> Values:
        # Setting one of these clears the other two.
        kinds = dict.fromkeys(["cron", "every", "at"])
        return kinds if any(data.get(kind) is not None for kind in kinds) else {}


def _convert_arguments(definition: Definition, values: Values, errors: Errors) -> None:
    """Convert `args` and `kwargs` in `values` by the task's annotations, or add to `errors`."""
    args, kwargs = values.get("args", []), values.get("kwargs", {})
    if errors.keys().isdisjoint(_NO_ARGUMENTS):
        try:
            texts = msgspec.json.encode(args), msgspec.json.encode(kwargs)
            values["args"], values["kwargs"] = arguments.from_json(definition, *texts)
            return
        except InvalidOption as error:
            errors |= fields.by_field(error)
    # One of the two is bad. See whether the other is too.
    parameters = arguments.parameters(definition)
    by_position = dict(zip(parameters, args, strict=False))
    for field, given in {"args": by_position, "kwargs": kwargs}.items():
        for name in sorted(given.keys() & parameters.keys()):
            try:
                parameters[name].from_json(msgspec.json.encode(given[name]))
            except ValueError as error:
                message = f"{definition.name} cannot take its argument {name!r}. {error}"
                errors.setdefault(field, [message])


def _is_same(given: object, shown: object) -> bool:
    try:
        # Unlike `==`, this tells true from 1.
        return codec.fingerprint(given) == codec.fingerprint(shown)
    except Unstorable:
        return False
