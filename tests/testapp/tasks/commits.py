"""Atomic tasks whose transaction goes wrong. They note the signals that are sent about them."""

from contextlib import contextmanager

from django.db import IntegrityError, transaction

from django_bgtasks import background_task, current_task, signals
from tests.ledger import record, wait_for
from tests.testapp.models import Note

SIGNALS = {
    signals.task_succeeded: "succeeded",
    signals.task_retrying: "retrying",
    signals.task_failed: "failed",
}


def note_signal(signal, **kwargs):
    record("signal", label=SIGNALS[signal])


def listen():
    # Not at import, which would give every other test's worker a receiver.
    for signal in SIGNALS:
        signal.connect(note_signal)


@background_task(atomic=True, retries=0)
def pay():
    listen()
    record("start")
    Note.objects.create(text="paid")
    transaction.on_commit(lambda: record("callback", notes=Note.objects.count()))


@background_task(atomic=True, on_crash="fail", backoff=0)
def pay_once(note_id):
    """Under REPEATABLE READ, this conflicts with a write to the note while it waits."""
    listen()
    Note.objects.get(pk=note_id)
    record("start")
    wait_for("go")
    Note.objects.filter(pk=note_id).update(text=f"attempt {current_task().attempt}")


class UndoneAtTheEnd:
    """Middleware whose transaction around the task does not commit."""

    @contextmanager
    def wrap(self, task, captured):
        with transaction.atomic():
            yield
            raise IntegrityError("As a deferred constraint would.")
