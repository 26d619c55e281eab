"""What `for` and `async for` get from `task.iterate()` and `task.aiterate()`."""

from collections.abc import AsyncIterator, Collection, Iterator
from typing import Generic, TypeVar

from asgiref.sync import sync_to_async
from django.db.models import Manager, QuerySet

from django_bgtasks.context.loops import Loop
from django_bgtasks.context.querysets import PinnedRows, source_of_rows
from django_bgtasks.context.scopes import Scope
from django_bgtasks.context.sources import Chunk, Items, Position, Source

T = TypeVar("T")


def source_of(items: object, chunk_size: int) -> Source:
    if isinstance(items, Manager):
        items = items.all()
    if isinstance(items, QuerySet):
        return source_of_rows(items, chunk_size)
    if not isinstance(items, Collection) or isinstance(items, set | frozenset):
        raise TypeError(
            f"iterate() takes a queryset or a sequence, which come in the same order on every "
            f"attempt, not a {type(items).__name__}. Pass list(...) or sorted(...)."
        )
    return Items(items, chunk_size)


class Iteration(Generic[T]):
    """Hands out a source's items, and tells a `Loop` of each. A plain call has no `Loop`."""

    def __init__(self, top: Scope | None, source: Source, name: str | None, save_every: float):
        self._top, self._source, self._name, self._save_every = top, source, name, save_every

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
