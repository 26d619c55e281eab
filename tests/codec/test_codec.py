import collections
import datetime as dt
import enum
import json
import os
import pathlib
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import Group, User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import OperationalError, models
from django.template import Context, Engine
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import mark_safe
from django.utils.timezone import get_fixed_timezone
from django.utils.translation import gettext_lazy
from freezegun import freeze_time
from hypothesis import given, settings
from hypothesis import strategies as st

from django_bgtasks.codec import (
    MAX_DEPTH,
    decode,
    decode_call,
    encode,
    encode_call,
    fingerprint,
    register_type,
    tags,
)
from django_bgtasks.exceptions import Undecodable, Unstorable

BERLIN = ZoneInfo("Europe/Berlin")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@dataclass(frozen=True)
class Box:
    content: object


register_type(Box, lambda box: box.content, Box)


class Size(models.TextChoices):
    LARGE = "L"


class Level(models.IntegerChoices):
    TOP = 3


class Shifting(dt.tzinfo):
    def utcoffset(self, moment):
        return moment and dt.timedelta(hours=1)


texts = st.text(st.characters(exclude_categories=())) | st.sampled_from(["$t", "v", '"$t"', "\0"])
zones = st.none() | st.sampled_from(
    [dt.UTC, BERLIN, ZoneInfo("UTC"), ZoneInfo("Australia/Lord_Howe"), get_fixed_timezone(-330)]
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    texts,
    st.binary(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.dates(),
    st.timedeltas(),
    st.uuids(),
    st.decimals(allow_nan=False),
    texts.map(pathlib.Path),
)
hashables = st.recursive(
    scalars,
    lambda inner: st.lists(inner).map(tuple) | st.frozensets(inner) | st.builds(Box, inner),
    max_leaves=4,
)
values = st.recursive(
    hashables | st.sets(hashables, max_size=4),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(texts, inner)
        | st.dictionaries(hashables, inner)
    ),
    max_leaves=8,
)


def exactly(value):
    """Describe a value with all that == overlooks: types, key order, zone, fold, NaN and -0.0."""
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(member)) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(member) for member in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exactly(member)) for member in value)
    if isinstance(value, Box):
        return Box, exactly(value.content)
    return type(value), hex(value) if type(value) is int else repr(value)


def nested(wrap, depth):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.once
@seeded
@given(values)
def test_any_value_comes_back_as_it_went_in(value):
    text = encode(value)

    assert exactly(decode(text)) == exactly(value)
    assert encode(decode(text, fetch=False)) == text
    assert fingerprint(decode(text)) == fingerprint(value)
    json.loads(text.encode(), parse_constant=pytest.fail)
    assert not {"\n", "\r", "\0"} & set(text)


@pytest.mark.once
@seeded
@given(st.lists(hashables, max_size=3), st.dictionaries(st.sampled_from(["a", "é", "$t"]), scalars))
def test_any_call_comes_back_as_it_went_in(args, kwargs):
    assert exactly(decode_call(encode_call(tuple(args), kwargs))) == exactly((args, kwargs))


AWKWARD = {
    "tag look-alike": {"$t": "model", "v": ["auth.user", 1]},
    "tag in a string": '{"$t":"tuple","v":[]}',
    "keys that JSON would merge": {1: "a", "1": "b", None: "c", "null": "d"},
    "more digits than str() allows": -(10**20_000),
    "edges of 64 bits": [2**63 - 1, 2**63, -(2**63), -(2**63) - 1],
    "floats": [float("nan"), float("-inf"), -0.0, 1e16, 1.0, 5e-324],
    "decimals": [Decimal("1.10"), Decimal("sNaN"), Decimal("-0"), Decimal("1E+999999")],
    "surrogates that look like a pair": {"\ud83d\ude00": "\\u0041\udc80é"},
    "second 02:30": dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
    "02:30 that never was": dt.datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN),
    "bytearray": bytearray(b"\0\xff"),
    "pure paths": [pathlib.PureWindowsPath("C:/a"), pathlib.PurePosixPath("/a")],
    "rendered template": mark_safe("<b>"),
}


@pytest.mark.once
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_values_come_back_as_they_went_in(case):
    value = AWKWARD[case]
    assert exactly(decode(encode(value))) == exactly(value)
    assert exactly(decode_call(encode_call((value,), {}))) == exactly(([value], {}))


def test_plain_json_is_stored_as_it_is():
    assert encode_call((7, "é"), {"b": [1.5, {"c": None}]}) == '[[7,"é"],{"b":[1.5,{"c":null}]}]'


def test_encoding_leaves_the_callers_value_alone():
    value = {"a": [(1,), {2: b"x"}]}
    encode(value)
    assert value == {"a": [(1,), {2: b"x"}]}


def test_choices_and_lazy_strings_arrive_as_plain_values():
    value = {Size.LARGE: [Level.TOP, gettext_lazy("Untranslated")]}
    assert exactly(decode(encode(value))) == exactly({"L": [3, "Untranslated"]})


