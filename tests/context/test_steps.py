import asyncio
from contextlib import suppress

import pytest
from django.db import transaction

from django_bgtasks import background_task, current_task
from django_bgtasks.models import Checkpoint
from tests.context.scripts import Flaky, Work
from tests.testapp.models import Note


def test_a_step_that_returned_is_not_run_again(script):
    work = Work("b", "c")

    def body(task):
        return [task.step(name, work, piece=name) for name in "abc"]

    assert script(body, retries=1).result() == work == ["a", "b", "c"]


def test_a_step_that_returned_none_is_not_run_again(script):
    work = Work("end")
    script(lambda task: [task.step("mail", work.append, "mail"), work("end")]).result()
    assert work == ["mail", "end"]


def test_names_that_differ_at_all_are_different_steps(script):
    names, work = ["a", "A", "a ", "á", "\0", "x" * 300, "x" * 301], Work("end")

    def body(task):
        return [task.step(name, work, name) for name in names], work("end")

    assert script(body).result()[0] == work[:-1] == names


def test_a_repeated_name_is_refused_rather_than_given_the_first_result(script):
    run = script(lambda task: [task.step("fetch", str, page) for page in (1, 2)])
    assert "'fetch' was called twice" in run.refusal()


def test_a_step_that_raised_may_be_tried_again_at_once(script):
    work = Work("a")

    def body(task):
        with suppress(Flaky):
            task.step("a", work, "a")
        return task.step("a", work, "a")

    assert script(body).result() == "a"


def test_a_step_that_was_rolled_back_runs_again(script):
    def body(task):
        with suppress(Flaky), transaction.atomic():
            task.step("note", Note.objects.create, text="lost")
            raise Flaky
        return task.step("note", Note.objects.create, text="kept").text

    assert script(body).result() == Note.objects.get().text == "kept"


def test_steps_inside_steps_belong_to_them_and_go_when_they_return(script):
    work = Work("b send")

    def sync(account):
        task = current_task()
        return task.step("login", work, f"{account} login"), work(f"{account} send")

    result = script(lambda task: [task.step(name, sync, name) for name in "ab"]).result()

    assert result == [("a login", "a send"), ("b login", "b send")]
    assert work == ["a login", "a send", "b login", "b send"]
    assert Checkpoint.objects.count() == 2


@background_task
def doubled(number):
    return current_task().step("double", lambda: 2 * number)


def test_plain_calls_of_another_task_do_not_share_steps(script):
    assert script(lambda task: [doubled(1), doubled(2)]).result() == [2, 4]


def test_an_unstorable_result_fails_the_task_without_running_the_step_again(script):
    assert "result of step 'open'" in script(lambda task: task.step("open", object)).refusal()


def test_gathered_steps_each_keep_their_own_result(script):
    work = Work("end")

    async def fetch(name):
        await asyncio.sleep(0)
        return await current_task().astep("inner", work, name)

    async def body(task):
        order = "abc" if task.attempt == 1 else "cba"
        results = await asyncio.gather(*(task.astep(name, fetch, name) for name in order))
        results.append(await task.astep("lambda", lambda: fetch("d")))
        work("end")
        return results

    assert script(body).result() == ["c", "b", "a", "d"]
    assert sorted(work) == ["a", "b", "c", "d", "end"]


def test_gathered_steps_of_one_name_are_refused(script):
    async def body(task):
        for outcome in await asyncio.gather(
            *(task.astep("same", str, n) for n in (1, 2)), return_exceptions=True
        ):
            if isinstance(outcome, Exception):
                raise outcome

    assert "called twice" in script(body).refusal()


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("a", "result"), "needs a function"), ((str, 1), "name"), (("a", asyncio.sleep), "astep")],
)
def test_a_step_called_the_wrong_way_says_how(arguments, message):
    with pytest.raises(TypeError, match=message):
        current_task().step(*arguments)
