"""Arguments and times from outside become what the function's annotations ask for."""

import json
import sys
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest

from django_bgtasks import Priority, Status
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.presentation import arguments
from django_bgtasks.scheduling import times
from django_bgtasks.task.definition import Definition
from tests.testapp.models import Book

pytestmark = pytest.mark.once

BERLIN = ZoneInfo("Europe/Berlin")
NINE = datetime(2030, 1, 31, 9, tzinfo=BERLIN)


class Line(TypedDict):
    price: Decimal


@pytest.fixture(autouse=True)
def in_berlin(settings):
    settings.TIME_ZONE = "Europe/Berlin"


def taking(annotation):
    def function(value, other: "OnlyForTypeCheckers" = None): ...  # noqa: F821

    function.__annotations__ = {**function.__annotations__, "value": annotation}
    return Definition(function, {})


def from_json(annotation, text):
    return arguments.from_json(taking(annotation), f"[{text}]")[0][0]


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (int, "123456789012345678901234567890", 123456789012345678901234567890),
        ("int | None", "null", None),
        (int, "7.0", 7),
        (list[int], '["7", 8.0]', [7, 8]),
        (int | str, '"7"', "7"),
        (Literal["mail", "sms"], '" SMS "', "sms"),
        (Status | None, '"Failed"', Status.FAILED),
        (float, "3", 3.0),
        (float | int, "3", 3),
        (Decimal, "12345678901234567.89", Decimal("12345678901234567.89")),
        (bytes, '"aGk="', b"hi"),
        (date | UUID, '"2030-01-31"', date(2030, 1, 31)),
        (date | UUID, f'"{UUID(int=1)}"', UUID(int=1)),
        (datetime, '"2030-01-31 09:00"', NINE),
        (list[datetime], '["2030-01-31T09:00:00"]', [NINE]),
        (timedelta, "90", timedelta(seconds=90)),
        (timedelta | None, '"PT5M"', timedelta(minutes=5)),
        (dict[int, set[str]], '{"1": ["a"]}', {1: {"a"}}),
        (Iterable[date], '["2030-01-31"]', [date(2030, 1, 31)]),
        (Line, '{"price": "1.10"}', {"price": Decimal("1.10")}),
        (Path, '"a/b"', Path("a/b")),
        (Priority, "50", Priority.HIGH),
        (object, '{"$t": "uuid"}', {"$t": "uuid"}),
    ],
)
def test_json_is_converted_by_the_annotation(annotation, text, value):
    assert repr(from_json(annotation, text)) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "text", "reason"),
    [
        (int, '"1,200"', "Expected `int`, got `str`"),
        (int, "7.5", "got `float`"),
        (Literal["a", "A"], '" a"', "Invalid enum value"),
        (int, "true", "got `bool`"),
        (list[int], "[1, null]", r"\$\[1\]"),
        (Annotated[int, msgspec.Meta(gt=0)], "0", ">= 1"),
        (datetime, '"01/02/2030"', "ISO 8601"),
        (Callable, '"os.system"', "cannot be made from JSON"),
        ("Missing", "1", "Import that name at run time"),
        (Any, "[" * 200 + "]" * 200, "nested more than 100"),
        (Any, "1e999", "out of range"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(annotation, text, reason):
    with pytest.raises(InvalidOption, match=f"argument 'value'.*{reason}") as raised:
        from_json(annotation, text)

    assert raised.value.option == "args"


@pytest.mark.parametrize(
    ("annotation", "word", "value"),
    [
        (str, "007", "007"),
        (str, "7", "7"),
        (str, ' "a" ', ' "a" '),
        (str, "[draft]", "[draft]"),
        (str | None, "None", "None"),
        (int, " 007 ", 7),
        (int, "+7", 7),
        (int | None, "None", None),
        (bool, "TRUE", True),
        (Decimal, "1.10", Decimal("1.10")),
        (Literal["a", "b"], "a ", "a"),
        (datetime, "2030-01-31t09:00", NINE),
        (timedelta, "5 min", timedelta(minutes=5)),
        (Any, "False", False),
        (Any, '"7"', "7"),
        (Any, "007", "007"),
        (Any, '{"a": [1]}', {"a": [1]}),
        (Any, "https://example.com/?a=b", "https://example.com/?a=b"),
    ],
)
def test_a_word_is_json_where_that_fits_and_else_text(annotation, word, value):
    args, _ = arguments.from_words(taking(annotation), [word])

    assert repr(args) == repr([value])


def test_broken_json_in_a_word_is_not_taken_for_text():
    with pytest.raises(InvalidOption, match="malformed"):
        arguments.from_words(taking(Any), ["{'a': 1}"])


def test_variadic_parameters_convert_each_value():
    def function(first: str, /, *rest: date, flag: bool = False, **prices: Decimal): ...

    assert arguments.from_words(Definition(function, {}), ["1", "2030-01-31", "first=2"]) == (
        ["1", date(2030, 1, 31)],
        {"first": Decimal(2)},
    )


@pytest.mark.parametrize(
    ("args", "kwargs", "field", "reason"),
    [
        ("[]", "{}", "args", "missing a required argument: 'value'"),
        ("[1, 2, 3]", "{}", "args", "too many"),
        ("[1]", '{"value": 1}', "kwargs", "multiple values"),
        ("[]", '{"valeu": 1}', "kwargs", "Did you mean 'value'"),
        ("{}", "{}", "args", "Expected `array`"),
    ],
)
def test_a_call_that_does_not_fit_names_the_wrong_part(args, kwargs, field, reason):
    with pytest.raises(InvalidOption, match=reason) as raised:
        arguments.from_json(taking(int), args, kwargs)

    assert raised.value.option == field


def test_a_model_is_fetched_only_as_the_annotated_one(db):
    book = Book.objects.create(title="Emma", owner=1)

    assert from_json(Book, book.pk) == book
    for wrong in [book.pk + 1, "x", "\0", 10**30, {"$t": "model", "v": ["auth.user", 1]}]:
        with pytest.raises(InvalidOption, match="Book"):
            from_json(Book, json.dumps(wrong))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2030-01-31T09:00", NINE),
        (" 2030-01-31 9:00 ", NINE),
        ("2030-01-31t08:00:00z", NINE),
        ("2030-01-31 10:00:00 +02:00", NINE),
        ("20300131", datetime(2030, 1, 30, 23, tzinfo=UTC)),
        (90, timedelta(seconds=90)),
        ("90", timedelta(seconds=90)),
        ("1.5H", timedelta(minutes=90)),
        ("200 days", timedelta(days=200)),
        ("p1dt2h", timedelta(hours=26)),
    ],
)
def test_a_start_is_read_as_people_write_it(written, meant):
    assert times.instant_or_delay(written, "run_after") == meant


@pytest.mark.parametrize(
    "written", ["01/02/2030", "17:00", "2030-02-30", 1_900_000_000, "1900000000", True, -1, []]
)
def test_an_ambiguous_start_is_refused(written):
    with pytest.raises(ValueError, match="run_after must be an ISO 8601 time"):
        times.instant_or_delay(written, "run_after")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")
def test_an_unquoted_name_for_type_checkers_spoils_nothing_else():
    def function(day: date, other: OnlyForTypeCheckers = None): ...  # noqa: F821

    args, _ = arguments.from_words(Definition(function, {}), ["2030-01-31"])

    assert args == [date(2030, 1, 31)]
