"""What callers, operators, workers and time do, to the store and to the model alike."""

from itertools import count
from time import time

import pytest
from django.db import transaction

from django_bgtasks import pause_queue, resume_queue
from django_bgtasks.db.fields import Now
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.models import Wait, WorkerProcess
from django_bgtasks.scheduling.waits import WaitRequest
from django_bgtasks.status import WaitingFor
from django_bgtasks.store import actions, checkpoints, claim, complete, progress, waits, workers
from django_bgtasks.store.attempt import Outcome, Problem, Verdict
from django_bgtasks.store.checkpoints import MAIN, Entry, Setbacks
from tests.store.state_machine.mirror import LONG, Mirror
from tests.testapp.tasks import state_machine as functions

ERROR = Problem("ValueError", "On purpose.")
CRASH = workers.crashed("Killed.")
ENDINGS = {
    "succeeds": Outcome(Verdict.SUCCEEDED),
    "returns": Outcome(Verdict.SUCCEEDED, result="7"),
    "fails": Outcome(Verdict.FAILED, problem=ERROR),
    "retries at once": Outcome(Verdict.RETRY, problem=ERROR),
    "retries later": Outcome(Verdict.RETRY, problem=ERROR, delay=LONG),
    "snoozes": Outcome(Verdict.SNOOZED, delay=LONG),
    "is interrupted": Outcome(Verdict.INTERRUPTED, problem=ERROR),
    "is handed back": Outcome(Verdict.HANDED_BACK),
    "has expired": Outcome(Verdict.EXPIRED),
    "is unknown": Outcome(Verdict.UNKNOWN, problem=ERROR, delay=LONG),
}


