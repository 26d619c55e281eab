"""Tasks whose annotations name the project's own classes."""

from __future__ import annotations

import enum
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Annotated, NamedTuple, NewType, Optional, TypedDict

from django.db import models

from django_bgtasks import background_task

if TYPE_CHECKING:
    from elsewhere import Unknown


class Colour(enum.Enum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Size(models.TextChoices):
    LARGE = "L"


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Login:
    user: str
    password: str = field(repr=False)
    since: datetime | None = None
    groups: list[str] = field(default_factory=list)


@dataclass
class Price:
    amount: Decimal
    factor: InitVar[int]
    label: str = field(init=False)

    def __post_init__(self, factor):
        self.amount *= factor
        self.label, self.was = f"{self.amount} EUR", self.amount / factor

    @cached_property
    def formatter(self):
        return object()


class Extras(TypedDict):
    access: Annotated[Access, "what it may do"]


@dataclass
class Node:
    children: list[Node]
    price: Unknown | Price | None = None
    extras: Extras | None = None


@dataclass
class Receipt:
    colour: Colour


Corner = NewType("Corner", Point)
Nested = list["Nested"] | dict[str, Optional["Node"]]


def passing_on(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@background_task
def carry(value: Unknown[Nested] | tuple[Corner, Size]):
    return value


@background_task(name="sign_in", unique=True, api=True)
@passing_on
def sign_in(login: Login, at: Point | None = None, access: Access = Access.READ) -> Receipt:
    return Receipt(Colour.RED)
