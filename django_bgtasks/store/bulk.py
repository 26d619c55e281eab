"""This goes once `unique` uses `inserts`."""

from datetime import datetime

from django_bgtasks.store.calls import Call
from django_bgtasks.store.inserts import Chunks, insert_chunk

__all__ = ["Chunks", "insert"]


def insert(calls: list[Call], now: datetime, topics: set[str], *, keep_twins: bool) -> None:
    insert_chunk(calls, now, topics, skips_duplicates=keep_twins)
