"""Keeps a busy worker from starving the site of SQLite's one write lock.

SQLite has no queue for it. A writer that waits only tries again, at least ten times a second, so
transactions that follow each other with no gap would keep it waiting until its timeout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic, sleep

from django.db.transaction import atomic, on_commit

# Seconds. It is longer than a waiting writer's longest sleep.
_PAUSE = 0.12
# The lock is left free for at least this long for each second that it is held.
_FREE_SHARE = 0.2


class FairWriter:
    """Pauses this process's transactions when they have left the lock too little free time."""

    def __init__(self) -> None:
        self._owed = self._released_at = self._paused_until = 0.0

    @contextmanager
    def transaction(self, alias: str) -> Iterator[None]:
        """Run the block in `atomic()`, which must take the write lock as it begins."""
        while True:
            if (remaining := self._paused_until - monotonic()) > 0:
                sleep(remaining)
            with atomic(alias):
                # Asked with the lock held, as a thread may have waited since before a pause.
                if not self._must_pause(began := monotonic()):
                    # The commit is often the longest part, so it counts too.
                    on_commit(partial(self._release, began), alias)
                    yield
                    return

    def _must_pause(self, now: float) -> bool:
        self._owed = max(self._owed - (now - self._released_at), 0)
        self._released_at = now
        if self._owed >= _PAUSE:
            self._owed, self._paused_until = 0, now + _PAUSE
        return now < self._paused_until

    def _release(self, began: float) -> None:
        self._released_at = monotonic()
        self._owed += (self._released_at - began) * _FREE_SHARE
