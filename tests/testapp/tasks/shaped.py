"""Tasks whose names and annotations are hard on an OpenAPI client generator."""

from typing import Annotated, TypedDict

from django.db.models import TextChoices
from msgspec import Meta

from django_bgtasks import background_task


class Speed(TextChoices):
    SLOW = "slow"
    FAST = "fast"


class Address(TypedDict):
    street: Annotated[str, Meta(min_length=6)]
    email: Annotated[str, Meta(pattern="@", examples=["ada@example.com"])]
    floors: list


@background_task(name="ship.parcel", api=True)
def ship(to: Address, size: tuple[int, int], speed: Speed, grams: Annotated[int, Meta(ge=50)]):
    pass


@background_task(name="ship_parcel", api=True)
def ship_back(to: Address, /, share: Annotated[float, Meta(gt=0, lt=1)], label: bytes, tags=()):
    pass


@background_task(name="summary", api=True)
def summary():
    pass
