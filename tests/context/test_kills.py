"""Long tasks under real workers that are killed, stopped and cut off."""

import os
from collections import Counter
from signal import SIGKILL

import pytest

from tests.context.scripts import shelve
from tests.testapp.tasks.long_tasks import export, export_async, spin
from tests.waiting import DEADLINE, wait_until


@pytest.mark.parametrize(
    "exporter", [export, pytest.param(export_async, marks=pytest.mark.once)], ids=["sync", "async"]
)
def test_each_kill_and_deploy_repeats_at_most_one_book(start_worker, ledger, exporter):
    shelve(map(str, range(60)))
    stalls = ["9", "19", "29", "39", "49"]
    task = exporter.using(retries=0).enqueue(stalls)
    worker = start_worker("--grace", 0)

    # More kills than the crash limit: each attempt advanced, so none of them counts.
    for count in range(1, 5):
        os.kill(ledger.wait_for("stalled", count)[-1].pid, SIGKILL)
    ledger.wait_for("stalled", 5)
    wait_until(lambda: task.refresh_from_db() or (task.progress and task.progress.done == 49))
    worker.stop()
    start_worker()

    assert task.join(DEADLINE).status == "succeeded"
    uploads = Counter(entry.title for entry in ledger.entries("upload"))
    assert uploads == Counter([*map(str, range(60)), *stalls])
    assert {entry.token for entry in ledger.entries("upload")} == {1}
    assert ledger.count("login") == 1


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_an_outage_between_two_books_repeats_none(start_worker, ledger, proxy):
    shelve("abc")
    task = export.using(retries=0).enqueue(["b"])
    start_worker(database={"PORT": proxy.port})
    ledger.wait_for("stalled")
    proxy.cut()
    ledger.record("go")

    assert task.join(DEADLINE).status == "succeeded"
    assert [entry.title for entry in ledger.entries("upload")] == ["a", "b", "c"]


def test_a_cancel_is_raised_at_each_kind_of_safe_point(start_worker, ledger):
    tasks = [spin.enqueue(point) for point in ("set_progress", "checkpoint", "step", "iterate")]
    start_worker()
    ledger.wait_for("spinning", 4)
    for task in tasks:
        task.cancel()

    assert [task.join(DEADLINE).status for task in tasks] == ["cancelled"] * 4
    assert [entry.at for entry in ledger.entries("stopped")] == ["safe_point"] * 4
