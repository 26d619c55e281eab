import asyncio
import time
from contextlib import suppress

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_bgtasks import current_task
from django_bgtasks.context import loops
from django_bgtasks.models import Checkpoint
from tests.context.scripts import Flaky, Script, Work, shelve
from tests.testapp.models import Book, Note


@pytest.fixture
def only_quick_items(monkeypatch):
    monkeypatch.setattr(loops, "QUICK_ITEM", 3600)


def each(task, items, work, **options):
    for item in task.iterate(items, **options):
        work(item)


def test_a_loop_goes_on_after_the_last_finished_item_and_outlives_its_retries(script):
    work = Work(2, 3, 7, 8)
    run = script(lambda task: each(task, range(10), work, chunk_size=3), retries=1)

    progress = run.attempt().progress
    assert (progress.done, progress.total) == (2, 10)
    run.result()
    assert work == list(range(10))
    assert run.task.progress.done == 10


@pytest.mark.django_db(databases=["default", "other"])
def test_a_loop_resumes_inside_a_testcase_too(only_quick_items):
    work = Work(2)
    Script(lambda task: each(task, range(4), work)).result()
    assert work == [0, 1, 2, 3]


@pytest.mark.once
@pytest.mark.parametrize("collect", [list, tuple, sorted])
def test_items_that_were_only_collected_are_not_skipped(script, collect):
    work = Work(2)
    script(lambda task: [work(item) for item in collect(task.iterate(range(4)))]).result()
    assert work == [0, 1, 0, 1, 2, 3]


def test_an_item_that_always_fails_runs_out_of_retries(script):
    task = script(lambda task: each(task, range(5), Work(3)), retries=2).to_the_end()
    assert (task.status, task.attempts) == ("failed", 3)


@pytest.mark.parametrize("pause, save_every", [(loops.QUICK_ITEM, 60), (0, 0)])  # noqa: PT006
def test_a_slow_item_is_saved_before_the_next_begins(script, pause, save_every):
    def body(task):
        stored = []
        for _ in task.iterate("abc", save_every=save_every):
            stored.append(Checkpoint.objects.values_list("value", flat=True).first())
            time.sleep(pause)
        return len(set(stored))

    assert script(body).result() == 3


def test_quick_items_are_saved_together(script, only_quick_items):
    def body(task):
        with CaptureQueriesContext(connection) as queries:
            each(task, range(2000), int, save_every=3600)
        return len(queries)

    assert script(body).result() < 10


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
@pytest.mark.parametrize("alias", ["default", "other"])
@pytest.mark.parametrize("save_every", [0, 3600])
def test_items_whose_transaction_rolled_back_are_done_again(script, alias, save_every):
    work, notes = Work("c"), Note.objects.using(alias)

    def body(task):
        with transaction.atomic(alias):
            for text in task.iterate("abc", save_every=save_every):
                notes.create(text=work(text))

    script(body).result()
    assert sorted(notes.values_list("text", flat=True)) == ["a", "b", "c"]


def test_items_whose_transaction_committed_are_not(script, only_quick_items):
    work = Work("c")

    def body(task):
        with transaction.atomic(), suppress(Flaky):
            return each(task, "abc", work)
        raise Flaky

    script(body).result()
    assert work == ["a", "b", "c"]


def test_a_loop_that_a_retry_skips_does_not_lend_its_place_to_the_next(script):
    work = Work("2b")

    def body(task):
        if not task.last_checkpoint:
            for item in task.iterate("abc"):
                work(f"1{item}")
            task.checkpoint(True)
        for item in task.iterate("abc"):
            work(f"2{item}")

    script(body).result()
    assert work == ["1a", "1b", "1c", "2a", "2a", "2b", "2c"]


def test_loops_from_one_line_keep_their_own_places(script):
    shelve("abc", owner=1)
    shelve("def", owner=2)
    work = Work("e", "b")

    def body(task):
        for owner in (2, 1) if task.attempt == 1 else (1, 2):
            each(task, Book.objects.filter(owner=owner).values_list("title", flat=True), work)

    script(body).result()
    assert "".join(work) == "dabcef"


def test_a_loop_keeps_its_place_when_a_deploy_moves_its_line(script):
    work = Work("b")

    def body(task):
        code = {"work": work}
        padding = "    pass\n" * task.attempt
        exec(f"def f(task):\n{padding}    for x in task.iterate('abc'): work(x)", code)
        code["f"](task)

    script(body).result()
    assert work == ["a", "b", "c"]


def test_a_loop_inside_a_finished_step_is_skipped_with_it(script):
    work = Work("1b", "2b")

    def body(task):
        for name in "12":
            task.step(name, each, task, "abc", lambda item, name=name: work(name + item))

    script(body).result()
    assert work == ["1a", "1b", "1c", "2a", "2b", "2c"]


def test_nested_loops_resume_at_the_inner_item_and_leave_one_row(script):
    work = Work("a1", "b0", "b2", "c1")

    def body(task):
        for outer in task.iterate("abc"):
            for inner in task.iterate("012"):
                work(outer + inner)

    run = script(body, retries=1)
    run.result()
    assert work == [outer + inner for outer in "abc" for inner in "012"]
    assert (Checkpoint.objects.count(), run.task.progress.done) == (1, 3)


