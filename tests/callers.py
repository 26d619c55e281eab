"""Callers that race, each on a connection of its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, Event

from django.db import connections, transaction

from tests.waiting import DEADLINE


def _then_disconnect(function, *args):
    try:
        return function(*args)
    finally:
        connections.close_all()


def race(count, function):
    """Call `function(number, line_up)` on `count` threads, and return the results."""
    barrier = Barrier(count, timeout=DEADLINE)

    def call(number):
        try:
            return _then_disconnect(function, number, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(call, range(count)))


@contextmanager
def uncommitted(function, *, roll_back=False):
    """Yield the result of `function`, whose transaction ends when the block is left."""
    results, called, may_commit = [], Event(), Event()

    def call():
        with transaction.atomic():
            try:
                results.append(function())
            finally:
                called.set()
            # Longer than any wait in the block, which must not be ended by the commit.
            may_commit.wait(5 * DEADLINE)
            transaction.set_rollback(roll_back)

    with ThreadPoolExecutor(1) as threads:
        caller = threads.submit(_then_disconnect, call)
        called.wait(DEADLINE)
        try:
            yield results[0] if results else caller.result()
        finally:
            may_commit.set()
        caller.result()
