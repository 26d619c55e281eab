"""Lets async code make Celery's blocking calls, as it can on any other broker."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import wraps
from typing import ParamSpec, TypeVar

from django.db import connections

P = ParamSpec("P")
T = TypeVar("T")


def off_event_loop(function: Callable[P, T]) -> Callable[P, T]:
    """Wait for `function` on another thread, if on this one Django would refuse its queries."""

    def on_thread(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        finally:
            connections.close_all()

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            context = copy_context()
            with ThreadPoolExecutor(1, "bgtasks-celery") as thread:
                return thread.submit(lambda: context.run(on_thread, *args, **kwargs)).result()
        return function(*args, **kwargs)

    return call
