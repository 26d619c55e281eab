"""A stored place is used only by the loop that stored it."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product
from threading import Lock

import pytest
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import JSONField, Value
from django.utils import timezone

from tests.context.scripts import Flaky, Work, shelve
from tests.testapp.models import Book, Note

books, users = Book.objects, User.objects
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)
ODD_TIME = NOON + timedelta(microseconds=5)
DAY = timedelta(days=1)


class Opaque:
    """Instances print alike, and cannot be stored."""

    def __init__(self, content):
        self.content = content


def with_json(last):
    data = Value({"long": "x" * 99, "last": last}, JSONField())
    return books.alias(data=data).filter(data__has_key="last")


def joined_after(time):
    return users.filter(date_joined__gt=time)


@pytest.fixture
def rows(transactional_db):
    for owner in (1, 2):
        shelve("1212", owner)
    users.bulk_create(User(username=name) for name in "abcd")


PAIRS = {
    "swapped parameters": lambda n: books.exclude(pk=-n).exclude(pk=n - 3),
    "round times": lambda n: joined_after(NOON + n * DAY),
    "times with microseconds": lambda n: joined_after(ODD_TIME + n * DAY),
    "times before now": lambda n: joined_after(timezone.now() - n * DAY),
    "texts like addresses": lambda n: books.exclude(title=f"book at 0x{n}"),
    "long JSON": with_json,
    "members of two lists": lambda n: books.exclude(pk__in=[-n, -5]).exclude(pk__in=[n - 3, -6]),
    "directions": lambda n: books.order_by("pk" if n == 1 else "-pk"),
    "pinned directions": lambda n: books.order_by("title" if n == 1 else "-title", "pk"),
    "slices": lambda n: books.order_by("pk")[n : n + 4],
    "objects that print alike": lambda n: [Opaque((n, i)) for i in range(4)],
}


@pytest.mark.parametrize("retry", [(2, 1), (2,)], ids=["reordered", "first skipped"])
@pytest.mark.parametrize("pair", PAIRS)
def test_loops_that_differ_at_all_keep_their_own_places(script, rows, pair, retry):
    def key(item):
        return item.content if isinstance(item, Opaque) else item.pk

    expected = {n: [(n, key(item)) for item in PAIRS[pair](n)] for n in (1, 2)}
    work = Work(expected[1][2])

    def body(task):
        for n in (1, 2) if task.attempt == 1 else retry:
            for item in task.iterate(PAIRS[pair](n)):
                work((n, key(item)))

    script(body).result()
    assert work == expected[1][:2] + expected[2] + (expected[1][2:] if 1 in retry else [])


@pytest.mark.parametrize("ago", [timedelta(), -30 * DAY])
@pytest.mark.parametrize("order", ["pk", "username"])
def test_a_filter_on_now_keeps_its_place_hours_later(script, rows, monkeypatch, ago, order):
    work, now = Work("c"), timezone.now

    def body(task):
        for user in task.iterate(
            users.filter(date_joined__lt=timezone.now() - ago).order_by(order)
        ):
            work(user.username)

    run = script(body)
    run.attempt()
    monkeypatch.setattr(timezone, "now", lambda: now() + timedelta(hours=5))
    run.result()
    assert work == list("abcd")


def test_the_order_within_in_does_not_matter(script, rows):
    work = Work("c")

    def body(task):
        names = "abcd" if task.attempt == 1 else "dbca"
        for user in task.iterate(users.filter(username__in=names, is_staff=False)):
            work(user.username)

    script(body).result()
    assert work == list("abcd")


@pytest.mark.once
def test_items_that_cannot_be_compared_start_over(script):
    work = Work(1)

    def body(task):
        for item in task.iterate([Opaque((n, Lock())) for n in range(2)]):
            work(item.content[0])

    script(body).result()
    assert work == [0, 0, 1]


ALIKE = {
    "list": lambda: "abcd",
    "queryset": lambda: users.values_list("username", flat=True),
    "pinned": lambda: users.order_by("username").values_list("username", flat=True),
    "now": lambda: joined_after(timezone.now() - DAY).values_list("username", flat=True),
}


@pytest.mark.once
@pytest.mark.parametrize("items", ALIKE)
@pytest.mark.parametrize(
    ("fault", "retry"), [("1c", "21"), ("1c", "12"), ("2c", "21"), ("2a", "2"), ("2c", "2")]
)
@pytest.mark.parametrize("breaks", [False, True])
def test_the_same_items_looped_for_other_work_are_not_skipped(
    script, rows, items, fault, retry, breaks
):
    work, attempts = Work(fault), iter(["12"])

    def body(task):
        for job in next(attempts, retry):
            for item in task.iterate(ALIKE[items]()):
                task.step("do", work, job + item)
                if breaks and item == "d":
                    break

    script(body, retries=1).result("AmbiguousLoop")
    assert set(work) == {job + item for job in "12" for item in "abcd"}


def test_a_rollback_does_not_hide_that_two_loops_are_alike(script):
    work = Work("2a")

    def body(task):
        for item in task.iterate("ab") if task.attempt == 1 else ():
            work("1" + item)
        with transaction.atomic():
            for item in task.iterate("ab"):
                work("2" + item)

    script(body).result()
    assert work == ["1a", "1b", "2a", "2b"]


def in_phases(work, orders, **named):
    def body(task):
        for job in next(orders):
            if job not in (done := task.last_checkpoint or ""):
                for item in task.iterate("abc", name=named.get(job)):
                    work(job + item)
                task.checkpoint(done + job)
                work(f"{job} done")

    return body


@pytest.mark.once
def test_a_loop_that_a_checkpoint_passes_over_lends_no_place(script):
    work = Work("x done")
    script(in_phases(work, iter(["xy", "xy"]))).result()
    assert work == ["xa", "xb", "xc", "ya", "yb", "yc", "y done"]


@pytest.mark.once
def test_a_doubtful_loop_that_a_checkpoint_calls_done_is_refused(script):
    run = script(in_phases(Work("xb"), iter(["xy", "yx"])))
    run.attempt()
    assert "name=" in run.refusal()


@pytest.mark.once
def test_named_loops_keep_their_places_in_any_order(script):
    work = Work("xb")
    script(in_phases(work, iter(["xy", "yx"]), x="mail", y="text")).result()
    assert work == ["xa", "ya", "yb", "yc", "y done", "xb", "xc", "x done"]


@pytest.mark.once
def test_a_loop_nested_in_its_like_resumes(script):
    work = Work("bb", "cc")

    def body(task):
        for row in task.iterate("abc"):
            for column in task.iterate("abc"):
                work(row + column)

    script(body, retries=1).result()
    assert work == list(map("".join, product("abc", repeat=2)))


@pytest.mark.once
def test_a_loop_that_follows_a_break_from_nested_ones_does_not_take_their_place(script):
    work = Work("after a")

    def body(task):
        for row in task.iterate("abc") if task.attempt == 1 else ():
            min(task.iterate("abc"))
            if row == "c":
                break
        for item in task.iterate("abc"):
            work(f"after {item}")

    script(body).result()
    assert work == ["after a", "after b", "after c"]


@pytest.mark.once
def test_nor_does_it_when_the_break_comes_before_the_inner_loop(script):
    work = Work("after a")

    def body(task):
        for row in task.iterate("abc") if task.attempt == 1 else ():
            if row == "c":
                break
            min(task.iterate("abc"))
        for item in task.iterate("abc"):
            work(f"after {item}")

    script(body).result("AmbiguousLoop")
    assert work[-3:] == ["after a", "after b", "after c"]


@pytest.mark.once
@pytest.mark.parametrize("items", ALIKE)
@pytest.mark.parametrize("between", ["step", "loop"])
def test_a_finished_loop_that_the_tasks_own_flag_passes_over_lends_no_place(
    script, rows, items, between
):
    work = Work("x")

    def body(task):
        if not Note.objects.exists():
            for item in task.iterate(ALIKE[items]()):
                work("1" + item)
            Note.objects.create()
        if between == "step":
            task.step("prepare", work, "x")
        else:
            for item in task.iterate("x"):
                work(item)
        for item in task.iterate(ALIKE[items]()):
            work("2" + item)

    script(body).result()
    assert work == ["1a", "1b", "1c", "1d", "x", "2a", "2b", "2c", "2d"]


@pytest.mark.once
def test_a_finished_loop_is_not_repeated_by_a_retry_that_comes_the_same_way(script):
    work = Work("login", "y", "end")

    def body(task):
        with suppress(Flaky):
            task.step("login", work, "login")
        if "login" not in work:
            task.step("login", work, "login")
        for items in ("ab", "xy"):
            for item in task.iterate(items):
                work(item)
        work("end")

    script(body).result()
    assert work == ["login", "a", "b", "x", "y", "end"]


@pytest.mark.once
def test_a_time_that_differs_by_the_retrys_delay_is_not_taken_for_now(script, rows, monkeypatch):
    work, clock = Work((0, "c")), timezone.now()

    def body(task):
        for days in (0, 1) if task.attempt == 1 else (1, 0):
            for user in task.iterate(joined_after(ODD_TIME + days * DAY)):
                work((days, user.username))

    monkeypatch.setattr(timezone, "now", lambda: clock)
    run = script(body)
    run.attempt()
    clock += DAY
    run.result("AmbiguousLoop")
    assert set(work) == set(product((0, 1), "abcd"))


@pytest.mark.once
@pytest.mark.parametrize("nested", [False, True])
def test_loops_that_start_over_run_out_of_retries(script, nested):
    def body(task):
        for _ in range(2):
            for _ in task.iterate("ab"):
                for _ in task.iterate("ab" if nested else ""):
                    task.step("work", int)
        with suppress(Flaky), transaction.atomic():
            for _ in task.iterate("xy"):
                raise Flaky
        task.step("after", int)
        raise Flaky

    assert script(body, retries=2).to_the_end().status == "failed"
