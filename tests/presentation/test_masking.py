"""Secret-looking arguments are hidden, and survive an edit of what is around them."""

from dataclasses import dataclass

import pytest

from django_bgtasks import codec
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.presentation import masking
from tests.testapp.tasks.admin import charge

pytestmark = pytest.mark.once


@dataclass
class Login:
    user: str
    password: str


codec.register_type(Login, vars, lambda fields: Login(**fields))


def test_arguments_are_masked_by_parameter_name_and_by_nested_key():
    payload = codec.encode_call((7, "sk_1"), {"extra": [{"user": "ann", b"Password": ("x",)}]})

    assert masking.arguments(charge.name, payload) == [
        ("order_id", 7),
        ("api_key", MASK),
        ("extra", [{"user": "ann", b"Password": MASK}]),
    ]


@pytest.mark.parametrize("name", ["no.such.task", charge.name])
def test_positional_text_is_hidden_when_its_name_cannot_be_known(name):
    args, kwargs = masking.mask_call(name, (7, "sk_1", [b"sk_2"], 0, 0), {"city": "Oslo"})

    assert (args, kwargs) == ([7, MASK, [MASK], 0, 0], {"city": "Oslo"})


def test_a_registered_type_is_masked_inside_and_restored():
    original = codec.decode(codec.encode(Login("ann", "hunter2")), fetch=False)
    shown = codec.encode(masking.mask(original))
    edited = codec.decode(shown.replace("ann", "bob"), fetch=False)

    assert "hunter2" not in shown + repr(masking.mask(original))
    assert codec.decode(codec.encode(masking.unmask(edited, original))) == Login("bob", "hunter2")


ANN, BOB = {"user": "ann", "token": "a"}, {"user": "bob", "token": "b"}
ANN_SHOWN, BOB_SHOWN = masking.mask([ANN, BOB])


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ([ANN_SHOWN, BOB_SHOWN], [ANN, BOB]),
        ([BOB_SHOWN, ANN_SHOWN], [BOB, ANN]),
        ([BOB_SHOWN], [BOB]),
        ([ANN_SHOWN | {"user": "anne"}, BOB_SHOWN], [ANN | {"user": "anne"}, BOB]),
        ([ANN_SHOWN | {"token": "new"}, BOB_SHOWN], [ANN | {"token": "new"}, BOB]),
    ],
)
def test_an_edit_keeps_each_hidden_value_with_its_owner(edited, expected):
    assert masking.unmask(edited, [ANN, BOB]) == expected


@pytest.mark.parametrize(
    "edited",
    [[{"user": "ann", "note": MASK}, BOB_SHOWN], [BOB_SHOWN | {"user": "rob"}], {"token": MASK}],
)
def test_a_hidden_value_that_was_moved_is_refused(edited):
    with pytest.raises(ValueError, match="hidden value was moved"):
        masking.unmask(edited, [ANN, BOB])
