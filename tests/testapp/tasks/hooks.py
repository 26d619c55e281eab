"""Tasks with hooks, and tasks that report what `current_task()` tells them."""

from django_bgtasks import Fail, Retry, background_task, current_task


@background_task(api=True)
def hear(task):
    return task.pk, task.status


@background_task
def hear_privately(task):
    return task.pk, task.status


@background_task(on_end=hear, keep=0, aliases=["hooks.heard"])
def heard(fails=False):
    if fails:
        raise Fail("As asked.")


@background_task(on_end=hear, atomic=True)
def heard_atomically():
    pass


@background_task(name="hooks.ping", on_end="hooks.pong")
def ping(task=None):
    pass


@background_task(name="hooks.pong", on_end=ping)
def pong(task):
    pass


@background_task(api=True, expires=60, timeout=30, concurrency=1, limit_key="{key}")
def perishable(key=0):
    pass


@background_task(retries=2, backoff=0)
def count_down(*args, **kwargs):
    task = current_task()
    if task.retries_left:
        raise Retry
    return task.attempt, task.args, task.kwargs
