"""One name stands for one function, however the functions are made."""

import importlib
import subprocess
import sys
from textwrap import dedent

import pytest

from django_bgtasks import background_task
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.testing import run_tasks
from tests.processes import PYTHONPATH

pytestmark = [pytest.mark.once, pytest.mark.django_db]

LIBRARY = """
from django_bgtasks import background_task

def make(value, **options):
    @background_task(**options)
    def made():
        return value
    return made

def unwrapped(function):
    def wrapper(*args):
        return function(*args)
    return wrapper
"""
IMPORTS = "from shop_library import background_task, make, unwrapped\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("shop_library", LIBRARY)
    yield lambda source, name="shop_tasks": write(name, IMPORTS + dedent(source))
    for name in ("shop_library", "shop_tasks", "shop_other"):
        sys.modules.pop(name, None)


def load(name="shop_tasks"):
    return importlib.import_module(name)


def result_of(task):
    row = task.enqueue()
    run_tasks()
    row.refresh_from_db()
    return row.result


@pytest.mark.parametrize(
    "source",
    [
        "first = make(1)\nsecond = make(2)",
        "make(1, name='same')\nmake(2, name='same')",
        "make(1, name='one')\nmake(2, name='two', aliases=['one'])",
        "make(1, name='one', aliases=['old'])\nmake(2, name='two', aliases=['old'])",
        "for each in (1, 2): make(each)",
        "@background_task\n@unwrapped\ndef a(): 1\n@background_task\n@unwrapped\ndef b(): 2",
        "background_task('a'.upper)\nbackground_task('b'.upper)",
        "background_task(retries=1)(print)\nbackground_task(retries=2)(print)",
    ],
)
def test_two_functions_with_one_name_fail_the_import(write, source):
    write(source)

    with pytest.raises(InvalidOption, match=r"shop_tasks\) and .*shop_tasks\) are both .*name="):
        load()


def test_a_clash_says_where_both_functions_are(write):
    write("@background_task\ndef job(): return 1\n@background_task\ndef job(): return 2")

    with pytest.raises(InvalidOption, match=r"shop_tasks.py:2\) and .*shop_tasks.py:4\) are both"):
        load()


def test_two_modules_cannot_take_one_name_from_a_factory(write):
    write("job = make(1)")
    write("job = make(2)", "shop_other")
    load()

    with pytest.raises(
        InvalidOption, match=r"shop_library.py:5, declared by shop_tasks.*by shop_other"
    ):
        load("shop_other")
    with pytest.raises(InvalidOption, match="both called"):
        load("shop_library").make(3)
    assert result_of(load().job) == 1


def test_a_script_cannot_take_one_name_twice(tmp_path):
    (script := tmp_path / "script.py").write_text(LIBRARY + "make(1)\nmake(2)")

    ran = subprocess.run(
        [sys.executable, script], env={"PYTHONPATH": PYTHONPATH}, capture_output=True
    )

    assert b"are both called '__main__.make.<locals>.made'" in ran.stderr


def test_a_factory_that_names_its_tasks_makes_as_many_as_it_likes(write):
    write("jobs = [make(each, name=f'job-{each}') for each in (1, 2)]")

    assert [result_of(job) for job in load().jobs] == [1, 2]


def import_anew(module):
    del sys.modules[module.__name__]
    return load()


@pytest.mark.parametrize("again", [importlib.reload, import_anew])
@pytest.mark.parametrize(
    "source", ["job = make({})", "@background_task(aliases=['old'])\ndef job(): return {}"]
)
def test_a_module_can_run_again_and_its_old_tasks_run_the_new_code(write, source, again):
    write(source.format(1))
    old = load().job
    write("\n\n" + source.format(2))

    new = again(load()).job

    assert (result_of(old), result_of(new)) == (2, 2)


def test_a_reload_may_rename_a_task_and_still_sees_a_clash(write):
    write("@background_task\ndef before(): return 1")
    old = load().before
    write("@background_task(aliases=['shop_tasks.before'])\ndef after(): return 2")
    importlib.reload(load())
    assert result_of(old) == 2

    write("@background_task\ndef after(): return 3\n" * 2)
    with pytest.raises(InvalidOption, match="both called"):
        importlib.reload(load())


def test_a_module_that_calls_a_factory_can_be_reloaded_again_and_again(write):
    write("job = make(1)")
    old = load().job
    for value in (2, 3):
        write(f"job = make({value})")
        importlib.reload(load())
    assert result_of(old) == 3

    write("make(1)\nmake(2)")
    with pytest.raises(InvalidOption, match="both called"):
        importlib.reload(load())


def test_a_failed_import_can_be_tried_again(write):
    write("job = make(1)\n1 / 0")
    with pytest.raises(ZeroDivisionError):
        load()
    write("job = make(2)")

    assert result_of(load().job) == 2


def test_a_test_that_declares_a_task_can_run_twice(write):
    write("""
        def a_test(value):
            @background_task
            def job():
                return value
            return job
    """)
    first = load().a_test(1)
    assert result_of(first) == 1

    assert result_of(load().a_test(2)) == 2
    with pytest.raises(InvalidOption, match="both called"):
        first.enqueue()


def test_a_task_whose_name_a_test_takes_again_never_runs_the_other_function():
    def make(value):
        return background_task(name="made")(lambda: value)

    first, second = make(1), make(2)

    with pytest.raises(InvalidOption, match="both called"):
        first.enqueue()
    assert result_of(second) == 2


@pytest.mark.parametrize("decorator", ["transaction.atomic", "functools.cache", "sync_to_async"])
def test_a_decorator_that_a_worker_would_skip_is_refused(write, decorator):
    write(f"""
        import functools
        from asgiref.sync import sync_to_async
        from django.db import transaction

        @{decorator}
        @background_task(every=60)
        def job(): ...
    """)
    job = load().job

    for use in (run_tasks, job.__wrapped__.enqueue):
        with pytest.raises(InvalidOption, match="Put @background_task on top"):
            use()
