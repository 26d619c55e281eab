"""Finds the tasks that have one `limit_name` but declare different limits for it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from django_bgtasks.task.definition import Definition


def disagreements(definitions: Iterable["Definition"]) -> Iterator[str]:
    """Yield a message for each shared limit whose tasks disagree."""
    tasks: dict[str, dict[str, str]] = defaultdict(dict)
    for definition in definitions:
        if name := definition.declared.get("limit_name"):
            tasks[name].setdefault(_limits_of(definition), definition.name)
    for name, task_with in tasks.items():
        if len(task_with) > 1:
            found = "; ".join(f"{task} has {limits}" for limits, task in task_with.items())
            yield f"The tasks with limit_name={name!r} declare different limits: {found}."


def _limits_of(definition: "Definition") -> str:
    concurrency, rates = definition.declared.get("concurrency"), definition.declared.get("rate")
    limits = [f"concurrency={concurrency}"] if concurrency else []
    limits += [f"rate={rate.starts}/{rate.seconds:.0f}s" for rate in rates or ()]
    return " and ".join(limits)
