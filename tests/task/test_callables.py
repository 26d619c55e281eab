"""Whatever is callable can be a task, and takes every call that it would take directly."""

import asyncio
import inspect
import json
import os
from datetime import date
from functools import cache, partial, update_wrapper, wraps
from io import StringIO
from types import MethodType
from unittest import mock

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.management import CommandError, call_command
from django.db import transaction

from django_bgtasks import background_task, current_task
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Schedule, Task
from django_bgtasks.testing import assert_enqueued, run_tasks

pytestmark = [pytest.mark.once, pytest.mark.django_db]

MASK = "*" * 20


def pair(first, second=None):
    return [first, second]


async def apair(first, second=None):
    return [first, second]


def log_in(user, password, note=""): ...


def passing(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def injecting(function):
    return wraps(function)(lambda *args, **kwargs: function("given", *args, **kwargs))


def consuming(function):
    return wraps(function)(
        lambda *args, **kwargs: [kwargs.pop("tenant"), function(*args, **kwargs)]
    )


def consuming_first(function):
    return wraps(function)(lambda *args: function(*args[1:]))


def with_token(function):
    return wraps(function)(lambda token, *args, **kwargs: function(*args, **kwargs))


def resigned(function):
    return wraps(function)(lambda a, b, c: function(a + b, c))


def blocking(function):
    return wraps(function)(lambda *args: asyncio.run(function(*args)))


def awaiting(function):
    @wraps(function)
    async def wrapper(*args):
        return function(*args)

    return wrapper


def signed(function):
    wrapper = passing(function)
    wrapper.__signature__ = inspect.signature(function)
    return wrapper


@mock.patch("os.getcwd", return_value="patched")
def patched(first, getcwd):
    return [first, os.getcwd()]


class Pairing:
    def __init__(self, first):
        self.first = first

    def __call__(self, second):
        return [self.first, second]

    def method(self, second):
        return [self.first, second]


class AsyncPairing(Pairing):
    async def __call__(self, second):
        return [self.first, second]


class Wrapper:
    def __init__(self, function):
        update_wrapper(self, function)

    def __call__(self, *args):
        return self.__wrapped__("given", *args)


class Proxy(Wrapper):
    """Passes for the function, as the decorators of `wrapt` do."""

    __class__ = property(lambda self: type(self.__wrapped__))

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)


CALLS = {
    "injecting": (injecting(injecting(pair)), (), {}, ["given", "given"]),
    "injecting, over a set signature": (injecting(signed(pair)), (), {}, ["given", None]),
    "consuming": (consuming(pair), (1,), {"tenant": "a"}, ["a", [1, None]]),
    "consuming by position": (with_token(pair), (0, 1, 2), {}, [1, 2]),
    "another signature": (passing(resigned(pair)), (1, 2, 4), {}, [3, 4]),
    "mock.patch": (patched, (1,), {}, [1, "patched"]),
    "cache": (cache(pair), (1,), {"second": 2}, [1, 2]),
    "atomic": (transaction.atomic(injecting(pair)), (), {}, ["given", None]),
    "async over sync": (awaiting(pair), (1, 2), {}, [1, 2]),
    "sync_to_async": (sync_to_async(pair), (1, 2), {}, [1, 2]),
    "sync that returns the coroutine": (injecting(apair), (2,), {}, ["given", 2]),
    "sync that runs the coroutine": (blocking(apair), (1, 2), {}, [1, 2]),
    "async_to_sync": (async_to_sync(apair), (1, 2), {}, [1, 2]),
    "partial": (partial(pair, 1), (2,), {}, [1, 2]),
    "partial with a keyword": (partial(pair, second=2), (1,), {"second": 3}, [1, 3]),
    "partial, wrapped": (update_wrapper(partial(pair, 1), pair), (), {}, [1, None]),
    "async partial": (partial(apair, 1), (2,), {}, [1, 2]),
    "object": (Pairing(1), (2,), {}, [1, 2]),
    "async object": (AsyncPairing(1), (2,), {}, [1, 2]),
    "partial of an async object": (partial(AsyncPairing(1), 2), (), {}, [1, 2]),
    "wrapper object": (Wrapper(pair), (), {}, ["given", None]),
    "wrapper object over async": (Wrapper(apair), (), {}, ["given", None]),
    "bound method": (Pairing(1).method, (2,), {}, [1, 2]),
    "bound method, injecting": (MethodType(injecting(pair), 2), (), {}, ["given", 2]),
    "proxy": (Proxy(pair), (), {}, ["given", None]),
    "builtin without a signature": (max, (1, 2), {}, 2),
}


def finished(row):
    run_tasks()
    row.refresh_from_db()
    return row


def bgtasks(*words):
    call_command("bgtasks", *map(str, words), stdout=(output := StringIO()), stderr=StringIO())
    return output.getvalue()