def test_html_decoded_for_display_is_escaped():
    shown = decode(encode(mark_safe("<b>")), fetch=False)

    assert Engine().from_string("{{ x }}").render(Context({"x": shown})) == "&lt;b&gt;"
    assert encode(shown) == encode(mark_safe("<b>"))


@pytest.mark.once
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, object()]}, r"type object at \['a'\]\[1\] cannot be stored.*register_type"),
        ({1: {object(): 2}}, r"type object in a key of the dict at \[1\]"),
        (collections.defaultdict(list), "Pass a plain dict"),
        (collections.namedtuple("Point", "x")(1), "annotations.*register_type"),
        (enum.IntEnum("Colour", "RED").RED, "annotations.*register_type"),
        (dt.datetime(2024, 1, 1, tzinfo=Shifting()), "astimezone"),
        (User(), "unsaved auth.User"),
        (User(pk=1), "unsaved auth.User"),
        ([User.objects.all()], "values_list"),
        (SimpleUploadedFile("photo.png", b""), "Save the file, and pass its name"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_are_refused_with_the_argument_the_place_and_the_fix(value, message):
    with pytest.raises(Unstorable, match=message) as positional:
        encode_call((1, value), {"z": 1})
    with pytest.raises(Unstorable, match=message) as keyword:
        encode_call((1,), {"data": value})

    assert (positional.value.argument, keyword.value.argument) == (1, "data")


def test_a_keyword_that_is_not_text_is_refused():
    with pytest.raises(Unstorable, match="keyword"):
        encode_call((), {"\ud800": 1})


@pytest.mark.parametrize("character", ["x", "é", "\0", '"', "\\"])
def test_the_size_limit_counts_bytes_exactly_and_without_escapes(settings, character):
    call = (1, character * 50, 2), {}
    size = len(f'[[1,"{character * 50}",2],{{}}]'.encode())
    settings.BGTASKS = {"MAX_PAYLOAD": size}
    encode_call(*call)

    settings.BGTASKS = {"MAX_PAYLOAD": size - 1}
    with pytest.raises(Unstorable, match="MAX_PAYLOAD") as refusal:
        encode_call(*call)
    assert refusal.value.argument == 1


@pytest.mark.once
@pytest.mark.parametrize(
    "build",
    [
        lambda: nested(lambda value: [value, value], 90),
        lambda: nested(lambda value: {"a": value, "b": (value,)}, 40),
        lambda: ["x" * 500_000] * 400_000,
        lambda: [{"x" * 500_000: 1}] * 400_000,
        lambda: [bytes(500_000)] * 400_000,
        lambda: 1 << 10_000_000,
    ],
)
@pytest.mark.parametrize("function", [encode, fingerprint])
def test_huge_values_are_refused_before_they_are_written_out(build, function):
    with pytest.raises(Unstorable, match="MAX_PAYLOAD"):
        function(build())


@pytest.mark.once
@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, Box])
def test_values_nest_to_the_stated_depth_and_no_further(wrap):
    text = encode(nested(wrap, MAX_DEPTH))
    assert encode(decode(text)) == text
    with pytest.raises(Unstorable, match=f"nested more than {MAX_DEPTH} deep"):
        encode(nested(wrap, MAX_DEPTH + 1))


def test_a_value_that_contains_itself_is_refused():
    value = {}
    value["self"] = [value]
    with pytest.raises(Unstorable, match="contains itself"):
        encode(value)


@pytest.mark.django_db
def test_an_instance_arrives_fresh_from_the_database():
    user = User.objects.create(username="old")
    text = encode([user, SimpleLazyObject(lambda: user)])
    User.objects.update(username="new")

    assert [(type(u), u.username) for u in decode(text)] == [(User, "new")] * 2


class LaggingReplica:
    def db_for_read(self, model, **hints):
        return "no-such-replica"

    def db_for_write(self, model, **hints):
        return "default"


@pytest.mark.django_db
def test_an_instance_is_fetched_from_the_write_database(settings):
    group = Group.objects.create(name="staff")
    settings.DATABASE_ROUTERS = [LaggingReplica()]
    assert decode(encode(group)) == group


@pytest.mark.django_db
def test_an_instance_of_another_database_is_never_taken_from_the_usual_one():
    group = Group.objects.create(name="staff")
    group._state.db = "archive"
    with pytest.raises(Undecodable, match="'archive'"):
        decode(encode(group))


@pytest.mark.django_db
def test_an_instance_that_is_gone_is_named_but_can_still_be_shown(django_assert_num_queries):
    group = Group.objects.create(name="staff")
    text = encode_call((group,), {})
    Group.objects.all().delete()

    with pytest.raises(Undecodable, match=f"auth.Group with key {group.pk} no longer exists"):
        decode_call(text)
    with django_assert_num_queries(0):
        args, kwargs = decode_call(text, fetch=False)
    assert repr(args) == f"[<auth.group {group.pk}>]"
    assert encode_call(args, kwargs) == text


def test_an_unregistered_type_is_named_but_can_still_be_shown():
    text = '{"$t":"shop.Money","v":["1.50","EUR"]}'

    with pytest.raises(Undecodable, match=r"shop.Money is not registered"):
        decode(text)
    assert repr(decode(text, fetch=False)) == "<shop.Money ['1.50', 'EUR']>"


