"""An outcome whose commit was never acknowledged is stored, counted and logged once."""

import os
import re
from datetime import timedelta
from signal import SIGKILL

import pytest
from django.db import connection
from django.db.models import Sum

from django_bgtasks import pause_queue
from django_bgtasks.models import Tally, Task
from django_bgtasks.store import workers
from tests.store.schedules.making import fresh
from tests.testapp.models import Note
from tests.testapp.tasks.locks import end, end_atomically, hook
from tests.testapp.tasks.reliability import fragile
from tests.waiting import wait_until
from tests.worker.watching import SERVERS, errors

pytestmark = pytest.mark.only_on(*SERVERS)

HOUR = timedelta(hours=1)
GIVES_UP_A_CLAIM = re.compile(rb"claim\W* = NULL|bgtasks_routine_succeed")


def counts(name):
    rows = Tally.objects.filter(name=name, period__lte=0)
    return tuple(rows.aggregate(*map(Sum, ["succeeded", "failed", "retried"])).values())


class LostReplies:
    """Cuts the link that has just committed the end of a task's attempt."""

    def __init__(self, proxy, server):
        self.server, self.database = server, connection.settings_dict["NAME"]
        self.writers, self.task = set(), None
        self.ended = "claim IS NULL"
        proxy.on_request, proxy.on_reply = self.on_request, self.on_reply

    def on_request(self, link, data):
        if GIVES_UP_A_CLAIM.search(data):
            self.writers.add(link)

    def on_reply(self, link, data):
        if (task := self.task) and link in self.writers:
            ended = f"SELECT 1 FROM bgtasks_task WHERE id = {task.pk} AND {self.ended}"
            if self.server.execute(ended, database=self.database):
                link.cut()
                self.task = None

    def lose(self, task, act, *args):
        """End the running `task` with `act`, and return what is stored of it."""
        wait_until(lambda: fresh(task).status == "running")
        self.task = task
        act(*args)
        wait_until(lambda: self.task is None)
        return fresh(task).status, task.attempts, task.failures, errors(task)


def test_each_kind_of_outcome_is_recognised(start_worker, ledger, proxy, database_server):
    lose = LostReplies(proxy, database_server).lose
    worker = start_worker("--threads", 1, "--prefetch", 4, database={"PORT": proxy.port})

    def ending(how):
        return lose(end.enqueue(how, how), ledger.record, how)

    assert ending("well") == ("succeeded", 1, 0, [])
    assert ending("retry") == ("scheduled", 1, 1, ["ConnectionError"])
    assert ending("snooze") == ("scheduled", 1, 0, [])
    assert ending("fail") == ("failed", 1, 1, ["Fail"])
    looping = end.enqueue("loop")
    ledger.wait_for("start", how="loop")
    prefetched = end.using(queue_name="paused").enqueue("never")
    assert lose(prefetched, pause_queue, "paused") == ("ready", 0, 0, [])
    assert lose(looping, looping.cancel)[:3] == ("cancelled", 1, 0)
    atomic = end_atomically.enqueue("commit")
    assert lose(atomic, ledger.record, "commit") == ("succeeded", 1, 0, [])
    assert worker.stop() == 0

    assert "lost their claims" not in worker.log
    assert (counts(end.name), counts(end_atomically.name)) == ((1, 1, 1), (1, 0, 0))
    assert (Task.objects.filter(name=hook.name).count(), Note.objects.count()) == (1, 1)


def test_a_failure_that_no_exception_announced_is_logged_once(
    start_worker, ledger, proxy, database_server
):
    replies = LostReplies(proxy, database_server)
    worker = start_worker(bgtasks={"UNKNOWN_AFTER": 1}, database={"PORT": proxy.port})
    crashed = fragile.enqueue()
    [start] = ledger.wait_for("start")
    assert replies.lose(crashed, os.kill, start.pid, SIGKILL)[0] == "failed"

    unknown = end.using(run_after=3600).enqueue("well")
    Task.objects.filter(pk=unknown.pk).update(name="gone", unknown_since=crashed.created_at - HOUR)
    replies.ended = "status = 'failed'"
    replies.task = unknown
    unknown.run_now()
    wait_until(lambda: replies.task is None)
    worker.wait_for_log(f"#{unknown.pk} failed")
    assert worker.stop() == 0

    assert [worker.log.count(f"#{task.pk} failed") for task in (crashed, unknown)] == [1, 1]
    assert counts(fragile.name) == counts("gone") == (0, 1, 0)


def test_a_claim_that_is_lost_during_an_outage_does_not_pass_for_recorded(
    start_worker, ledger, proxy
):
    def refuse_outcomes(link, data):
        if GIVES_UP_A_CLAIM.search(data):
            ledger.record("refused")
            link.cut()

    ways = ["well", "retry", "snooze", "fail"]
    for how in ways:
        end.enqueue(how, "go")
    worker = start_worker("--threads", 4, database={"PORT": proxy.port})
    ledger.wait_for("start", len(ways))
    proxy.on_request = refuse_outcomes
    pause_queue("default")
    ledger.record("go")
    ledger.wait_for("refused")

    # As a reaper would.
    workers.release(Task.objects.first().worker_id, lambda row: workers.crashed("Silent."))
    proxy.on_request = None
    assert worker.stop() == 0

    assert sum(map(int, re.findall(r"Discarded (\d+) outcomes", worker.log))) == len(ways)
    assert counts(end.name) == (None, None, None)
