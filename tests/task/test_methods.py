"""A method runs with the instance or the class that it was enqueued through, or is refused."""

import inspect
import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.template import Context, Template
from django.test.utils import isolate_apps

from django_bgtasks import background_task, enqueue_many, registry
from django_bgtasks.exceptions import InvalidOption, Unstorable
from django_bgtasks.models import Schedule, Task
from django_bgtasks.testing import assert_enqueued, enqueued, run_tasks
from tests.processes import ROOT
from tests.task import methods
from tests.task.methods import BulkMailer, Mailer, Novel, Thriller
from tests.task.test_callables import MASK, bgtasks, finished
from tests.testapp.tasks.basics import echo

pytestmark = [pytest.mark.once, pytest.mark.django_db]


@pytest.fixture
def novel():
    return Novel.objects.create(title="Emma")


def test_a_models_method_runs_on_the_row_as_it_is_then(novel):
    row = novel.rename.enqueue("Persuasion")
    Novel.objects.update(title="Sanditon")

    assert (row.name, row.args) == ("tests.task.methods.Novel.rename", (novel, "Persuasion"))
    assert finished(row).result == "Sanditon"
    assert Novel.objects.get().title == "Persuasion"


def test_a_plain_call_of_a_method_runs_here_and_now(novel):
    assert (novel.rename("a"), Novel.rename(novel, "b"), novel.title) == ("Emma", "a", "b")
    assert async_to_sync(novel.shout)(2) == "bb"
    assert str(inspect.signature(novel.shout)) == "(times)"
    assert novel.rename == novel.rename != Novel(pk=9).rename
    assert Template("{{ novel.describe }}").render(Context({"novel": novel})) == ""


def test_every_way_to_enqueue_takes_the_instance_along(novel):
    novel.shout.using(priority=3).enqueue(1)
    async_to_sync(novel.shout.aenqueue)(2)
    enqueue_many([novel.shout.prepare(times=3), Novel.shout.prepare(novel, 4)])
    soon = novel.rename_soon.enqueue("a")
    run_tasks()

    shouts = Task.objects.filter(name=novel.shout.name).order_by("id")
    assert [(each.priority, each.result) for each in shouts] == [
        (3, "a"),
        (0, "aa"),
        (0, "aaa"),
        (0, "aaaa"),
    ]
    assert soon.priority == 9


def test_an_inherited_method_runs_with_the_instances_own_class():
    thriller = Thriller.objects.create(title="Jaws")

    assert finished(thriller.describe.enqueue()).result == "Thriller Jaws"
    assert finished(thriller.label.enqueue("A")).result == "A Thriller"
    assert finished(Thriller.count.enqueue()).result == ["Thriller", 1]


def test_keys_and_assertions_tell_instances_apart(novel):
    other = Novel.objects.create(owner=2)
    first, duplicate, second = (each.rename.enqueue("a") for each in (novel, novel, other))

    assert first == duplicate == assert_enqueued(novel.rename, title="a")
    assert second == assert_enqueued(Novel.rename, other, "a")
    assert first.limit_key != second.limit_key
    assert (enqueued(other.rename), enqueued(Novel.rename)) == ([second], [first, second])
    with pytest.raises(AssertionError, match="found it 0 times"):
        assert_enqueued(other.rename, "b")


def test_a_method_without_a_saved_model_is_refused():
    for enqueue in (Mailer().send.enqueue, Mailer.send.enqueue, methods.Labelled().label.enqueue):
        with pytest.raises(TypeError, match="Make it a @staticmethod or a @classmethod"):
            enqueue(True)
    with pytest.raises(TypeError, match="needs a Novel, not int"):
        Novel.shout.enqueue(7, 1)
    with pytest.raises(Unstorable, match="Save it first"):
        Novel().shout.enqueue(1)
    assert Mailer().send(True) is True


def test_a_decorator_without_wraps_does_not_hide_a_method():
    class Exporter:
        @background_task(name="export")
        @(lambda function: lambda *args: function(*args))
        def export(self): ...

    with pytest.raises(TypeError, match="is a method"):
        Exporter().export.enqueue(True)


@pytest.mark.parametrize("holder", [Mailer, Mailer(), BulkMailer, BulkMailer()])
def test_static_and_class_methods_work_in_either_order(holder):
    name = (holder if isinstance(holder, type) else type(holder)).__name__
    for task in (holder.static_above, holder.static_below):
        assert task(1) == finished(task.enqueue(1)).result == 1
    for task in (holder.class_above, holder.class_below):
        assert task(1) == finished(task.using(priority=1).enqueue(1)).result == [name, 1]
    assert finished(holder.class_async.enqueue(1)).result == [name, 1]


def test_keys_and_assertions_tell_subclasses_apart():
    rows = [each.class_above.enqueue(1) for each in (Mailer, BulkMailer, BulkMailer)]

    assert rows[0] == assert_enqueued(Mailer.class_above, 1) != rows[1]
    assert rows[1] == assert_enqueued(BulkMailer.class_above, 1) == rows[2]


@pytest.mark.parametrize("path", ["this.Class", "tests.task.methods.Novel"])
def test_a_stored_class_is_never_imported_and_must_be_a_subclass(path):
    row = BulkMailer.class_above.enqueue(1)
    Task.objects.update(terms=row.terms.replace("tests.task.methods.BulkMailer", path))

    assert (finished(row).status, row.attempts, row.error.type) == ("failed", 1, "Undecodable")
    assert "this" not in sys.modules


