"""Each process that runs tasks says when it starts and when it stops."""

import pytest

from django_bgtasks import Worker, signals
from tests.testapp.tasks.announced import HEARING, hear
from tests.testapp.tasks.reliability import bystander

pytestmark = [pytest.mark.once, pytest.mark.django_db(transaction=True)]

ONE_LIFE = ["worker_started", "start", "end", "worker_stopping"]


def test_each_child_sends_the_worker_signals_around_its_tasks(start_worker, ledger):
    ledger.record("go bystander")
    bystander.enqueue()
    bystander.enqueue()

    start_worker("--max-tasks", 1, env=HEARING)

    for each in ledger.wait_for("end", 2):
        ledger.wait_for("worker_stopping", pid=each.pid)
        assert [entry.event for entry in ledger.entries(pid=each.pid)] == ONE_LIFE


def test_an_embedded_worker_sends_them_too_and_outlasts_a_broken_receiver(ledger):
    def broken(**kwargs):
        raise ValueError

    both = (signals.worker_started, signals.worker_stopping)
    pairs = [(signal, receiver) for signal in both for receiver in (broken, hear)]
    ledger.record("go bystander")
    bystander.enqueue()
    for signal, receiver in pairs:
        signal.connect(receiver)
    try:
        Worker(burst=True).run()
    finally:
        for signal, receiver in pairs:
            signal.disconnect(receiver)

    assert [entry.event for entry in ledger.entries()[1:]] == ONE_LIFE
