"""Pollers for the workers that list this module in `IMPORTS`."""

from django_bgtasks import poller
from tests.ledger import record, wait_for
from tests.testapp.tasks.basics import mark


@poller(threads=2)
class Feeder:
    def __init__(self):
        record("made")
        self.has_fed = False

    def __call__(self):
        if not self.has_fed:
            self.has_fed = True
            record("polling")
            wait_for("go")
            mark.enqueue("fed")
            record("fed")
