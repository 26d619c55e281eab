"""A loop is one pass of `task.iterate()`. This module decides where it starts, and when it saves.

A loop's identity is its name, if it has one, and its query or first item. Nothing shows what work
its body does, so two loops with one identity could take each other's place. Once a task has shown
that it may have two, their place is marked ambiguous, and they start over on every attempt.
"""

import logging
import math
from collections.abc import Iterator
from copy import copy
from secrets import token_hex
from time import monotonic

from django.utils import timezone

from django_bgtasks import codec
from django_bgtasks.context.places import Identity, Place
from django_bgtasks.context.querysets import PinnedRows, to_timestamp
from django_bgtasks.context.scopes import Scope, innermost
from django_bgtasks.context.sources import Chunk, Position, Source
from django_bgtasks.context.storage import RollbackDetector
from django_bgtasks.exceptions import Interruption, Unresumable
from django_bgtasks.store.checkpoint_entries import Entry

logger = logging.getLogger(__name__)

# A write takes about this many seconds, so quicker items are saved together.
QUICK_ITEM = 0.002
# Each loop that is left by `break` seems to enclose the next, and that chain must not grow forever.
MAX_NESTING = 50

_ALIKE = (
    "Two iterate() loops go through the same items, and the first resumed from a place that may "
    "be the other's, so it may have skipped items. Give each loop its own name=."
)


class AmbiguousLoop(Interruption):
    """Ends an attempt without spending a retry, as one of its loops may have skipped items."""


