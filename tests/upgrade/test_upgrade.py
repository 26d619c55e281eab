"""What the released version stored opens and finishes, and its workers outlast the migration."""

from collections import Counter

import pytest

from tests.waiting import wait_until


@pytest.fixture
def old_worker(old, ledger):
    """A worker of the released version, which has left tasks in every status."""
    old.call("fill")
    worker = old.start("run_bgtasks")
    wait_until(lambda: old.call("has_settled"))
    ledger.wait_for("blocking")
    ledger.wait_for("hook")
    return worker


def finish(version, ledger):
    ledger.record("mended")
    assert version.call("go_on")
    # The one that is left has the rate's only start of the day ahead of it.
    wait_until(lambda: version.call("unfinished") == [["rated", "waiting"]])
    wait_until(lambda: version.call("results").get("every", ["None"]) != ["None"])

    results = version.call("results")
    assert results["ran"] == results["queued"] == results["expected"]
    assert results["every"] == results["unique"] == [f"[{', '.join(results['expected'])}]"]
    assert results["captured"] == ["('fr', 'Asia/Tokyo')"]
    assert results["dependant"] == ["['succeeded', 'succeeded']"]
    assert results["limited"] == ["0", "1"] * 3
    assert (results["once"], results["written"]) == (["1"], 1)
    for kind in ("keys", "ordered", "list"):
        assert results[kind] == [repr((f"{kind} login", {"page": (1, f"{kind} checkpoint")}))]
    # A login, a checkpoint, two numbers, and four items of three parts: none twice, none left out.
    work = Counter(entry.what for entry in ledger.entries("work"))
    assert (len(work), work.most_common(1)[0][1]) == (3 * (4 + 4 * 3), 1), work


def test_everything_opens_unchanged_and_finishes(old, old_worker, new, ledger):
    old_worker.kill_all()
    old.call("fill_unstarted")
    before = old.call("read")

    new.migrate()

    assert new.call("read") == before
    new.start("run_bgtasks")
    finish(new, ledger)
    done = {entry.what for entry in ledger.entries("swapped")}
    assert done >= {f"{first} {title}" for first in "xy" for title in "abcd"}


def test_the_released_site_and_worker_go_on_after_the_migration(old, old_worker, new, ledger):
    new.migrate()

    old.call("fill_unstarted")
    finish(old, ledger)

    assert old_worker.stop() == 0
    assert "Housekeeping failed" not in old_worker.log
    assert "will try again" not in old_worker.log


@pytest.mark.only_on("postgres")
def test_a_migration_that_waits_for_a_transaction_lets_others_enqueue(
    old, new, database, database_server
):
    waiting = "SELECT FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted"
    with database_server.connect(database["NAME"]) as other, other.transaction():
        other.execute("SELECT FROM bgtasks_task")
        migrating = new.start("migrate")
        wait_until(lambda: other.execute(waiting).fetchall())

        old.call("fill")

        assert migrating.running
    assert migrating.wait() == 0
