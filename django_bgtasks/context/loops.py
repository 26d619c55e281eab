"""Runs the loops of `task.iterate()`: hands out their items, and saves their places."""

import logging
import math
from collections.abc import AsyncIterator, Iterator
from time import monotonic
from typing import Generic, TypeVar

from asgiref.sync import sync_to_async

from django_bgtasks import codec
from django_bgtasks.context import format_1, matching
from django_bgtasks.context.querysets import PinnedRows
from django_bgtasks.context.scopes import Scope, innermost
from django_bgtasks.context.sources import Chunk, Position, Source
from django_bgtasks.exceptions import Unresumable
from django_bgtasks.store.checkpoints import Entry

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A write takes about this many seconds, so quicker items are saved together.
QUICK_ITEM = 0.002
# Each loop that is left by `break` seems to enclose the next, and that chain must not grow forever.
MAX_NESTING = 50


class Loop:
    """Moves one loop's place on as its items finish. Only `open`, `save` and `finish` query."""

    def __init__(self, scope: Scope, name: str | None, save_every: float) -> None:
        if scope.loop is not None and len(scope.enclosing_loops()) >= MAX_NESTING:
            scope = scope.assume_break(Unresumable(f"Loops nest at most {MAX_NESTING} deep."))
        self._scope, self._storage, self._attempt = scope, scope.storage, scope.storage.attempt
        self._name, self._save_every = name, save_every
        self._reports_progress = not scope.enclosing_loops()

    def open(self, source: Source) -> Iterator[Chunk]:
        """Decide where the loop starts, and return its items from there."""
        state, unused = matching.begin_loop(self._scope, self._name, source)
        self._state, place = state, state.place
        self._old = old = format_1.find(self._scope, self._name, source)
        if old and not state.has_resumed:
            place.position = old.position
        if isinstance(source, PinnedRows):
            self._pin(source)
        state.start, chunks = source.resume(place.position)
        if state.start.done < place.position.done:
            unused = [place.position]
        place.position = state.start

        if place.is_ambiguous:
            state.best = math.inf
        elif unused and state.start.total >= min(each.total for each in unused):
            # Going as far as an earlier attempt did is no progress, unless fewer items are left.
            state.best = max(each.done for each in unused)
            logger.info("Task %s starts a loop over, as no stored place fits.", self._attempt.id)
        self._saved_at = monotonic()
        self._report_progress()
        return chunks

    def begin_item(self, cursor: object) -> None:
        self._attempt.safe_point()
        state = self._state
        self._cursor = cursor
        path: object = (state.name, state.place.run, cursor)
        if self._old and self._old.position.done == state.place.position.done:
            path = self._old.item_path(cursor)
        is_repeat = state.place.position.done <= state.best
        self._item = Scope(self._storage, self._scope, path, state, is_repeat)
        innermost.set(self._item)
        self._began_at = monotonic()

    def finish_item(self) -> bool:
        """Note that the loop's body got through its item. Return whether a save is due."""
        state, item, place = self._state, self._item, self._state.place
        if state.refusal is not None:
            raise state.refusal
        if (here := innermost.get()) is not item and (not here or item not in here.outwards()):
            raise Unresumable(
                "Two iterate() loops are advanced together, as by zip(), and could not resume at "
                "the same item. Iterate over one list of pairs instead."
            )
        innermost.set(self._scope)
        if item.loops or place.nests_itself:
            matching.check_nesting(self._scope, state, item)
        place.position = Position(place.position.done + 1, place.position.total, self._cursor)
        state.has_moved = True
        state.obsolete |= item.rows
        self._storage.unsaved[state.name] = self.save
        self._report_progress()
        now = monotonic()
        return now - self._began_at >= QUICK_ITEM or now - self._saved_at >= self._save_every

    def save(self) -> None:
        self._scope.save_loop(self._state)
        self._saved_at = monotonic()

    def finish(self) -> None:
        place = self._state.place
        # Rows may have gone since they were counted.
        if place.position.total != place.position.done:
            place.position = place.position._replace(total=place.position.done)
            self._scope.save_loop_at_end(self._state)
        self._report_progress()
        if self._state.name in self._storage.unsaved:
            self.save()
        if self._name is None and place.position.done:
            self._scope.ended_loops.append(self._state)
        self._attempt.safe_point()

    def _pin(self, rows: PinnedRows) -> None:
        """Give `rows` the keys that an earlier attempt stored, or store them now."""
        name = self._scope.row_name("keys", (self._old or self._state).name)
        if (self._old or self._state.has_resumed) and (text := self._storage.read(name)):
            self._scope.add_row(name)
            rows.keys = codec.decode(text)
        else:
            self._state.place.position = Position()
            self._scope.save(Entry(name, rows.pin()), self._state.take_entry())

    def _report_progress(self) -> None:
        if self._reports_progress:
            done, total, _ = self._state.place.position
            message = self._attempt.progress[2] if self._attempt.progress else ""
            self._attempt.progress = (done, max(done, total), message)


class Iteration(Generic[T]):
    """Hands a source's items to `for` or `async for`. In a plain call it has no `Loop`."""

    def __init__(self, top: Scope | None, source: Source, name: str | None, save_every: float):
        self._top, self._source, self._name, self._save_every = top, source, name, save_every

    def __length_hint__(self) -> int:
        """Keep no place for `list()` and its like, which take every item before any is done."""
        self._top = None
        return 0

    def __iter__(self) -> Iterator[T]:
        loop = self._new_loop()
        for chunk in self._open(loop):
            for cursor, item in chunk:
                if loop:
                    loop.begin_item(cursor)
                yield item
                if loop and loop.finish_item():
                    loop.save()
        if loop:
            loop.finish()

    async def __aiter__(self) -> AsyncIterator[T]:
        loop = self._new_loop()
        chunks = await sync_to_async(self._open)(loop)
        while (chunk := await sync_to_async(lambda: next(chunks, None))()) is not None:
            for cursor, item in chunk:
                if loop:
                    loop.begin_item(cursor)
                yield item
                if loop and loop.finish_item():
                    await sync_to_async(loop.save)()
        if loop:
            await sync_to_async(loop.finish)()

    def _new_loop(self) -> Loop | None:
        return Loop(self._top.current(), self._name, self._save_every) if self._top else None

    def _open(self, loop: Loop | None) -> Iterator[Chunk]:
        if loop:
            return loop.open(self._source)
        if isinstance(self._source, PinnedRows):
            self._source.pin()
        return self._source.resume(Position())[1]
