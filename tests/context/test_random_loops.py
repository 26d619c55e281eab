"""Random programs of loops and steps, met in random orders and interrupted at random."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from django_bgtasks.exceptions import WorkerStopped
from tests.context.scripts import Flaky

names = User.objects.values_list("username", flat=True)
PAST = datetime(2020, 1, 1, microsecond=7, tzinfo=UTC)

# No two are the same, though many come close.
SOURCES = [
    lambda: list("abcd"),
    lambda: list("dcba"),
    lambda: names.order_by("pk"),
    lambda: names.order_by("-pk"),
    lambda: names.order_by("-username"),
    lambda: names.order_by("username")[:3],
    lambda: names.exclude(first_name="x").exclude(last_name="y").order_by("pk"),
    lambda: names.exclude(first_name="y").exclude(last_name="x").order_by("pk"),
    lambda: names.filter(username__in={"a", "b", "d"}).order_by("pk"),
    lambda: names.filter(date_joined__gt=PAST).order_by("pk"),
    lambda: names.filter(date_joined__gt=PAST + timedelta(days=1)).order_by("pk"),
    lambda: names.filter(date_joined__gt=timezone.now() - timedelta(days=1)).order_by("pk"),
]


@dataclass
class Loop:
    job: str
    source: int
    inner: list["Loop"]
    in_step: bool
    has_steps: bool
    breaks: bool
    save_every: int


def random_loops(random, sources, prefix=""):
    """Loops take their sources from `sources`, so it decides whether any two are alike."""
    return [
        Loop(
            job=f"{prefix}{index}",
            source=next(sources),
            inner=random_loops(random, sources, f"{index}.") if is_outer else [],
            in_step=random.random() < 0.2,
            has_steps=random.random() < 0.4,
            breaks=random.random() < 0.2,
            save_every=random.choice([0, 3600]),
        )
        for index in range(random.randint(1, 2 if prefix else 3))
        for is_outer in [not prefix and random.random() < 0.25]
    ]


def all_work(loops, path=()):
    for loop in loops:
        for item in SOURCES[loop.source]():
            yield (*path, loop.job, item)
            yield from all_work(loop.inner, (*path, loop.job, item))


class Program:
    def __init__(self, random, loops, *, shuffles=True, has_names=False):
        self.shuffles, self.has_names = shuffles, has_names
        self.random, self.loops, self.done = random, loops, Counter()
        self.all_begun = set()
        work = list(all_work(loops))
        self.faults = set(random.sample(work, min(4, len(work))))

    def __call__(self, task):
        self.run_all(task, self.loops, ())

    def run_all(self, task, loops, path):
        order = self.random.sample(loops, len(loops)) if self.shuffles else loops
        for loop in order:
            is_done = self.shuffles and all(piece in self.done for piece in all_work([loop], path))
            # Until an attempt has begun both, nothing can tell two alike loops from one.
            is_unique = [each.source for each in loops].count(loop.source) == 1
            if is_done and (is_unique or path in self.all_begun) and self.random.random() < 0.5:
                continue
            if loop is order[-1]:
                self.all_begun.add(path)
            if loop.in_step:
                task.step(loop.job, self.run, task, loop, path)
            else:
                self.run(task, loop, path)

    def run(self, task, loop, path):
        last = list(SOURCES[loop.source]())[-1]
        items, name = SOURCES[loop.source](), "one name" if self.has_names else None
        for item in task.iterate(items, name=name, save_every=loop.save_every, chunk_size=3):
            piece = (*path, loop.job, item)
            if loop.has_steps:
                task.step(f"work {loop.job}", self.work, piece)
            else:
                self.work(piece)
            self.run_all(task, loop.inner, piece)
            if loop.breaks and item == last:
                break

    def work(self, piece):
        if piece in self.faults:
            self.faults.remove(piece)
            raise self.random.choice([Flaky, WorkerStopped])
        self.done[piece] += 1


@pytest.fixture(autouse=True)
def users(transactional_db):
    User.objects.bulk_create(User(username=name) for name in "abcd")


@pytest.mark.once
@pytest.mark.parametrize("seed", range(25))
def test_no_work_is_skipped_however_alike_the_loops_are(script, seed):
    random = Random(seed)
    few = random.sample(range(len(SOURCES)), 2)
    program = Program(random, random_loops(random, iter(lambda: random.choice(few), None)))

    script(program, retries=9).result("WorkerStopped", "AmbiguousLoop")
    assert set(program.done) == set(all_work(program.loops))


@pytest.mark.once
@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("shuffles", [True, False], ids=["named, any order", "unnamed, in order"])
def test_loops_that_differ_do_each_piece_of_work_once(script, seed, shuffles):
    random = Random(seed)
    loops = random_loops(random, iter(random.sample(range(len(SOURCES)), len(SOURCES))))
    for loop in loops:
        # An item that is under way is repeated, unless its work is a step.
        loop.has_steps |= bool(loop.inner)
        for each in (loop, *loop.inner):
            each.breaks = False
    program = Program(random, loops, shuffles=shuffles, has_names=shuffles)

    script(program, retries=9).result("WorkerStopped")
    assert program.done == Counter(all_work(loops))
