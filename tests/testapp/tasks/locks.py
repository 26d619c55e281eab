"""Tasks for the tests of open transactions, lost replies and corrected arguments."""

from django.db import transaction

from django_bgtasks import Fail, Snooze, background_task, current_task
from tests.ledger import record, wait_for
from tests.testapp.models import Note


@background_task
def report_progress(gate):
    current_task().set_progress(1, 2)
    wait_for(gate)
    current_task().set_progress(2, 2)


@background_task
def checkpoint_in_a_transaction(gate):
    with transaction.atomic():
        current_task().checkpoint("half")
        current_task().set_progress(1, 2)
        record("checkpointed")
        wait_for(gate)


@background_task
def hook(task):
    record("hook", task=task.pk)


@background_task(on_failure=hook, backoff=3600)
def end(how, gate=None):
    record("start", how=how)
    if gate:
        wait_for(gate)
    if how == "fail":
        raise Fail("On purpose.")
    if how == "retry":
        raise ConnectionError
    if how == "snooze":
        raise Snooze(3600)
    while how == "loop":
        current_task().set_progress(0)


@background_task(atomic=True, backoff=3600)
def end_atomically(gate):
    record("start", how="atomic")
    wait_for(gate)
    Note.objects.create(text="atomic")


@background_task
def export(account, tags=()):
    task = current_task()
    seen = [task.step("header", lambda: account), task.last_checkpoint]
    for page in task.iterate(range(3)):
        seen.append(page)
        if page == 1 and task.attempt == 1:
            task.checkpoint(account)
            task.set_progress(1, 3)
            raise Fail("On purpose.")
    return seen
