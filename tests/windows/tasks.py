import asyncio
import os
import socket
import time

from django.dispatch import receiver

from django_bgtasks import background_task, current_task
from django_bgtasks.signals import task_failed, worker_stopping
from tests.ledger import record, wait_for


@background_task
def double(number):
    return 2 * number


@background_task
async def adouble(number):
    await asyncio.sleep(0)
    return 2 * number


@background_task(timeout=0.5, retries=0)
def oversleep():
    try:
        time.sleep(600)
    finally:
        record("cleaned up")


@background_task(timeout=0.5, retries=0)
def read_for_ever():
    silent, _other_end = socket.socketpair()
    silent.recv(1)


@background_task
def crash_once():
    if current_task().attempt == 1:
        os._exit(9)


@background_task
def held_open():
    record("started")
    wait_for("go")


@receiver(task_failed)
def note_failure(task, **kwargs):
    record("failed", id=task.id)


@receiver(worker_stopping)
def note_stop(**kwargs):
    record("stopping")
