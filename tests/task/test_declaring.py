import asyncio
import inspect
import subprocess
import sys
from datetime import timedelta
from typing import TypedDict

import pytest
from django.template import Context, Template

from django_bgtasks import Priority, background_task, options
from django_bgtasks.exceptions import InvalidOption
from tests.processes import ROOT
from tests.testapp.tasks.basics import aecho, echo

pytestmark = pytest.mark.once


def send(order_id, note=""):
    """Send it."""


def test_a_plain_call_runs_here_and_now():
    assert echo(7) == 7
    assert asyncio.run(aecho(7)) == 7


def test_a_task_looks_like_its_function():
    task = background_task(send)

    assert (task.__name__, task.__doc__) == ("send", "Send it.")
    assert task.name == "tests.task.test_declaring.send"
    assert inspect.signature(task) == inspect.signature(send)


def test_a_template_does_not_call_a_task():
    assert Template("{{ task }}").render(Context({"task": echo})) == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_retries": 3}, "no option 'max_retries'. Did you mean 'retries'"),
        ({"retries": -1}, "retries must be a whole number"),
        ({"retries": True}, "retries must be a whole number"),
        ({"priority": 101}, "from -100 to 100"),
        ({"timeout": 0}, "timeout must be more than 0"),
        ({"timeout": "5"}, "number of seconds or a timedelta"),
        ({"backoff": float("nan")}, "backoff must be between"),
        ({"keep": timedelta(days=-1)}, "keep must be between"),
        ({"retry_on": ValueError()}, "must be exception classes"),
        ({"on_crash": "ignore"}, '"retry" or "fail"'),
        ({"on_failure": print}, "must be a @background_task function"),
        ({"queue_name": "a,b"}, "without a comma"),
        ({"queue_name": "q" * 101}, "the limit is 100"),
        ({"name": " "}, "not empty"),
        ({"aliases": "old"}, "aliases must be a list"),
        ({"atomic": 1}, "True or False"),
    ],
)
def test_a_bad_option_is_refused_at_import(options, message):
    with pytest.raises(InvalidOption, match=message):
        background_task(**options)(send)


def test_what_cannot_be_a_task_is_refused_at_import():
    async def coroutine(): ...

    def generator():
        yield

    with pytest.raises(InvalidOption, match="plain `def`"):
        background_task(atomic=True)(coroutine)
    with pytest.raises(TypeError, match="is a generator"):
        background_task(generator)
    with pytest.raises(TypeError, match="made with `def`"):
        background_task(lambda: None)
    with pytest.raises(TypeError, match="options are keywords"):
        background_task("mail")


def test_a_failure_hook_must_take_the_task():
    @background_task
    def hook(): ...

    with pytest.raises(InvalidOption, match="must take one argument"):
        background_task(on_failure=hook)(send)


def test_two_functions_cannot_share_a_name():
    with pytest.raises(InvalidOption, match="are both called"):
        background_task(aliases=[echo.name])(send)


def test_defaults_come_from_settings_then_the_decorator_then_using(settings):
    plain = background_task(name="plain")(send)
    declared = background_task(name="declared", queue_name="mail", priority=Priority.LOW)(send)
    assert plain.prepare(1).options.queue_name == "default"

    settings.BGTASKS = {"QUEUE_NAME": "site", "PRIORITY": 5}
    stored = [
        task.prepare(1).options for task in (plain, declared, declared.using(priority=" high"))
    ]

    assert [(each.queue_name, each.priority) for each in stored] == [
        ("site", 5),
        ("mail", -50),
        ("mail", 50),
    ]


def test_type_checkers_see_the_signature(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "from django_bgtasks import background_task\n"
        "@background_task(retries=1)\n"
        "def send(order_id: int) -> str: return ''\n"
        "text: str = send(1)\n"
        "send.using(priority=1).enqueue(1)\n"
        "send.enqueue('one')\n"
        "send.using(priority=1).prepare()\n"
        "send.using(urgency=1)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]

    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    errors = [line.split(":")[1] for line in report.splitlines() if ": error:" in line]
    assert errors == ["6", "7", "8"], report


def test_an_option_passed_as_an_argument_is_sent_to_using():
    @background_task
    def announce(title): ...

    with pytest.raises(TypeError, match=r"\.using\(run_after=\.\.\.\)\.enqueue"):
        announce.prepare(title="Sale", run_after=60)
    with pytest.raises(TypeError, match=r"keyword argument 'colour'$"):
        announce.prepare(title="Sale", colour="red")


def test_an_option_that_lacks_its_declaration_is_refused():
    class Careless(TypedDict):
        note: str

    with pytest.raises(TypeError, match=r"Declare note as Annotated\[its type, CallOption"):
        options.declared_in(Careless, options.CallOption)