@pytest.mark.parametrize("items", ["abc", "aaa"])
def test_each_item_has_its_own_steps(script, items, only_quick_items):
    work, turns = Work("used 1", "used 2"), iter(range(9))

    def body(task):
        for _ in task.iterate(items, save_every=3600):
            work(f"used {task.step('render', next, turns)}")

    script(body).result()
    assert work == ["used 0", "used 1", "used 2"]
    assert Checkpoint.objects.count() == 1


def test_an_item_never_gets_the_step_of_one_that_was_deleted(script):
    shelve("abc")
    work = Work("B")

    def body(task):
        for book in task.iterate(Book.objects.all()):
            work(task.step("shout", book.title.upper))

    run = script(body)
    run.attempt()
    Book.objects.filter(title="b").delete()
    run.result()
    assert work == ["A", "C"]


@pytest.mark.parametrize(("stop", "repeated"), [("b", ["b"]), ("c", ["b", "c", "after"])])
def test_a_step_after_break_is_repeated_only_if_the_loop_ends_elsewhere(script, stop, repeated):
    work = Work("end")

    def body(task):
        for item in task.iterate("abcd"):
            work(item)
            if item == ("b" if task.attempt == 1 else stop):
                break
        task.step("after", work, "after")
        work("end")

    script(body).result()
    assert work == ["a", "b", "after", *repeated, "end"]


def test_a_step_after_break_may_have_the_name_of_one_in_the_loop(script):
    work = Work("end")

    def body(task):
        for item in task.iterate("abc"):
            if task.step("send", work, item) == "b":
                break
        return task.step("send", work, "summary"), work("end")

    assert script(body).result() == ("summary", "end")
    assert work == ["a", "b", "summary", "end"]


def test_a_name_used_twice_in_one_item_is_refused(script):
    def body(task):
        for item in task.iterate("ab"):
            task.step("send", str, item)
            task.step("send", str, item)

    assert "called twice" in script(body).refusal()


@pytest.mark.once
def test_any_number_of_loops_may_end_by_break(script):
    work = Work("end")

    def body(task):
        for number in range(120):
            for item in task.iterate([number, -1]):
                task.step("send", work, item)
                break
        work("end")

    script(body).result()
    assert work == [*range(120), "end"]


def test_a_step_after_a_rollback_does_not_store_the_undone_items(script):
    work = Work("c", "end")

    def body(task):
        with suppress(Flaky), transaction.atomic():
            for text in task.iterate("abc", save_every=3600):
                Note.objects.create(text=work(text))
        task.step("after", int)
        work("end")

    script(body).result()
    assert sorted(Note.objects.values_list("text", flat=True)) == ["a", "b", "c"]


def test_an_async_loop_resumes_and_may_be_left_by_break(script):
    shelve("abcde")
    work = Work("b", "end")

    async def body(task):
        async for book in task.aiterate(Book.objects.all(), chunk_size=2):
            if book.title == "d":
                break
            work(await task.astep("title", str, book))
        await task.astep("after", work, "after")
        work("end")

    script(body).result()
    assert work == ["a", "b", "c", "after", "end"]


async def gathered(task, work, lists, **names):
    async def run(index, items):
        async for item in task.aiterate(items, name=names.get(f"name{index}")):
            await asyncio.sleep(0)
            work(await task.astep("tag", str, f"{index}{item}"))

    order = sorted(enumerate(lists), reverse=task.attempt > 1)
    for outcome in await asyncio.gather(*(run(*pair) for pair in order), return_exceptions=True):
        if outcome:
            raise outcome


@pytest.mark.parametrize(
    ("lists", "names"), [(["abc", "xyz"], {}), (["abc", "abc"], {"name0": "p", "name1": "q"})]
)
def test_gathered_loops_keep_their_places_whichever_starts_first(script, lists, names):
    work = Work("0b", f"1{lists[1][2]}")

    async def body(task):
        await gathered(task, work, lists, **names)

    script(body).result()
    assert sorted(work) == [f"{i}{item}" for i, items in enumerate(lists) for item in items]


def test_gathered_loops_that_look_alike_start_over(script):
    work = Work("0c", "1b")

    async def body(task):
        await gathered(task, work, ["abc", "abc"])

    script(body).result()
    assert sorted(work[-6:]) == ["0a", "0b", "0c", "1a", "1b", "1c"]


def test_zipped_loops_are_refused(script):
    run = script(lambda task: list(zip(task.iterate("ab"), task.iterate("cd"), strict=True)))
    assert "zip()" in run.refusal()


@pytest.mark.once
@pytest.mark.parametrize("items", [iter("ab"), {"a"}, None, 3], ids=lambda x: type(x).__name__)
def test_what_has_no_lasting_order_is_refused(items):
    with pytest.raises(TypeError, match="a queryset or a sequence"):
        current_task().iterate(items)