@pytest.mark.parametrize(("function", "args", "kwargs", "result"), CALLS.values(), ids=CALLS)
def test_a_worker_returns_what_a_plain_call_does(function, args, kwargs, result):
    task = background_task(unique=True)(function)
    row = task.enqueue(*args, **kwargs)
    plain = task(*args, **kwargs)

    assert task.enqueue(*args, **kwargs) == row == assert_enqueued(task, *args, **kwargs)
    assert (asyncio.run(plain) if inspect.iscoroutine(plain) else plain) == result
    assert finished(row).result == result


@pytest.mark.parametrize(
    "function",
    [
        cache(pair),
        transaction.atomic(pair),
        sync_to_async(pair),
        signed(pair),
        resigned(pair),
        with_token(pair),
        partial(pair, second=1),
        Pairing(1),
        Pairing(1).method,
        MethodType(transaction.atomic(log_in), 1),
    ],
)
def test_a_call_that_surely_cannot_fit_is_refused(function):
    with pytest.raises(TypeError, match="does not fit"):
        background_task(function).enqueue()


def test_a_refusal_shows_no_secret_of_a_partial():
    task = background_task(name="log_in")(partial(lambda user, password: 1, password="sesame"))

    with pytest.raises(TypeError, match="does not fit") as refusal:
        task.enqueue()
    assert "sesame" not in str(refusal.value)


def test_a_task_of_a_task_is_still_the_current_task():
    inner = background_task(name="inner")(lambda: current_task().name)

    assert finished(background_task(name="outer")(inner).enqueue()).result == "outer"


def test_a_generator_below_a_decorator_is_not_taken_for_success():
    def generator():
        yield

    assert finished(background_task(passing(generator)).enqueue()).status == "failed"
    with pytest.raises(TypeError, match="is a generator"):
        background_task(partial(generator))


def test_keys_tell_apart_the_calls_of_a_decorated_function():
    def sync(connection, order_id): ...

    whole = background_task(name="whole", unique=True)(injecting(sync))
    by_order = background_task(name="by_order", unique="{order_id}")(injecting(sync))
    by_tenant = background_task(name="by_tenant", unique="{tenant}")(consuming(pair))

    assert whole.enqueue(1) == whole.enqueue(1) != whole.enqueue(2)
    assert by_order.enqueue(order_id=1) != by_order.enqueue(order_id=2)
    assert by_tenant.enqueue(1, tenant="a") == by_tenant.enqueue(2, tenant="a")
    with pytest.raises(InvalidOption, match="Pass it by keyword"):
        by_order.enqueue(1)


def unlock(password, note=""): ...


@pytest.mark.parametrize(
    ("function", "args", "shown"),
    [
        (transaction.atomic(log_in), ["ada", "sesame"], ["ada", MASK]),
        (passing(log_in), ["ada", 1234, "hi"], ["ada", MASK, MASK]),
        (injecting(log_in), ["sesame"], [MASK]),
        (injecting(log_in), ["sesame", "hi"], [MASK, MASK]),
        (consuming_first(unlock), ["acme", "sesame"], [MASK, MASK]),
        (consuming_first(unlock), ["acme", "sesame", "hi"], [MASK, MASK, MASK]),
        (with_token(pair), ["sesame", "a"], [MASK, "a"]),
        (partial(log_in, "ada"), ["sesame", "hi"], [MASK, "hi"]),
        (passing(pair), ["a"], ["a"]),
    ],
)
def test_an_argument_that_may_be_a_secret_is_masked(function, args, shown):
    row = background_task(function).enqueue(*args)

    assert json.loads(bgtasks("show", row.pk, "--json"))["args"] == shown


def report(connection, day: "date"): ...


class Report:
    def __call__(self, day: "date"): ...


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (partial(report, None), ["2030-01-31"]),
        (Report(), ["2030-01-31"]),
        (cache(report), ["1", "2030-01-31"]),
        (with_token(report), ["0", "1", "2030-01-31"]),
        (injecting(report), ["day=2030-01-31"]),
        (consuming(report), ["1", "day=2030-01-31", "tenant=a"]),
    ],
)
def test_typed_arguments_are_converted_by_the_parameter_that_they_reach(function, words):
    bgtasks("enqueue", background_task(function).name, *words)

    row = Task.objects.get()
    assert row.kwargs.get("day", row.args and row.args[-1]) == date(2030, 1, 31)


def test_a_typed_argument_is_not_converted_by_a_guess():
    with pytest.raises(CommandError, match="Give it by name"):
        bgtasks("enqueue", background_task(injecting(report)).name, "2030-01-31")


def test_a_schedule_may_rely_on_supplied_arguments():
    background_task(name="partial", every=60)(partial(pair, 1))
    task = background_task(every=60)(injecting(pair))
    schedule = Schedule.objects.create(name="hourly", task_name=task, every=3600)

    assert finished(schedule.run_now()).result == ["given", None]
