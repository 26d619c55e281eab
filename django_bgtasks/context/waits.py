"""Runs sleeps and waits: steps that end the attempt, until their result is there."""

import time
from copy import copy
from functools import partial
from typing import Any

from django_bgtasks import codec
from django_bgtasks.context.scopes import Scope
from django_bgtasks.context.steps import Step
from django_bgtasks.context.storage import open_transactions
from django_bgtasks.exceptions import Suspended, Unresumable
from django_bgtasks.scheduling.waits import WaitRequest
from django_bgtasks.status import WaitingFor
from django_bgtasks.store.attempt import storable
from django_bgtasks.validators import NAME_LENGTH


class Sleep(Step):
    """Tracks one call of `task.sleep()`."""

    kind = WaitingFor.SLEEP.value

    def run(self, name: str, seconds: float | None) -> str:
        """Return the checkpoint of the ended wait, or else raise `Suspended`."""
        name = storable(name, NAME_LENGTH)[:NAME_LENGTH]
        with self.running():
            text = self.stored_text()
            if text is None:
                kind = WaitingFor(self.kind)
                text = self._wait(WaitRequest(self._name, kind, name, seconds, time.time()))
        return text

    def _wait(self, request: WaitRequest) -> str:
        # Imported here, as `current_task()` must work before the apps load.
        from django_bgtasks.store import waits

        scope, storage = self._scope, self._scope.storage
        self._check_resumable()
        if any(loop.has_moved for loop in scope.enclosing_loops()):
            scope.save()
        found = None
        # A sleep without a checkpoint is nearly always new. If not, the completer finds out.
        if request.kind == WaitingFor.VALUE or request.seconds == 0:
            found = storage.write_with(partial(waits.poll, storage.attempt, request), request.step)
        if found is None:
            storage.attempt.suspension = Suspended(request)
            raise copy(storage.attempt.suspension)
        scope.add_row(request.step)
        return found

    def _check_resumable(self) -> None:
        if open_transactions():
            raise Unresumable(
                f"A task cannot sleep or wait, as at {self._label!r}, inside atomic(): the attempt "
                "ends there, which would roll the block back. Call it after the block."
            )
        loops = self._scope.enclosing_loops()
        if self._scope.is_repeat or any(loop.place.is_ambiguous for loop in loops):
            raise Unresumable(
                f"The loop around {self._label!r} starts over, so the task might never get past "
                "it. Give the loop its own name=, and make a list of items in a step."
            )

    def _called_twice(self) -> Unresumable:
        return Unresumable(
            f"The sleep {self._label!r} was begun twice, so a later attempt could not tell which "
            f'has ended. Give each its own name, such as f"{self._label}-{{number}}", or loop with '
            "task.iterate(), where each item has its own sleeps."
        )


class ValueWait(Sleep):
    """Tracks one call of `task.wait_for()`, which is a sleep that a value can end."""

    kind = WaitingFor.VALUE.value

    def __init__(self, scope: Scope, name: str, key: object) -> None:
        self._value_name = name
        super().__init__(scope, name, *(() if key is None else [str(key)]))

    def value(self, timeout: float | None) -> Any:
        if not (text := self.run(self._value_name, timeout)):
            raise TimeoutError(f"No value named {self._value_name!r} was sent in time.")
        return codec.decode(text)

    def _called_twice(self) -> Unresumable:
        return Unresumable(
            f"wait_for({self._label!r}) was called twice, so a later attempt could not tell the "
            'values apart. Give each call its own key=, such as key="reminded" or key=number, or '
            "loop with task.iterate(), where each item has its own waits."
        )