class Loop:
    """Keeps one loop's place. Only `open`, `save`, `finish` and `mark_ambiguous` query."""

    def __init__(self, scope: Scope, label: str | None, save_every: float) -> None:
        if scope.loop is not None and len(scope.enclosing_loops()) >= MAX_NESTING:
            scope = scope.loop.assume_left(Unresumable(f"Loops nest at most {MAX_NESTING} deep."))
        self._scope, self._storage, self._attempt = scope, scope.storage, scope.storage.attempt
        self._is_named = label is not None
        self._label = f"loop {label}" if self._is_named else "loop"
        self._group = scope.row_name(self._label, "places")
        self._save_every = save_every
        self._reports_progress = not scope.enclosing_loops()
        self._obsolete: set[str] = set()
        self._refusal: Unresumable | None = None
        self._has_duplicate = self._precedes_checkpoint = False
        # Whether the place has changed since it was last written.
        self.has_moved = True

    def open(self, source: Source) -> Iterator[Chunk]:
        """Decide where the loop starts, and return its items from there."""
        digest, times = source.identity()
        now = to_timestamp(timezone.now())
        claimed_at = now - (monotonic() - self._attempt.claim.at)
        self._identity = Identity(f"{digest} {self._label}", times, claimed_at, now)
        self._transaction = RollbackDetector()

        duplicates = self._mark_duplicates()
        self._has_duplicate = bool(duplicates)
        self._take_place()
        if all(other._scope is not self._scope for other in duplicates):
            self._scope.loops.setdefault(self._identity.digest, []).append(self)
        if isinstance(source, PinnedRows):
            self._pin(source)
        stored = self._place.position
        self._start, chunks = source.resume(stored)
        self._place.position = self._start

        # Only an item beyond `_best` is progress that resets the retry count.
        if self._place.is_ambiguous:
            self._best = math.inf
        elif not self._has_resumed:
            self._best = self._best_of([place.position for place in self._stored().values()])
        else:
            self._best = self._best_of([stored] if self._start.done < stored.done else [])
        self._saved_at = monotonic()
        self._report()
        return chunks

    def begin_item(self, cursor: object) -> None:
        self._attempt.safe_point()
        self._cursor, path = cursor, (self.name, self._place.run, cursor)
        is_repeat = self._place.position.done <= self._best
        self._item = Scope(self._storage, self._scope, path, self, is_repeat)
        innermost.set(self._item)
        self._began_at = monotonic()

    def finish_item(self) -> bool:
        """Note that the loop's body got through its item. Return whether a save is due."""
        item, place = self._item, self._place
        if self._refusal is not None:
            raise self._refusal
        if (here := innermost.get()) is not item and (not here or item not in here.outwards()):
            raise Unresumable(
                "Two iterate() loops took turns, as zip() makes them, and could not resume in "
                "step. Iterate over one list of pairs instead."
            )
        innermost.set(self._scope)
        if self._identity.digest in item.loops and not self._has_duplicate:
            place.nests_itself, place.is_ambiguous = True, False
        place.position = Position(place.position.done + 1, place.position.total, self._cursor)
        self.has_moved = True
        self._obsolete |= item.rows
        self._storage.unsaved[self.name] = self.save
        self._report()
        now = monotonic()
        return now - self._began_at >= QUICK_ITEM or now - self._saved_at >= self._save_every

    def finish(self) -> None:
        # Rows may have gone since they were counted.
        self._place.position = self._place.position._replace(total=self._place.position.done)
        self._report()
        if self.name in self._storage.unsaved:
            self.save()
        if not self._is_named and self._place.position.done:
            self._scope.ended_loops.append(self)
        self._attempt.safe_point()

    def assume_left(self, refusal: Unresumable) -> Scope:
        """Move the calling code out of this loop. If the loop goes on, it raises `refusal`."""
        self._refusal = refusal
        innermost.set(self._scope)
        return self._scope

    def save(self) -> None:
        is_further = self._place.position.done > max(self._start.done, self._best)
        advances = is_further and not self._transaction.saw_rollback
        self._scope.save(self.take_entry(), obsolete=self.take_obsolete(), advances=advances)
        # A rollback may undo this write, so the mark is written again when the attempt ends.
        if not self._place.is_ambiguous:
            self._storage.unsaved.pop(self.name, None)
        self._saved_at = monotonic()

    def take_entry(self) -> Entry:
        self.has_moved = False
        place = copy(self._place)
        if self._transaction.saw_rollback:
            place.position = self._start  # The items since then were undone.
        return Entry(self.name, place.encode(), self._group)

    def take_obsolete(self) -> set[str]:
        """Return the rows of the steps and loops inside finished items, to be deleted."""
        obsolete, self._obsolete = self._obsolete, set()
        return obsolete

    def mark_ambiguous(self, *, by_checkpoint: bool = False) -> None:
        self._precedes_checkpoint |= by_checkpoint
        if not self._place.is_ambiguous:
            self._place.is_ambiguous = True
            self._storage.unsaved[self.name] = self.save
            self.save()

    def _mark_duplicates(self) -> list["Loop"]:
        """Mark and return this attempt's earlier loops that have this one's identity."""
        duplicates, enclosing = [], self._scope.enclosing_loops()
        for scope in self._scope.outwards():
            begun = scope.loops.get(self._identity.digest, ())
            duplicates += [other for other in begun if self._identity.matches(other._identity)]
            # An item may have been left by `break`, but the end of a step is certain.
            if scope.loop is None:
                break
        if all(other in enclosing and other._place.nests_itself for other in duplicates):
            return []
        for other in duplicates:
            other._has_duplicate |= other not in enclosing
            other.mark_ambiguous()
        if resumed := [other for other in duplicates if other._has_resumed]:
            # A task whose checkpoint says that the loop is done would not go through it again.
            if any(other._precedes_checkpoint for other in resumed):
                raise Unresumable(_ALIKE)
            logger.warning("%s #%d starts over. %s", self._attempt.name, self._attempt.id, _ALIKE)
            raise AmbiguousLoop(_ALIKE)
        return duplicates

    def _stored(self) -> dict[str, Place]:
        """Return the places that earlier attempts stored here, and that no loop has taken."""
        known = self._scope.stored_places
        if self._label not in known:
            rows = self._storage.read_scope(self._group)
            known[self._label] = {name: Place.decode(text) for name, text in rows.items()}
        return known[self._label]

    def _take_place(self) -> None:
        identity, stored = self._identity, self._stored()
        names = [name for name, place in stored.items() if identity.matches(place.identity)]
        if names:
            self.name, self._place = names[0], stored.pop(names[0])
        else:
            self.name = self._scope.row_name(self._label, identity.digest, str(identity.times))
            self._place = Place(identity)
        if self._has_duplicate or len(names) > 1 or self._place.is_ambiguous:
            self._place = Place(self._place.identity, is_ambiguous=True, run=token_hex(8))
        self._has_resumed = bool(names) and not self._place.is_ambiguous
        self._scope.add_row(self.name)

    def _pin(self, rows: PinnedRows) -> None:
        name = self._scope.row_name("keys", self.name)
        if self._has_resumed and (text := self._storage.read(name)):
            self._scope.add_row(name)
            rows.keys = codec.decode(text)
        else:
            self._place.position = Position()
            self._scope.save(Entry(name, rows.pin()), self.take_entry())

    def _best_of(self, earlier: list[Position]) -> int:
        """Return how far earlier attempts got with other items, unless fewer are left now."""
        if not earlier or self._start.total < min(each.total for each in earlier):
            return -1
        logger.info("Task %s starts a loop afresh, as its items have changed.", self._attempt.id)
        return max(each.done for each in earlier)

    def _report(self) -> None:
        if self._reports_progress:
            done, total, _ = self._place.position
            message = self._attempt.progress[2] if self._attempt.progress else ""
            self._attempt.progress = (done, max(done, total), message)
