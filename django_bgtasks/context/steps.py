"""Runs steps: calls whose result is stored, so that a later attempt skips them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django_bgtasks import codec
from django_bgtasks.context.scopes import Scope, innermost
from django_bgtasks.context.storage import RollbackDetector
from django_bgtasks.exceptions import Unresumable, Unstorable
from django_bgtasks.store.checkpoints import Entry

NOT_STORED = object()


class Step:
    """Tracks one call of `task.step()`. Only `stored_result` and `save` use the database."""

    kind = "step"

    def __init__(self, scope: Scope, label: str, *identity: str) -> None:
        self._label = label
        while (name := scope.row_name(f"{self.kind} {label}", *identity)) in scope.steps:
            earlier = scope.steps[name]
            if earlier is not None and earlier.saw_rollback:
                break
            if earlier is None:
                raise self._called_twice()
            # An item uses a name once, so in a loop this call must come after a `break`.
            scope = scope.assume_break(self._called_twice())
        scope.add_to_history(name)
        self._scope, self._name = scope, name
        self._inside = Scope(scope.storage, scope, name)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._scope.steps[self._name] = None
        token = innermost.set(self._inside)
        try:
            yield
            self._scope.steps[self._name] = self._transaction
        except BaseException:
            # The task may catch this and try the step again.
            del self._scope.steps[self._name]
            raise
        finally:
            innermost.reset(token)

    def stored_text(self) -> str | None:
        self._transaction = RollbackDetector()
        text = self._scope.storage.read(self._name)
        if text is not None:
            self._scope.add_row(self._name)
        return text

    def stored_result(self) -> Any:
        text = self.stored_text()
        return NOT_STORED if text is None else codec.decode(text)

    def save(self, result: object) -> None:
        try:
            text = codec.encode(result)
        except Unstorable as error:
            # A retry would only do the step's work again, and end the same way.
            raise Unresumable(f"The result of step {self._label!r}: {error}") from error
        self._scope.save(Entry(self._name, text), obsolete=self._inside.rows, advances=True)

    def _called_twice(self) -> Unresumable:
        # Numbering the calls would hand one the result of another, once a retry skips some.
        return Unresumable(
            f"Step {self._label!r} was called twice, so a retry could not tell its results apart. "
            f'Give each call its own name, such as f"{self._label}-{{key}}", or loop with '
            "task.iterate(), where each item has its own steps."
        )
