import os
import time
from contextlib import suppress
from functools import wraps

import django
import sentry_sdk
from django.contrib.auth.models import User

from django_bgtasks import Fail, background_task


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@background_task(unique=True)
def count_users():
    sentry_sdk.add_breadcrumb(message="counting")
    return User.objects.count()


@background_task(retries=1, backoff=0.01)
@logged
def charge(order, card_token, options):
    sentry_sdk.add_breadcrumb(message="charging")
    try:
        raise ConnectionError("The bank is down.")
    except ConnectionError as error:
        raise ValueError("Not charged.") from error


@background_task
async def refuse():
    sentry_sdk.add_breadcrumb(message="refusing")
    raise Fail("No such order.")


@background_task(retries=0, timeout=0.1)
def spin():
    while True:
        time.sleep(0.01)


@background_task(retries=0, timeout=0.1)
def hang():
    while True:
        with suppress(BaseException):
            time.sleep(60)


@background_task(on_crash="fail", retries=0)
def crash():
    os._exit(1)


if django.VERSION >= (6,):
    from django.tasks import task

    @task
    def divide():
        return 1 / 0
