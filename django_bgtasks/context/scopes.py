"""Tracks which part of a task the code is running in: its top, a step, or one item of a loop.

A row's name includes its scope, so no item or step sees the results of another.

Python does not tell an iterator of a `break`, so the code after one stays in the scope of that
item. If a retry leaves the loop at another item, the steps after it run again.
"""

from collections.abc import Collection, Iterator
from contextvars import ContextVar
from functools import partial

from django_bgtasks import codec
from django_bgtasks.context.places import LoopState, Place
from django_bgtasks.context.storage import RollbackDetector, Storage
from django_bgtasks.exceptions import Unresumable
from django_bgtasks.store.attempt import storable
from django_bgtasks.store.checkpoints import Entry

# Each coroutine of a `gather` has its own copy, so their scopes do not mix.
innermost: "ContextVar[Scope | None]" = ContextVar("bgtasks_scope", default=None)


class Scope:
    """Names, tracks and saves the steps and loops that begin in one part of a task."""

    def __init__(
        self,
        storage: Storage,
        parent: "Scope | None" = None,
        path: object = None,
        loop: LoopState | None = None,
        is_repeat: bool = False,
    ) -> None:
        self.storage, self.parent, self.path, self.loop = storage, parent, path, loop
        # An earlier attempt got this far, so what is done here resets no retry count.
        self.is_repeat: bool = is_repeat or (parent is not None and parent.is_repeat)
        # The rows written in here, however deep. They are deleted once this part has finished.
        self.rows: set[str] = set()
        # The steps begun right here, by row name. The value is None while one runs.
        self.steps: dict[str, RollbackDetector | None] = {}
        # The loops begun right here by digest, and the unnamed ones that have run to their end.
        self.loops: dict[str, list[LoopState]] = {}
        self.ended_loops: list[LoopState] = []
        # The places that earlier attempts stored here and no loop has taken, by group and name.
        self.stored_places: dict[str, dict[str, Place]] = {}
        # A hash of the steps and loops begun right here, in any order.
        self.history = 0
        self._begun: set[str] = set()

    def current(self) -> "Scope":
        """Given the task's top scope, return the one that the calling code is in."""
        scope = innermost.get()
        return scope if scope is not None and scope.storage is self.storage else self

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def enclosing_loops(self) -> list[LoopState]:
        return [scope.loop for scope in self.outwards() if scope.loop is not None]

    def assume_break(self, refusal: Unresumable) -> "Scope":
        """Move the calling code out of this item. If its loop goes on, it raises `refusal`."""
        if self.loop is None or self.parent is None:
            raise refusal
        self.loop.refusal = refusal
        innermost.set(self.parent)
        return self.parent

    def add_to_history(self, name: str) -> None:
        if name not in self._begun:
            self._begun.add(name)
            self.history ^= int(codec.fingerprint(name)[:15], 16)

    def row_name(self, label: str, *identity: object) -> str:
        # The digest also keeps MySQL from ignoring letter case.
        return f"{storable(label, 200)[:200]} {codec.fingerprint([self.path, label, identity])}"

    def add_row(self, name: str) -> None:
        for scope in self.outwards():
            if scope.parent is not None:
                scope.rows.add(name)

    def save(self, *own: Entry, obsolete: Collection[str] = (), advances: bool = False) -> None:
        """Store entries, and the place of each enclosing loop, so that a retry comes here."""
        entries, obsolete = {entry.name: entry for entry in own}, set(obsolete)
        for loop in self.enclosing_loops():
            if loop.has_moved:
                entries[loop.name] = loop.take_entry()
                obsolete |= loop.take_obsolete()
        for name in obsolete:
            self.storage.unsaved.pop(name, None)
        for scope in self.outwards():
            scope.rows -= obsolete
        for entry in own:
            self.add_row(entry.name)
        self.storage.write(entries.values(), obsolete, advances and not self.is_repeat)

    def save_loop(self, loop: LoopState) -> None:
        """Store the place of a loop that began in this scope."""
        is_further = loop.place.position.done > max(loop.start.done, loop.best)
        advances = is_further and not loop.transaction.saw_rollback
        self.save(loop.take_entry(), obsolete=loop.take_obsolete(), advances=advances)
        # A rollback may undo this write, so the mark is written again when the attempt ends.
        if not loop.place.is_ambiguous:
            self.storage.unsaved.pop(loop.name, None)

    def save_loop_at_end(self, loop: LoopState) -> None:
        self.storage.unsaved[loop.name] = partial(self.save_loop, loop)
