"""The field and serializer classes that the API's serializers are made of."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from django.core.exceptions import ValidationError as DjangoValidationError
from drf_spectacular.utils import extend_schema_field
from rest_framework.fields import Field, SkipField, empty
from rest_framework.serializers import Serializer, ValidationError

from django_bgtasks import options
from django_bgtasks.exceptions import InvalidOption

Values = dict[str, Any]
Errors = dict[str, list[str]]


class RuleField(Field[Any, Any, Any, Any]):
    """A field that is checked by the same rule as in Python code and on the command line.

    `types` names its JSON types for the OpenAPI schema, and `schema` adds other keywords.
    """

    def __init__(self, rule: options.Rule, types: str, help_text: str, **schema: Any) -> None:
        required, default = schema.pop("required", False), schema.pop("default", empty)
        super().__init__(help_text=help_text, required=required, default=default)
        self.rule = rule
        schema["type"] = types.split() if " " in types else types
        extend_schema_field(schema)(self)  # type: ignore[type-var]

    def run_validation(self, data: object = empty) -> object:
        if data is empty:
            return super().run_validation(data)
        try:
            return self.rule(data, str(self.field_name))  # It also decides what null means.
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
            hint = options.suggest(name, known) if known else "This list takes none."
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
            raise refusal(errors)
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


def refusal(errors: Errors) -> ValidationError:
    # Names and messages quote the input, which may be long.
    return ValidationError({name[:100]: [text[:1000] for text in errors[name]] for name in errors})
