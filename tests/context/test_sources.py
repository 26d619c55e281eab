"""How each thing that `iterate` takes finds its place again, when it has changed meanwhile."""

from dataclasses import dataclass

import pytest
from django.contrib.auth.models import Group, User
from django.contrib.sessions.models import Session
from django.db.models import Count, F, Window
from django.db.models.functions import JSONObject, Rank, Upper
from django.utils import timezone

from tests.context.scripts import Flaky, Work, shelve
from tests.testapp.models import Book

books = Book.objects


def looping(items, work):
    def body(task):
        for item in task.iterate(items(), chunk_size=2):
            work(item)

    return body


QUERYSETS = {
    "by key": lambda: books.order_by("pk"),
    "newest first": lambda: books.order_by("-id"),
    "reversed": lambda: books.order_by("pk").reverse(),
    "ordered": lambda: books.order_by("owner", F("title").desc()),
    "sliced": lambda: books.order_by("title")[1:5],
    "distinct": lambda: books.distinct().order_by("pk"),
    "deferred": lambda: books.only("owner").order_by("pk"),
    "values": lambda: books.values().order_by("pk"),
    "values without the key": lambda: books.values("title", loud=Upper("title")).order_by("title"),
    "tuples": lambda: books.values_list("title", "owner").order_by("pk"),
    "all columns as tuples": lambda: books.values_list().order_by("pk"),
    "named tuples": lambda: books.values_list("title", named=True).order_by("pk"),
    "flat": lambda: books.values_list("title", flat=True).order_by("-pk"),
    "all columns as named tuples": lambda: books.values_list(named=True).order_by("pk"),
    "one column as tuples": lambda: books.values_list("title").order_by("pk"),
    "flat expression": lambda: books.values_list(Upper("title"), flat=True).order_by("pk"),
    "flat dicts": lambda: books.values_list(JSONObject(t="title"), flat=True).order_by("pk"),
    "flat keys": lambda: books.values_list("pk", flat=True).order_by("pk"),
    "since now": lambda: User.objects.filter(date_joined__lt=timezone.now()).order_by("pk"),
    "aggregated": lambda: User.objects.annotate(Count("groups")).order_by("pk"),
    "prefetching": lambda: User.objects.prefetch_related("groups").order_by("pk"),
    "text keys": lambda: Session.objects.order_by("pk"),
}


@pytest.mark.parametrize("kind", QUERYSETS)
def test_a_queryset_yields_just_what_it_would_have_across_attempts(script, kind):
    shelve("ecadb")
    User.objects.bulk_create(User(username=name) for name in "abcde")
    Session.objects.bulk_create(Session(key, "", timezone.now()) for key in "ecadb")
    expected = list(QUERYSETS[kind]())
    work = Work(expected[1], expected[3])

    script(looping(QUERYSETS[kind], work)).result()
    assert repr(work) == repr(expected)


@pytest.mark.parametrize(
    "items", [books.none, lambda: books.filter(pk__in=[])[:3], books.all, list]
)
def test_an_empty_loop_ends(script, items):
    assert script(looping(items, pytest.fail)).result() is None


@pytest.mark.parametrize(
    ("items", "titles"),
    [
        (lambda: books.filter(owner=0), "ecadb"),
        (lambda: books.filter(owner=0).order_by("title"), "abcde"),
        (lambda: books.filter(owner=0).order_by("title")[:4], "abcd"),
        (lambda: list(books.filter(owner=0).order_by("pk")), "ecadb"),
    ],
)
@pytest.mark.parametrize("change", [Book.delete, Book.save])
def test_no_row_is_skipped_when_the_work_takes_rows_out_of_the_query(script, items, titles, change):
    shelve("ecadb")
    work = Work("c", "d")

    def finish(book):
        work(book.title)
        book.owner, book.title = 1, "z"
        change(book)

    script(looping(items, finish), retries=1).result()
    assert "".join(work) == titles


def test_a_loop_that_adds_rows_to_its_own_table_ends(script):
    shelve("abc")
    script(looping(lambda: books, lambda book: books.create(title=book.title))).result()
    assert books.count() == 6


@pytest.fixture
def members(transactional_db):
    groups = [Group.objects.create(name=name) for name in "xyz"]
    for name in "ab":
        User.objects.create(username=name).groups.set(groups)
    return User.objects.filter(groups__name__in="xyz")


def test_a_row_that_a_join_repeats_comes_once(script, members):
    work = Work()
    script(looping(members.all, work)).result()
    assert [user.username for user in work] == ["a", "b"]


@pytest.mark.parametrize(
    "shape",
    [
        lambda users: users.values("groups__name"),
        lambda users: users.annotate(group=F("groups__name")),
        lambda users: users.values("is_staff").distinct(),
        lambda users: users.values("is_staff").annotate(Count("pk")),
        lambda users: users.annotate(rank=Window(Rank(), order_by="pk")),
        lambda users: users.union(users),
    ],
)
def test_a_queryset_without_one_row_for_each_key_is_refused(script, members, shape):
    assert "list(queryset)" in script(looping(lambda: shape(members), pytest.fail)).refusal()


def test_an_order_whose_keys_do_not_fit_is_refused(script, settings):
    shelve("x" * 200)
    settings.BGTASKS = {"MAX_PAYLOAD": 300}
    assert "by key, any size" in script(looping(lambda: books.order_by("title"), id)).refusal()


@dataclass
class Unregistered:
    name: str
    handle: object


@pytest.mark.parametrize(
    ("later", "expected"), [("abcd", "abcd"), ("abxy", "abxy"), ("acb", "abacb"), ("a", "aba")]
)
def test_a_list_skips_only_the_very_items_that_were_finished(script, later, expected):
    work, lists = Work("c"), iter(["abc", later])

    def items():
        return [Unregistered(name, object()) for name in next(lists)]

    script(looping(items, lambda item: work(item.name))).result()
    assert "".join(work) == expected


def test_a_loop_may_change_its_items(script):
    work = Work(2)
    body = looping(lambda: [{"n": n} for n in range(4)], lambda item: work(item.pop("n")))
    script(body).result()
    assert work == [0, 1, 2, 3]


@pytest.mark.parametrize("fails_at", [0, 2, None])
@pytest.mark.parametrize("first", [[], ["same"]])
def test_a_loop_over_ever_new_items_still_runs_out_of_retries(script, first, fails_at):
    def body(task):
        items = first + [(task.attempt, n) for n in range(4)]
        for index, _ in enumerate(task.iterate(items, save_every=0)):
            task.step("work", int)
            if index == fails_at:
                raise Flaky
        raise Flaky

    assert script(body, retries=2).to_the_end().status == "failed"
