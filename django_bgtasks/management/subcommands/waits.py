"""Defines the `wake` and `send` subcommands."""

from argparse import ArgumentParser

from django.db.models import Q, QuerySet

from django_bgtasks import validators
from django_bgtasks.management.subcommands.actions import TaskAction
from django_bgtasks.management.subcommands.base import StoreOnce
from django_bgtasks.models import Task
from django_bgtasks.presentation import arguments
from django_bgtasks.status import CANCELLABLE, PENDING, Status, WaitingFor
from django_bgtasks.store import waits


class Wake(TaskAction):
    """Ends sleeps."""

    help = "End the sleeps of tasks, so that they go on now."
    verb, past_tense = "wake", "Woke"
    apply = waits.end_sleeps
    statuses = default_statuses = (Status.WAITING,)
    condition = Q(waiting_for=WaitingFor.SLEEP)


class Send(TaskAction):
    """Sends a value to tasks."""

    help = "Send a value to tasks, for their wait_for()."
    verb, past_tense = "send to", "Sent to"
    statuses = CANCELLABLE
    default_statuses = (*PENDING, Status.RUNNING)

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("value_name", metavar="NAME", help="The name that the tasks wait for.")
        add("--value", action=StoreOnce, help="The value, as JSON or text. By default, None.")
        super().add_arguments(parser)

    def run(self) -> None:
        self._name = self.clean("NAME", self.args.value_name, validators.value_name)
        self._value = self.clean(
            "--value", self.args.value, lambda word, _: arguments.value_of(word)
        )
        super().run()

    def change(self, tasks: QuerySet[Task]) -> int:
        return waits.send(tasks, self._name, self._value)