@pytest.mark.parametrize(
    ("raised", "seen"), [(RuntimeError, Undecodable), (OperationalError, OperationalError)]
)
def test_a_decoder_that_fails_is_told_from_an_outage(raised, seen):
    class Fragile:
        pass

    def rebuild(payload):
        raise raised

    register_type(Fragile, lambda value: None, rebuild)
    with pytest.raises(seen):
        decode(encode(Fragile()))


def test_an_encoder_that_returns_its_own_type_is_named():
    class Marked(str):
        def __str__(self):
            return self

    register_type(Marked, str, Marked)

    with pytest.raises(Unstorable, match="must return a plain value"):
        encode(Marked("text"))


@pytest.mark.parametrize("cls", [dict, tuple, dt.datetime, "Money"])
def test_only_new_classes_can_be_registered(cls):
    with pytest.raises((TypeError, ValueError), match=r"already stored|takes a class"):
        register_type(cls, str, str)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": {2: 0, 3: 0}}, {"b": {3: 0, 2: 0}, "a": 1}),
        ({0, 8}, frozenset([8, 0])),
        ([1, 2**70], [1.0, 2.0**70]),
        ([Decimal("1.50"), Decimal("-0.0")], [Decimal("1.5"), Decimal(0)]),
        ({Size.LARGE: Level.TOP}, {"L": 3}),
        (mark_safe("a"), "a"),
        (dt.datetime(2024, 1, 1, 1, tzinfo=BERLIN), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)),
    ],
)
def test_equal_values_share_a_fingerprint(one, other):
    assert fingerprint(one) == fingerprint(other)


@pytest.mark.once
def test_a_frozen_clock_changes_neither_the_stored_times_nor_their_fingerprints():
    real = [dt.datetime(2030, 1, 2, tzinfo=dt.UTC), dt.date(2030, 1, 2)]
    expected = encode(real), fingerprint(real)
    with freeze_time("2030-01-02"):
        fake = [dt.datetime.now(dt.UTC), dt.date.today()]
        assert {(encode(each), fingerprint(each)) for each in (real, fake)} == {expected}
    assert (encode(fake), fingerprint(fake)) == expected


def test_different_values_have_different_fingerprints():
    repeated = dt.datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN)
    different = [1, "1", True, 1.5, b"1", [1], (1,), {1}, [1, 2], [2, 1], {1: 2}, {"1": 2}]
    different += [repeated, repeated.replace(fold=1), Decimal(10**40), Decimal(10**40 + 1)]
    assert len({fingerprint(value) for value in different}) == len(different)


@pytest.mark.once
def test_a_fingerprint_is_the_same_in_another_process():
    script = (
        "from django.conf import settings; settings.configure()\n"
        "from django_bgtasks.codec import fingerprint; print(fingerprint(set('abcdefgh')))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": "1"}, text=True
    )
    assert printed.strip() == fingerprint(set("abcdefgh"))


all_tags = st.sampled_from(
    [*sorted({c.tag for c in tags.BUILT_IN.values()}), *tags.COLLECTIONS, "dict", "model", "x"]
)
fragments = st.sampled_from(["at", "zone", "name", "fold", "2024-01-01", "Europe", "auth.user"])
damaged = st.recursive(
    st.none() | st.integers() | st.floats() | texts | fragments,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(texts | fragments, inner, max_size=3)
        | st.fixed_dictionaries({"$t": all_tags | inner, "v": inner})
        | st.fixed_dictionaries({"$t": all_tags, "v": inner})
    ),
    max_leaves=6,
).map(json.dumps)


@st.composite
def spliced(draw):
    text = encode(draw(hashables))
    cut = draw(st.integers(0, len(text)))
    return text[:cut] + draw(texts) + text[cut + draw(st.integers(0, 3)) :]


@pytest.mark.django_db
@settings(seeded, max_examples=500)
@given(damaged | spliced(), st.booleans())
def test_damaged_text_raises_nothing_but_undecodable(text, fetch):
    for attempt in (
        lambda: decode(text, fetch=fetch),
        lambda: decode_call(f"[[{text}],{{}}]", fetch=fetch),
    ):
        try:
            attempt()
        except Exception as error:
            assert type(error) is Undecodable  # noqa: PT017


@pytest.mark.once
@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 1_000_000 + "]" * 1_000_000,
        '{"$t":"tuple","v":[' * 100_000 + "]}" * 100_000,
        "9" * 1_000_000,
        "1e999999",
        '{"$t":"bytes","v":1000000000000}',
        '{"$t":"timedelta","v":[1e300]}',
        '{"$t":"set","v":[[]]}',
        '{"$t":"datetime","v":{"at":"2024-01-01","zone":"Europe"}}',
        '{"$t":"datetime","v":{"at":"2024-01-01","zone":"Mars/Olympus"}}',
        '{"$t":"model","v":["gone.model",1]}',
    ],
    ids=lambda text: text[:40],
)
def test_deep_huge_and_impossible_text_is_undecodable(text):
    with pytest.raises(Undecodable):
        decode(text)