class Actions(Mirror):
    def __init__(self):
        super().__init__()
        # Every claim ever made. The stale ones are tried again and again.
        self.attempts = []
        self.numbers = count(1)
        self.worker_ids = [self._start_worker(), self._start_worker()]
        self.silent = set()
        # The wait at which each attempt has stopped, and which is therefore how it ends.
        self.requests = {}

    def enqueue(self, task, roll_back=False):
        function = getattr(functions, task.kind).using(
            queue_name=task.queue_name,
            priority=task.priority,
            fair_key=task.fair_key,
            unique=task.is_unique,
            debounce=LONG / 4 if task.is_debounced else None,
            debounce_max=LONG / 2 if task.is_debounced else None,
            run_after=None if task.is_due or task.is_debounced else LONG,
            expires=2 * LONG if task.can_expire else None,
            depends_on=[parent.id for parent in task.parents],
            even_if_failed=task.even_if_failed,
        )
        with transaction.atomic():
            task.id = function.enqueue(task.key).id
            transaction.set_rollback(roll_back)
        if not roll_back:
            assert self.model.add(task).id == task.id

    def operate(self, action, tasks):
        """`action` is cancel, retry, delete or run_now."""
        changed = getattr(actions, action)(self.rows(*tasks))
        assert changed == getattr(self.model, action)(tasks)
        if action == "delete":
            # It may do housekeeping's work for the dependants of a succeeded task.
            self.follow("delete")

    def pause(self, queue_name):
        pause_queue(queue_name)
        self.model.pause(queue_name)

    def resume(self, queue_name):
        resume_queue(queue_name)
        self.model.paused.discard(queue_name)

    def claim(self, worker_id, queue_name, limit, prefetch=False):
        line = [] if worker_id in self.silent else self.model.line(queue_name)
        choose = None if prefetch else list
        request = claim.Request(
            queue_name=queue_name, limit=limit, worker_id=worker_id, choose=choose
        )
        attempts = claim.claim(request).attempts
        taken = [self.model.tasks[attempt.id] for attempt in attempts]
        left = self._check_order(line, taken)
        assert not (prefetch and any(task.needs_care for task in taken))
        if left and len(taken) != limit:
            heads = [task for task in left if not any(t.goes_before(task) for t in left)]
            is_held = any(task.needs_care or task.has_ever_crashed for task in heads)
            # A batch statement also stops when it first meets a fair task.
            assert prefetch
            assert is_held or (not taken and any(task.fair_key for task in left))
        for task, attempt in zip(taken, attempts, strict=True):
            self.model.claim(task, attempt.claim.token, worker_id)
            assert (attempt.number, attempt.failures) == (task.attempts, task.failures)
        self.attempts += attempts
        return attempts

    def record(self, attempts, endings, wait=False):
        live = {attempt: self.model.holder(attempt) for attempt in attempts}
        for attempt, ending in zip(attempts, endings, strict=True):
            attempt.outcome = ENDINGS[ending]
            if request := self.requests.pop(attempt, None):
                attempt.outcome = Outcome(Verdict.SNOOZED, wait=request)
            attempt.progress = (next(self.numbers), None, "") if ending == "returns" else None
        report = complete.record(attempts, wait=wait)
        assert not report.locked
        for attempt, task in live.items():
            if task:
                assert attempt not in report.lost
                task.progress = attempt.progress[0] if attempt.progress else task.progress
                self.model.end_attempt(task, attempt.outcome)
        # A success may hand its slot on.
        self.follow("record")
        # A repeat of a recorded success is no loss: the reply to the first may have gone missing.
        # But an atomic task, which waits, would commit its work a second time.
        repeats = set() if wait else {task.id for task in self.model.having("succeeded")}
        assert all(
            live[attempt] or attempt in report.lost or attempt.id in repeats for attempt in attempts
        )

    def report_progress(self, attempt):
        done, task = next(self.numbers), self.model.holder(attempt)
        assert progress.write({attempt: (done, None, "")}) == ([attempt] if task else [])
        if task:
            task.progress = done

    def checkpoint(self, attempt):
        entry = Entry(MAIN, str(next(self.numbers)))
        if task := self.model.holder(attempt):
            checkpoints.write(attempt, [entry], (), Setbacks())
            task.checkpoint, task.failures, task.crashes = entry.value, 0, 0
        else:
            with pytest.raises(ClaimLost):
                checkpoints.write(attempt, [entry], (), Setbacks())

    def wait(self, attempt, kind):
        task = self.model.holder(attempt)
        if task is None:
            with pytest.raises(ClaimLost):
                waits.poll(attempt, WaitRequest("stale", WaitingFor(kind), "paid", 0, time()))
        elif attempt not in self.requests:
            kind = WaitingFor(task.wait or kind)
            request = WaitRequest(f"wait {task.waits_passed}", kind, "paid", LONG, time())
            found = waits.poll(attempt, request)
            has_value = kind == "value" and task.values
            if has_value or task.is_time_up:
                assert found == (task.values.pop(0) if has_value else "")
                assert waits.poll(attempt, request) == found
                if not task.has_slept:
                    task.failures = task.crashes = 0
                task.wait, task.is_time_up, task.has_slept = None, False, False
                task.waits_passed += 1
            else:
                assert found is None
                self.requests[attempt] = request

    def send(self, tasks, roll_back=False):
        value = next(self.numbers)
        reached = [task for task in tasks if task.state not in ("succeeded", "cancelled")]
        with transaction.atomic():
            assert waits.send(self.rows(*tasks), "paid", value) == len(reached)
            transaction.set_rollback(roll_back)
        for task in [] if roll_back else reached:
            task.values.append(str(value))

    def wake(self, tasks):
        asleep = [task for task in tasks if task.state == "sleep"]
        assert waits.end_sleeps(self.rows(*tasks)) == len(asleep)
        for task in asleep:
            task.is_time_up = True
            task.end_wait()
            self.model.move(task, task.next_stop)

    def run_out_of_time(self, tasks):
        for task in tasks:
            waits_left = Wait.objects.filter(task_id=task.id).update(due_at=Now(-LONG))
            assert waits_left == (not task.has_slept)
            task.is_time_up = True
            if task.state == "sleep":
                task.end_wait()
        self.do_chore("waits")

    def crash(self, worker_id):
        held = [task for task in self.model.having("running") if task.worker_id == worker_id]
        assert workers.release(worker_id, lambda row: CRASH)[0] == len(held)
        for task in held:
            self.model.end_attempt(task, CRASH)

    def fall_silent(self, worker_id):
        WorkerProcess.objects.filter(pk=worker_id).update(heartbeat_at=Now(-LONG))
        self.silent.add(worker_id)

    def beat(self, worker_id):
        assert not workers.beat([worker_id])
        self.silent.discard(worker_id)

    def reap(self):
        assert len(workers.remove_silent()) == len(self.silent)
        assert workers.beat(self.silent) == self.silent
        holders = {task.worker_id for task in self.model.having("running")}
        assert set(workers.vanished()) == holders & self.silent
        for worker_id in sorted(self.silent):
            self.crash(worker_id)
            self.worker_ids[self.worker_ids.index(worker_id)] = self._start_worker()
        self.silent = set()

    def become_due(self, tasks):
        for task in tasks:
            self.backdate(task, "run_after")
            task.is_due = True

    def outlast_debounce_max(self, tasks):
        for task in tasks:
            self.backdate(task, "created_at")
            task.is_overlong = True

    def expire(self, tasks):
        for task in tasks:
            self.backdate(task, "expires_at")
            task.has_expired = True

    def grow_old(self, tasks):
        for task in tasks:
            self.backdate(task, "prune_at")
            task.is_old = True

    def _check_order(self, line, taken):
        """Return the rest of the line. No key may go twice while another waits for its turn."""
        left = list(line)
        for place, task in enumerate(taken):
            left.remove(task)
            assert not any(other.goes_before(task) for other in left)
            keys = [t.fair_key for t in taken[:place] if t.priority == task.priority]
            waiting = {t.fair_key for t in left if t.priority == task.priority}
            assert all(keys.count(task.fair_key) <= keys.count(key) for key in waiting)
        return left

    def _start_worker(self):
        details = {"hostname": "test", "pid": 1, "queues": None, "threads": 1, "async_tasks": 1}
        workers.register(worker_id := next(self.numbers), details)
        return worker_id
