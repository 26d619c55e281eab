"""Awkward arguments and results come back intact on each database, however the task is run."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from django_bgtasks import Worker, enqueue_many
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.basics import aecho, echo
from tests.testapp.tasks.surroundings import atomic_echo

AWKWARD = [
    float("nan"),
    [float("inf"), float("-inf"), -0.0, 1.0, 1e308, 10**40],
    "a\0b",
    "lone \ud800",
    "%s \\ ' \n 🎉",
    {"z": 1, "a": 2, 3: (4,), (5, 6): {7}},
    b"\xff\0",
    UUID(int=7),
    Decimal("1.10"),
    (datetime(2030, 1, 2, tzinfo=UTC), date(2030, 1, 2), time(3, 4), timedelta(days=-1)),
    Path("a/b"),
]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    "mode", [pytest.param("run_bgtasks", marks=pytest.mark.once), "Worker", "run_tasks"]
)
def test_every_way_to_run_a_task_gives_and_stores_the_same_values(start_worker, mode):
    kinds = (echo, aecho, atomic_echo)
    for value in AWKWARD:
        echo.enqueue(value)
    enqueue_many(kind.prepare(value) for kind in kinds for value in AWKWARD)

    {
        "run_bgtasks": lambda: start_worker("--burst").wait(),
        "Worker": lambda: Worker(burst=True).run(),
        "run_tasks": run_tasks,
    }[mode]()

    # By their repr, which tells 1 from 1.0, shows the order of keys, and lets NaN equal itself.
    assert [(t.status, t.attempts, repr(t.result)) for t in Task.objects.order_by("pk")] == [
        ("succeeded", 1, repr(value)) for value in AWKWARD * (1 + len(kinds))
    ]
