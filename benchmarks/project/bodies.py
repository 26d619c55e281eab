"""The task bodies, shared by every contender."""

from benchmarks.probe import mark
from benchmarks.project.models import Note

NAP = 0.001  # Seconds that a task sleeps, in a queue that has durable sleeps.


def noop(number: int) -> None:
    mark(number)


async def async_noop(number: int) -> None:
    mark(number)


def insert(number: int) -> None:
    Note.objects.create(number=number)
    mark(number)
