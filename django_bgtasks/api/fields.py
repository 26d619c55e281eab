"""Provides the base classes of the API's serializers, and validators for single fields."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import msgspec
from django.core.exceptions import ValidationError as DjangoValidationError
from drf_spectacular.utils import extend_schema_field
from rest_framework.fields import Field, SkipField, empty
from rest_framework.serializers import Serializer, ValidationError

from django_bgtasks import codec, options, registry, validators
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.presentation import arguments, filters
from django_bgtasks.scheduling import timetable
from django_bgtasks.task.definition import Definition

Values = dict[str, Any]
Errors = dict[str, list[str]]


class ValidatedField(Field[object, object, object, object]):
    """Checks a field with the same validator as Python code and the command line use.

    `types` names its JSON types for the OpenAPI schema, and `schema` adds other keywords.
    """

    def __init__(
        self, validator: validators.Validator, types: str, help_text: str, **schema: Any
    ) -> None:
        required, default = schema.pop("required", False), schema.pop("default", empty)
        super().__init__(help_text=help_text, required=required, default=default)
        self.validator = validator
        schema["type"] = types.split() if " " in types else types
        extend_schema_field(schema)(self)  # type: ignore[type-var]

    def run_validation(self, data: object = empty) -> object:
        if data is empty:
            return super().run_validation(data)
        try:
            # The validator also decides what null means.
            return self.validator(data, str(self.field_name))
        except (TypeError, ValueError) as error:
            raise ValidationError(str(error)) from None

    def to_representation(self, value: object) -> object:
        return value


class StrictSerializer(Serializer[Any]):
    """Refuses unknown fields, and names every bad field in one answer."""

    # A client may send back what it fetched, so these fields are accepted too.
    ignored: ClassVar[Collection[str]] = ()
    noun = "field"

    def to_internal_value(self, data: Mapping[str, object]) -> Values:
        values, errors, known = {}, {}, [*self.fields, *self.ignored]
        # Each suggestion takes a while, and a body may hold many thousands of names.
        for name in [name for name in data if name not in known][:50]:
            hint = validators.suggest(name, known) if known else "This list takes none."
            errors[name] = [f"There is no such {self.noun}. {hint}"]
        for name, field in self.fields.items():
            try:
                values[name] = field.run_validation(data.get(name, empty))
            except ValidationError as error:
                errors[name] = [str(message) for message in error.detail]
            except SkipField:
                pass
        self.check_together(values, errors)
        if errors:
            raise bad_request(errors)
        return values

    def check_together(self, values: Values, errors: Errors) -> None:
        """Check the good `values` together. Unlike `validate()`, this runs despite `errors`."""


class QuerySerializer(StrictSerializer):
    """Reads a query string. It is strict because a misspelt filter must not list everything."""

    noun = "parameter"

    def to_internal_value(self, data: Any) -> Values:
        given = {name: ",".join(filter(str.strip, data.getlist(name))) for name in data}
        given.pop("format", None)  # DRF's clients add it.
        # A blank parameter counts as absent.
        return super().to_internal_value(
            {k: v for k, v in given.items() if v or k not in self.fields}
        )

    def check_together(self, values: Values, errors: Errors) -> None:
        for name in self.fields.keys() - {"status"}:
            if len(self.initial_data.getlist(name)) > 1:
                errors[name] = ["Give this parameter once."]


def by_field(error: InvalidOption | DjangoValidationError) -> Errors:
    if isinstance(error, InvalidOption):
        return {error.option or "__all__": [str(error)]}
    return error.message_dict if hasattr(error, "error_dict") else {"__all__": error.messages}


def bad_request(errors: Errors) -> ValidationError:
    """Return the error for a 400. Its names and messages quote the input, so they are cut short."""
    return ValidationError({name[:100]: [text[:1000] for text in errors[name]] for name in errors})


def page_size(value: object, what: str) -> object:
    return validators.whole_number(1, 1000)(filters.number(value), what)


def marked_tasks() -> dict[str, Definition]:
    """Return the tasks that are marked `api=True`, by name."""
    registry.discover()
    return {each.name: each for each in registry.definitions() if each.declared.get("api")}


def marked_task(value: object, what: str) -> Definition:
    """Find a task by name. One without `api=True` gets the same answer as an unknown one."""
    definition = registry.lookup(name := validators.task_name(value, what))
    if definition is None or not definition.declared.get("api"):
        hint = validators.suggest(name, marked_tasks())
        raise ValueError(f"No task marked api=True is called {name!r}. {hint}")
    return definition


def option(value: object, name: str) -> object:
    """Read one option of `using()`."""
    # "{book.owner.email}" would copy data that the caller cannot see into a key.
    if name in ("unique", "limit_key", "fair_key") and re.search(r"\{[^{}:]*\.", str(value)):
        raise ValueError(f"{name} may name parameters, but not their attributes.")
    if name == "depends_on" and isinstance(value, dict):
        raise ValueError("depends_on must be a list of task ids.")
    if name == "timeout" and (value is None or value is False):
        return False  # In this API a null switches it off too.
    if value is None or name not in options.USING:
        return value
    if name in options.HOOKS:
        return marked_task(value, name).name
    return options.USING[name](filters.using_options({name: value})[name], name)


def argument_texts(text: msgspec.Raw, name: str) -> object:
    """Split `args` or `kwargs` into the JSON text of each argument."""
    return arguments.load(text, list[msgspec.Raw] if name == "args" else dict[str, msgspec.Raw])


def storable(value: object, what: str) -> object:
    codec.encode(value)
    return value


def task_status(value: object, what: str) -> str:
    try:
        [status] = filters.statuses(value if isinstance(value, str) else "", what)
    except ValueError:
        raise ValueError('Send "cancelled" to cancel, or "ready" to retry or wake.') from None
    return status


def schedule_field(value: object, name: str) -> object:
    if name == "options" and isinstance(value, dict):
        value = {key: option(each, key) for key, each in value.items()}
    return timetable.clean_field(name, filters.number(value) if name == "max_runs" else value)