def test_two_subclasses_with_one_name_are_not_confused():
    first, second = (type("Made", (Mailer,), {}) for _ in range(2))

    assert finished(second.class_above.enqueue(1)).status == "succeeded"
    with pytest.raises(InvalidOption, match="a later class has that name"):
        first.class_above.enqueue(1)


def test_a_task_that_a_class_merely_keeps_is_not_bound(novel):
    class View:
        plain, method, inherited = echo, Novel.shout, BulkMailer.class_above
        made = background_task(max)

    view = View()
    assert finished(view.plain.enqueue(1)).result == 1
    assert finished(view.method.enqueue(novel, 1)).result == "Emma"
    assert finished(view.inherited.enqueue(1)).result == ["BulkMailer", 1]
    assert finished(view.made.enqueue(1, 2)).result == 2


def test_a_class_that_is_made_twice_keeps_its_class_method():
    @dataclass(slots=True)
    class Report:
        @classmethod
        @background_task(every=60)
        def send(cls):
            return cls is Report

    assert finished(Report.send.enqueue()).result is True


def test_a_faulty_method_is_refused_with_its_class():
    # Python 3.11 wraps what `__set_name__` raises.
    with pytest.raises((InvalidOption, RuntimeError)) as scheduled:

        class Scheduled:
            @background_task(every=60)
            def send(self): ...

    class Cached:
        @staticmethod
        @cache
        @background_task
        def send(): ...

    assert "calls it with no arguments" in str(scheduled.value.__cause__ or scheduled.value)
    for use in (run_tasks, Cached.send.__wrapped__.enqueue):
        with pytest.raises(InvalidOption, match="Put @background_task on top"):
            use()


def test_a_class_method_below_classmethod_never_runs_on_a_guessed_class():
    class Base:
        @classmethod
        @background_task
        def send(cls, value=None):
            return [cls.__name__, value]

    class Child(Base): ...

    with pytest.raises(InvalidOption, match="would lose its instance or subclass"):
        background_task(on_failure=Child.send)(max)
    with pytest.raises(InvalidOption, match="Put @background_task above @classmethod"):
        Child.send.enqueue(1)
    assert not Task.objects.exists()


@isolate_apps("tests.testapp")
def test_a_models_class_method_knows_its_subclass_from_the_first_call():
    class Counted:
        @classmethod
        @background_task
        def kind(cls):
            return cls.__name__

    class Essay(Counted, Novel):
        class Meta:
            app_label = "testapp"
            proxy = True

    assert finished(Essay.kind.enqueue()).result == "Essay"


def test_a_worker_finds_the_class_of_a_method_that_it_imported_late():
    class Late:
        @classmethod
        @background_task
        def send(cls, value=None):
            return [cls.__name__, value]

    assert registry.by_name[Late.send.name].function(1) == ["Late", 1]


def test_the_command_line_takes_the_instances_key_and_masks_the_rest(novel):
    bgtasks("enqueue", Novel.rename.name, novel.pk, "7", "sesame")
    row = Task.objects.get()

    assert row.args == (novel, "7", "sesame")
    assert json.loads(bgtasks("show", row.pk, "--json"))["args"][1:] == ["7", MASK]
    for name in (Novel.describe.name, Mailer.send.name):
        with pytest.raises(CommandError, match="cannot take its argument 'self'"):
            bgtasks("enqueue", name, novel.pk)


def test_a_schedule_or_a_hook_never_drops_an_instance_or_a_subclass(novel):
    schedule = Schedule.objects.create(name="a", task_name=Novel.shout, args=[novel, 2], every=60)
    assert finished(schedule.run_now()).result == "EmmaEmma"

    for bound in (novel.describe, Thriller.count):
        with pytest.raises(ValidationError, match="would lose its instance or subclass"):
            Schedule.objects.create(name="b", task_name=bound, every=60)
    with pytest.raises(InvalidOption, match="would lose its instance or subclass"):
        background_task(on_failure=BulkMailer.class_above)(max)


@pytest.mark.django_db(transaction=True)
def test_a_real_worker_runs_methods(start_worker, novel):
    rows = [novel.shout.enqueue(2), Thriller.count.enqueue(), BulkMailer.class_async.enqueue(1)]
    start_worker("--burst", bgtasks={"IMPORTS": [methods.__name__]}).wait()

    assert [row.join(0).result for row in rows] == ["EmmaEmma", ["Thriller", 1], ["BulkMailer", 1]]


PROGRAM = """
from django.db import models
from django_bgtasks import background_task

@background_task
def notify(order: "Order") -> None: ...

class Order(models.Model):
    @background_task
    def ship(self, days: int) -> str: return ""
    @background_task
    @classmethod
    def below(cls, days: int) -> str: return ""
    @classmethod
    @background_task(retries=1)
    def above(cls, days: int) -> str: return ""
    @staticmethod
    @background_task
    def static(days: int) -> str: return ""

class View:
    kept = notify

class Rush(Order): ...

order = Rush()
text: str = order.ship(1) + Order.above(1) + order.below(1) + order.static(1)
order.ship.using(priority=1).enqueue(1)
Order.ship.enqueue(order, 1)
Rush.below.enqueue(1)
Rush.above.enqueue(1)
Order.static.enqueue(1)
View().kept.enqueue(order)
order.ship.enqueue("one")  # wrong
Order.ship.enqueue(1)  # wrong
Rush.below.enqueue("one")  # wrong
order.above.enqueue("one")  # wrong
order.static.enqueue("one")  # wrong
"""


def test_type_checkers_see_the_bound_signature(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]

    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    errors = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert errors == {number for number, line in lines if "# wrong" in line}, report
