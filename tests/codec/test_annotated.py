"""Dataclasses, named tuples and enums travel when a task's annotations name them."""

import sys
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.utils.timezone import make_aware

from django_bgtasks import background_task
from django_bgtasks.exceptions import Undecodable, Unstorable
from django_bgtasks.models import Schedule, Task
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks import annotated
from tests.testapp.tasks.annotated import (
    Access,
    Colour,
    Login,
    Node,
    Point,
    Price,
    Receipt,
    Size,
    carry,
    sign_in,
)

pytestmark = [pytest.mark.once, pytest.mark.django_db]

HERE = annotated.__name__
ANN = Login(user="ann", password="hunter2")


def stored(tag, payload):
    return Task(encoded_result=f'{{"$t":"{tag}","v":{payload}}}').result


@pytest.mark.django_db(transaction=True)
def test_they_reach_a_worker_and_come_back_to_a_process_that_imported_no_task(
    start_worker, commands
):
    tree = Node([Node([], Price(Decimal(2), 100))], extras={"access": Access.READ | Access.WRITE})
    value = [tree, {Point(1, 2): {Colour.RED}}, Access(0), Size.LARGE, ANN]
    task = carry.enqueue(value)

    start_worker("--burst").wait()

    script = f"t = Task.objects.get(pk={task.pk}); print(t.args[0], t.result)"
    printed = commands.run("shell", "-c", f"from django_bgtasks.models import Task; {script}")
    assert f"{value} {value}" in printed.stdout, printed.stderr


def test_a_dataclass_is_not_initialised_twice_and_keeps_its_other_attributes():
    price = Price(Decimal(2), 100)
    assert price.formatter
    [back] = carry.enqueue(price).args
    assert vars(back) == {"amount": 200, "label": "200 EUR", "was": 2}


def test_the_return_annotation_counts_under_a_decorator():
    task = sign_in.enqueue(ANN)
    run_tasks()
    assert Task.objects.get(pk=task.pk).result == Receipt(Colour.RED)


def test_a_class_that_no_annotation_names_is_refused_with_both_fixes():
    @dataclass
    class Login:
        user: str

    with pytest.raises(Unstorable, match=r"'value'.*annotations.*register_type"):
        carry.enqueue([Login("ann")])


@pytest.mark.parametrize("unique", [True, "{login}"])
def test_unique_tells_them_apart_by_every_field(unique):
    logins = [ANN, Login(user="ann", password="hunter2"), Login(user="ann", password="other")]
    first, same, other = (sign_in.using(unique=unique).enqueue(each).pk for each in logins)
    assert first == same != other


def test_a_schedule_holds_them():
    Schedule.objects.create(name="nightly", task_name="sign_in", every=60, args=[ANN, Point(1)])
    assert repr(Schedule.objects.get(name="nightly").args) == repr([ANN, Point(1)])


def test_a_field_that_was_added_takes_its_default():
    assert stored(f"{HERE}:Login", '{"user":"ann","password":"hunter2"}') == ANN
    assert stored(f"{HERE}:Point", '{"x":1}') == Point(1, 0)


@pytest.mark.parametrize(
    ("tag", "payload", "message"),
    [
        (f"{HERE}:Login", '{"user":"ann"}', "password was not stored. Give it a default"),
        (f"{HERE}:Point", '{"x":1,"z":2}', "no longer has the stored field z"),
        (f"{HERE}:Colour", '"blue"', "not a valid Colour"),
        ("this:Login", "{}", "No task's annotations name the class this:Login. If it was moved"),
        ("http:HTTPStatus", "200", "No task's annotations"),
    ],
)
def test_a_class_that_changed_or_is_not_named_is_an_error_and_imports_nothing(
    tag, payload, message
):
    with pytest.raises(Undecodable, match=message):
        stored(tag, payload)
    assert "this" not in sys.modules


def test_choices_that_were_stored_plain_or_have_moved_read_as_plain_values():
    assert repr(Task(name=carry.name, payload='[["L"],{}]').args) == "('L',)"
    assert repr(stored("choice", '["moved:Size","L"]')) == "'L'"


@background_task(name="reprice")
def reprice(items: dict[str, list[Price | Point | Login]]): ...


def test_json_gives_the_arguments_of_the_class_and_a_misspelt_one_is_refused():
    items = '{"a": [{"amount": 1.10, "factor": 2}, {"x": 1}, [2, 3]]}'
    call_command("bgtasks", "enqueue", "reprice", items, stdout=StringIO())
    made = [Price(Decimal("1.10"), 2), Point(1), Point(2, 3)]
    assert repr(Task.objects.get().args) == repr(({"a": made},))

    with pytest.raises(CommandError, match="no field 'sinse'"):
        call_command("bgtasks", "enqueue", "sign_in", '{"user": "", "password": "", "sinse": null}')


def test_they_are_made_from_json_and_shown_masked(admin_client, settings):
    login = {"user": "ann", "password": "hunter2", "since": "2030-01-02T03:04:00"}
    body = {"name": "sign_in", "args": [login, [1, 2], 3]}
    settings.ROOT_URLCONF = "tests.api.urls"
    answer = admin_client.post("/api/v1/tasks", body, content_type="application/json").json()

    task = Task.objects.get(pk=answer["id"])
    made = Login(user="ann", password="hunter2", since=make_aware(datetime(2030, 1, 2, 3, 4)))
    assert repr(task.args) == repr((made, Point(1, 2), Access(3)))
    assert (answer["args"][0]["password"], answer["args"][1:]) == ("*" * 20, [[1, 2], 3])
    settings.ROOT_URLCONF = "tests.urls"
    page = admin_client.get(f"/admin/django_bgtasks/task/{task.pk}/change/", follow=True).text
    call_command("bgtasks", "show", str(task.pk), stdout=(out := StringIO()))
    for shown in (page, out.getvalue()):
        assert "2030" in shown
        assert "hunter2" not in shown
