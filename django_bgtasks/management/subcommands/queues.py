"""Defines the `pause` and `resume` subcommands."""

from argparse import ArgumentParser
from typing import ClassVar

from django_bgtasks import validators
from django_bgtasks.management.subcommands.base import Subcommand, failure
from django_bgtasks.store import queues
from django_bgtasks.store.reports import overview


class SetPaused(Subcommand):
    """Pauses or resumes the named queues."""

    paused: ClassVar[bool]
    changed_text: ClassVar[str]
    unchanged_text: ClassVar[str]

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="+", metavar="QUEUE", help="The queue's name.")

    def run(self) -> None:
        words = [word for given in self.args.queues for word in given.split(",")]
        names = [self.clean("a queue's name", word, validators.queue_name) for word in words]
        known = [state.name for state in overview.queues(cap=1000)]
        changed = {name: queues.set_paused(name, self.paused) for name in dict.fromkeys(names)}
        self.terminal.json(
            [{"name": name, "paused": self.paused, "changed": changed[name]} for name in changed]
        )
        for name, has_changed in changed.items():
            self.terminal.say((self.changed_text if has_changed else self.unchanged_text) % name)
        for name in changed:
            if name not in known:
                hint = validators.suggest(name, known) if known else ""
                message = f"No task or worker has used the queue {name!r}. {hint}".rstrip()
                # A queue may be paused before its first task. But a paused queue is always
                # known, so resuming an unknown one is a typo that leaves the real one paused.
                if not self.paused:
                    raise failure(message)
                self.terminal.note(message)


class Pause(SetPaused):
    """Pauses queues, and warns of a name that nothing uses yet."""

    help = "Stop all workers from starting tasks of these queues. Running tasks finish."
    paused = True
    changed_text = "Paused %s."
    unchanged_text = "%s was paused already."


class Resume(SetPaused):
    """Resumes queues, and fails on a name that nothing uses."""

    help = "Let workers start the tasks of paused queues again."
    paused = False
    changed_text = "Resumed %s."
    unchanged_text = "%s was not paused."
