"""Where in a task a step or loop is: at the top, inside a step, or inside one item of a loop.

A stored name includes its scope, so no item or step ever sees the results of another.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from django_bgtasks import codec
from django_bgtasks.context.journal import Journal
from django_bgtasks.job import storable
from django_bgtasks.store.checkpoints import Entry

# Each coroutine of a `gather` has its own copy, so their scopes do not mix.
innermost: "ContextVar[Scope | None]" = ContextVar("bgtasks_scope", default=None)


class EnclosingLoop(Protocol):
    """What the scope of an item needs from its loop."""

    is_open: bool

    def entry(self) -> Entry: ...

    def take_obsolete(self) -> set[str]: ...


class Scope:
    def __init__(
        self,
        journal: Journal,
        parent: "Scope | None" = None,
        path: Any = None,
        loop: EnclosingLoop | None = None,
        is_new_ground: bool = True,
    ) -> None:
        self.journal, self.parent, self.path, self.loop = journal, parent, path, loop
        # False while a loop repeats what an earlier attempt got through, which earns no retry.
        self.is_new_ground: bool = is_new_ground and (parent is None or parent.is_new_ground)
        # The rows written in here, however deep. They are of no use once this part has finished.
        self.rows: set[str] = set()
        # The steps that were begun right here, and whether each has returned.
        self.steps: dict[str, bool] = {}
        # The loops that were begun right here: how often, by whom, and what was stored of them.
        self.loop_counts: dict[str, int] = {}
        self.loop_runners: dict[str, object] = {}
        self.stored_loops: dict[str, dict[str, str]] = {}

    def current(self) -> "Scope":
        """Given the task's top scope, return the one that the calling code is in."""
        scope = innermost.get()
        if scope is None or scope.journal is not self.journal:
            return self
        return next(each for each in scope.outwards() if each.loop is None or each.loop.is_open)

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @property
    def loops(self) -> list[EnclosingLoop]:
        return [scope.loop for scope in self.outwards() if scope.loop is not None]

    def name(self, label: str, *identity: Any) -> str:
        """Return a row's name. The digest also keeps MySQL from ignoring letter case."""
        return f"{storable(label, 200)[:200]} {codec.fingerprint([self.path, label, identity])}"

    def own(self, name: str) -> None:
        for scope in self.outwards():
            if scope.parent is not None:
                scope.rows.add(name)

    def save(self, entry: Entry, obsolete: set[str], *, advances: bool) -> None:
        """Store `entry`, and the position of each enclosing loop, so that a retry comes here."""
        entries, obsolete = [entry], set(obsolete)
        for loop in self.loops:
            if loop.is_open:
                entries.append(loop.entry())
                obsolete |= loop.take_obsolete()
        for name in obsolete:
            self.journal.unsaved.pop(name, None)
        for scope in self.outwards():
            scope.rows -= obsolete
        self.own(entry.name)
        self.journal.write(entries, obsolete, advances and self.is_new_ground)
