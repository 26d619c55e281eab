"""Tasks written for Django's own framework."""

from functools import wraps

from tests.backend.framework import task
from tests.bodies import BODIES


@task
def echo(value=None):
    return value


@task(priority=7, queue_name="Mail")
def declared():
    pass


@task
def plain(number):
    return BODIES[number]()


@task
async def coroutine(number):
    return await BODIES[number]()


def describe(context, value):
    result = context.task_result
    return [context.attempt, result.id, result.status, result.enqueued_at.isoformat(), value]


@task(takes_context=True)
def with_context(context, value):
    return describe(context, value)


@task(takes_context=True)
async def coroutine_with_context(context, value):
    return describe(context, value)


@task
def broken():
    raise ValueError("went wrong")


def supplying_first(function):
    return wraps(function)(lambda *args: function("supplied", *args))


@task
@supplying_first
def decorated(first, second):
    return [first, second]


def undecorated(number):
    return BODIES[number]()
