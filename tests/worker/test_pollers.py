import asyncio
import signal
import sys
import threading

import pytest
from django.db import connection

from django_bgtasks import poller
from django_bgtasks.models import Task
from django_bgtasks.worker.pollers import PollerThread
from tests.testapp.models import Note
from tests.testapp.tasks.basics import echo
from tests.waiting import wait_until

HOSTED = {"IMPORTS": ["tests.worker.hosted"]}


def sleeps(answers, **options):
    """Return the sleeps that follow polls which answer, or raise, each of `answers`."""
    remaining = list(answers)

    @poller(**options)
    def source():
        if isinstance(answer := remaining.pop(0), BaseException):
            raise answer
        return answer

    slept, copy = [], PollerThread(source)
    thread = threading.Thread(target=lambda: slept.extend(copy.step() for _ in answers))
    thread.start()
    thread.join()
    return slept


@pytest.mark.once
class TestTheSleepRule:
    def test_it_doubles_up_to_the_longest(self):
        assert sleeps([False] * 5, max_idle_sleep=0.45) == [0.1, 0.2, 0.4, 0.45, 0.45]

    def test_work_resets_and_skips_it(self):
        assert sleeps([False, None, 3, True, []]) == [0.1, 0.2, 0, 0, 0.1]

    def test_work_only_resets_it_without_immediate_resume(self):
        assert sleeps([False, False, True, True], immediate_resume=False) == [0.1, 0.2, 0.1, 0.1]

    def test_an_exception_is_logged_and_counts_as_no_work(self, caplog):
        assert sleeps([OSError("gone"), SystemExit(), True]) == [0.1, 0.2, 0]
        assert "OSError: gone" in caplog.text

    def test_one_bound_alone_moves_the_others_default(self):
        assert sleeps([False] * 2, idle_sleep=5) == [5, 5]
        assert sleeps([False] * 2, max_idle_sleep=0.01) == [0.01, 0.01]


class NotCallable: ...


def generator():
    yield


@pytest.mark.once
@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (lambda: None, {"threads": 0}, "whole number"),
        (lambda: None, {"thread": 2}, "Did you mean 'threads'"),
        (lambda: None, {"idle_sleep": 2, "max_idle_sleep": 1}, "longer than"),
        (lambda folder: None, {}, "no arguments"),
        (NotCallable, {}, "__call__"),
        (generator, {}, "generator"),
        (5, {}, "keywords"),
    ],
)
def test_a_poller_that_could_not_work_is_refused_at_import(source, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        poller(source, **options)


@pytest.mark.once
def test_a_poller_can_be_called_started_stopped_and_started_again():
    calls = []

    @poller(idle_sleep=3600)
    def count():
        calls.append(1)
        return len(calls) == 1

    assert count() is True
    for expected in (2, 3):
        with count:
            wait_until(lambda expected=expected: len(calls) == expected)
            with pytest.raises(RuntimeError, match="already running"):
                count.start()
        assert not count.is_running


@pytest.mark.once
def test_run_blocks_until_the_poller_is_stopped_even_by_itself():
    calls = []

    @poller
    def thrice():
        calls.append(1)
        if len(calls) == 3:
            thrice.stop()
        return True

    thrice.run()

    assert len(calls) == 3


@pytest.mark.once
def test_stop_gives_up_on_a_call_that_outlasts_the_grace():
    began, release = threading.Event(), threading.Event()
    stuck = poller(lambda: began.set() or release.wait()).start()
    began.wait()

    assert not stuck.stop(grace=0.01)
    release.set()
    assert stuck.stop()


@pytest.mark.once
def test_an_instance_that_cannot_be_made_yet_is_tried_again():
    tries = []

    @poller(idle_sleep=0.001)
    class Mailbox:
        def __init__(self):
            tries.append("make")
            if len(tries) == 1:
                raise ConnectionError

        def __call__(self):
            tries.append("poll")

    with Mailbox:
        wait_until(lambda: len(tries) >= 4)

    assert tries[:4] == ["make", "make", "poll", "poll"]


def test_each_async_copy_keeps_its_instance_and_its_event_loop(transactional_db):
    seen = []

    @poller(threads=3, idle_sleep=0.001)
    class Feed:
        polls = 0

        async def __call__(self):
            if self.polls < 2:
                self.polls += 1
                await echo.aenqueue()
                seen.append((self, asyncio.get_running_loop()))

    with Feed:
        wait_until(lambda: len(seen) == 6)

    assert (len(set(seen)), len({loop for _, loop in seen}), Task.objects.count()) == (3, 3, 6)


@pytest.mark.only_on("postgres", "mariadb", "mysql")
def test_a_poller_gets_a_new_connection_for_one_that_broke(transactional_db):
    counts = []

    @poller(idle_sleep=0.001, max_idle_sleep=0.01)
    def count_notes():
        counts.append(Note.objects.count())
        if len(counts) == 1:
            connection.connection.close()

    with count_notes:
        wait_until(lambda: len(counts) >= 2)


@pytest.mark.once
def test_a_command_hosts_its_copies_once_and_lets_their_calls_end(start_worker, ledger):
    worker = start_worker("--processes", 2, bgtasks=HOSTED)
    ledger.wait_for("polling", 2)

    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Stopping")
    ledger.record("go")

    assert worker.wait() == 0
    assert (ledger.count("made"), ledger.count("fed")) == (2, 2)


@pytest.mark.once
def test_pollers_come_back_after_a_crash(start_worker, ledger):
    worker = start_worker(bgtasks=HOSTED)
    ledger.wait_for("polling", 2)

    worker.children()[0].kill()
    ledger.wait_for("polling", 4)
    ledger.record("go")

    assert len(ledger.wait_for("start", 2, label="fed")) == 2


@pytest.mark.once
def test_a_burst_hosts_no_poller(manage, ledger):
    assert manage("run_bgtasks", "--burst", bgtasks=HOSTED).returncode == 0
    assert ledger.count("made") == 0


@pytest.mark.once
def test_a_poller_run_alone_ends_its_calls_on_sigterm(commands, ledger):
    script = "import django; django.setup(); from tests.worker import hosted; hosted.Feeder.run()"
    program = commands.start_program(sys.executable, "-c", script)
    ledger.wait_for("polling", 2)

    program.signal(signal.SIGTERM)
    ledger.record("go")

    assert (program.wait(), ledger.count("fed")) == (0, 2)
