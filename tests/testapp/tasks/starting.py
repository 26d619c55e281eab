"""Tasks that show what kind of process they run in."""

import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor

from django.conf import settings

from django_bgtasks import background_task
from django_bgtasks.models import Task


@background_task
def stage():
    return settings.STAGE


@background_task
def colour():
    return getattr(sys, "colour", None)


@background_task
def draw():
    return os.getpid(), random.random()


def count_tasks(_):
    return {Task.objects.count() for _ in range(50)}.pop()


@background_task(retries=0)
def count_in_pools():
    count_tasks(0)
    with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(2) as executor:
        counts = [*pool.map(count_tasks, range(4)), *executor.map(count_tasks, range(4))]
    return [*counts, count_tasks(0)]


@background_task(retries=0)
def debug(number):
    breakpoint()
    return number


@background_task(retries=0)
def ask():
    print("Your name?")
    return sys.stdin.read()
