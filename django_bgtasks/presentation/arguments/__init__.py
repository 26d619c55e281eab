"""Checks and converts arguments from the admin, API or command line by the task's annotations.

Only an annotation can make a value anything but plain JSON: nothing in the input itself does.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import msgspec

from django_bgtasks import codec, validators
from django_bgtasks.exceptions import InvalidOption, Unstorable
from django_bgtasks.presentation.arguments.values import Json, Parameter, load
from django_bgtasks.task.definition import Definition

__all__ = ["Arguments", "Parameter", "from_json", "from_words", "load", "parameters", "value_of"]

T = TypeVar("T")
Arguments = tuple[list[object], dict[str, object]]

# An argument that a decorator consumes has no annotation.
_UNKNOWN = Parameter({}, inspect.Parameter("unknown", inspect.Parameter.POSITIONAL_ONLY))


@cache
def parameters(definition: Definition) -> dict[str, Parameter]:
    """Return the task's parameters by name."""
    declared = definition.signature.parameters
    names = getattr(inspect.unwrap(definition.function), "__globals__", {})
    return {name: Parameter(names, declared[name]) for name in declared}


def from_json(
    definition: Definition,
    args: Json = "[]",
    kwargs: Json = "{}",
    read: Callable[[Parameter, msgspec.Raw], object] = Parameter.from_json,
) -> Arguments:
    """Convert a JSON array and object. `InvalidOption.option` says which of the two is wrong."""
    given = {}
    for field, text, kind in [
        ("args", args, list[msgspec.Raw]),
        ("kwargs", kwargs, dict[str, msgspec.Raw]),
    ]:
        try:
            given[field] = load(text, kind)
        except ValueError as error:
            raise InvalidOption(f"{field} cannot be read. {error}", field) from None
    return _convert(definition, given["args"], given["kwargs"], read)


def from_words(definition: Definition, words: Sequence[str]) -> Arguments:
    """Convert words such as `7` and `note=hello`."""
    args, kwargs = [], {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals and name.isidentifier()):
            args.append(word)
        elif name in kwargs:
            raise InvalidOption(f"The argument {name!r} is given twice.", "kwargs")
        else:
            kwargs[name] = value
    return _convert(definition, args, kwargs, Parameter.from_word)


def value_of(word: str | None) -> object:
    """Read a value that has no annotation, as JSON or else as text. Raise if it is unstorable."""
    value = None if word is None else _UNKNOWN.from_word(word)
    codec.encode(value)
    return value


def _convert(
    definition: Definition,
    args: Sequence[T],
    kwargs: Mapping[str, T],
    read: Callable[[Parameter, T], object],
) -> Arguments:
    by_position, by_name = _match(definition, len(args), kwargs)

    def convert(key: int | str, parameter: Parameter, value: T) -> object:
        try:
            return read(parameter, value)
        except ValueError as error:
            raise _refusal(definition, key, error) from None

    values = [convert(i, by_position[i], value) for i, value in enumerate(args)]
    keywords = {name: convert(name, by_name[name], value) for name, value in kwargs.items()}
    try:
        codec.encode_call(values, keywords)
    except Unstorable as error:
        raise _refusal(definition, error.argument or 0, error) from None
    return values, keywords


def _match(
    definition: Definition, count: int, keywords: Mapping[str, object]
) -> tuple[list[Parameter], dict[str, Parameter]]:
    """Return the parameter that takes each positional argument, and each keyword."""
    signature, known = definition.signature, parameters(definition)
    kinds = {p.declared.kind: p for p in known.values()}
    names = [name for name, parameter in known.items() if parameter.takes_keyword]
    any_keyword = kinds.get(inspect.Parameter.VAR_KEYWORD)
    for name in keywords:
        if name not in names and any_keyword is None and definition.is_signature_certain:
            hint = validators.suggest(name, names) if names else "It takes no keywords."
            raise InvalidOption(
                f"{definition.name} has no parameter {name!r:.100}. {hint}", "kwargs"
            )
    try:
        definition.arguments([None] * count, keywords)
    except TypeError as error:
        field = "kwargs" if keywords and "positional" not in str(error) else "args"
        raise InvalidOption(f"{error}.", field) from None
    possible = definition.possible_parameters(count, keywords)
    if not _fits(signature, count, keywords):
        for index, each in enumerate(possible):
            if any(parameter.annotation != each[0].annotation for parameter in each):
                reason = "A decorator hides which parameter this one is for. Give it by name."
                raise InvalidOption(f"{definition.name}, argument {index + 1}: {reason}", "args")
    return (
        [known[each[0].name] if each else _UNKNOWN for each in possible],
        {name: known[name] if name in names else any_keyword or _UNKNOWN for name in keywords},
    )


def _fits(signature: inspect.Signature, count: int, keywords: Mapping[str, object]) -> bool:
    try:
        signature.bind(*range(count), **keywords)
    except TypeError:
        return False
    return True


def _refusal(definition: Definition, key: int | str, error: Exception) -> InvalidOption:
    return InvalidOption(
        f"{definition.name} cannot take its argument {definition.parameter_name(key)!r:.100}. "
        f"{error}",
        "kwargs" if isinstance(key, str) else "args",
    )
