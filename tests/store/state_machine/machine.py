"""Chooses the next action, and aims it at the tasks on which it can go wrong."""

import random
import sys

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.supervisor.housekeeping import HOUSEKEEPING_STEPS
from tests.store.state_machine.actions import ENDINGS, Actions
from tests.store.state_machine.model import LEGAL, PENDING, Task

QUEUES = ("default", "mail")
FAIR_KEYS = (None, None, None, "a", "a", "b")
OPERATIONS = ("cancel", "retry", "delete", "run_now")
MOVES = {}


def describe(value):
    if isinstance(value, Attempt):
        return f"<claim {value.claim.token % 1000} on #{value.id}>"
    if isinstance(value, list):
        return f"[{describe(tuple(value))}]"
    return ", ".join(map(describe, value)) if isinstance(value, tuple) else repr(value)


def move(weight):
    def register(method):
        MOVES[method] = weight
        return method

    return register


class Machine(RuleBasedStateMachine):
    """One rule, with weighted moves of its own.

    Given a rule for each, Hypothesis leaves half of them out of a history, and few tasks then live
    long enough to be retried behind a parent or claimed a second time.
    """

    def __init__(self):
        super().__init__()
        self.actions = Actions()
        self.model = self.actions.model

    @rule(seed=st.binary(min_size=4, max_size=4))
    def step(self, seed):
        self.chance = random.Random(seed)
        [chosen] = self.chance.choices(list(MOVES), list(MOVES.values()))
        chosen(self)

    def do(self, name, *arguments):
        if [] in arguments:
            return None
        note(f"    {name}({describe(arguments)})")
        result = getattr(self.actions, name)(*arguments)
        self.actions.compare()
        return result

    def some(self, items):
        items = list(items)
        return self.chance.sample(items, min(len(items), self.chance.randint(1, 3)))

    def one_in(self, times):
        return self.chance.randrange(times) == 0

    def a_worker(self):
        return self.chance.choice(self.actions.worker_ids)

    def a_busy_queue(self):
        return self.chance.choice([t.queue_name for t in self.model.having("ready")] or QUEUES)

    def attempts(self):
        """Any claims, but above all the stale ones on tasks that are running again."""
        running = {task.id for task in self.model.having("running")}
        contested = [attempt for attempt in self.actions.attempts if attempt.id in running]
        return self.some(self.actions.attempts if self.one_in(4) else contested)

    def record(self, attempts):
        endings = self.chance.choices([*ENDINGS, *["succeeds", "returns"] * 2], k=len(attempts))
        self.do("record", attempts, endings, self.one_in(3))

    @move(10)
    def enqueue(self):
        kind = self.chance.choice(["plain", "hooked", "limited", "sharing", "fragile"])
        hopeful = self.model.having("ready", "running", "limit", "succeeded")
        parents = self.some(self.model.tasks.values() if self.one_in(3) else hopeful)
        parents = parents[:2] if self.one_in(2) else []
        for _ in range(self.chance.randint(1, 3)):
            task = Task(
                id=None,
                kind=kind,
                key=int(self.one_in(5)),
                fair_key=self.chance.choice(FAIR_KEYS),
                queue_name=QUEUES[self.one_in(5)],
                priority=int(self.one_in(4)),
                parents=list(parents),
                even_if_failed=bool(parents) and self.one_in(3),
                is_unique=not parents and self.one_in(3),
                is_due=not self.one_in(6),
                can_expire=self.one_in(4),
            )
            self.do("enqueue", task, self.one_in(10))
        # Before housekeeping has seen the new edges.
        if parents and self.one_in(4):
            self.do("operate", self.chance.choice(OPERATIONS), parents)

    @move(5)
    def debounce(self):
        """Call, let the task get some way towards running, and call again."""
        kind = self.chance.choice(["plain", "hooked", "limited", "limited"])
        for _ in range(self.chance.randint(1, 3)):
            task = Task(
                id=None,
                kind=kind,
                fair_key=self.chance.choice(FAIR_KEYS),
                queue_name=QUEUES[self.one_in(5)],
                priority=int(self.one_in(4)),
                is_unique=True,
                is_debounced=True,
                is_due=False,
                can_expire=self.one_in(4),
            )
            self.do("enqueue", task, self.one_in(10))
            waiting = [t for t in self.model.having(*PENDING) if t.is_debounced and t.is_unique]
            if self.one_in(2):
                self.do("become_due", waiting)
                self.keep_house()
            if self.one_in(4):
                self.do("outlast_debounce_max", waiting)

    @move(5)
    def operate(self):
        tasks = self.some(self.model.having(self.chance.choice(list(LEGAL))))
        self.do("operate", self.chance.choice(OPERATIONS), tasks)

    @move(3)
    def retry(self):
        self.do("operate", "retry", self.some(self.model.having("failed", "cancelled")))

    @move(3)
    def cancel_and_retry(self):
        tasks = self.some(self.model.having(self.chance.choice([*PENDING, "running"])))
        self.do("operate", "cancel", tasks)
        self.do("operate", "retry", tasks)

    @move(2)
    def pause_or_resume(self):
        name = min(self.model.paused, default=self.chance.choice(QUEUES))
        self.do("resume" if self.model.paused else "pause", name)

    @move(8)
    def claim(self):
        limit = self.chance.randint(1, 4)
        self.do("claim", self.a_worker(), self.a_busy_queue(), limit, self.one_in(2))

    @move(8)
    def work(self):
        self.do("settle")
        self.record(self.do("claim", self.a_worker(), self.a_busy_queue(), 4))

    @move(8)
    def write(self):
        attempts = self.attempts()
        for attempt in attempts:
            self.do(self.chance.choice(["report_progress", "checkpoint"]), attempt)
        if self.one_in(2):
            self.record(attempts)

    @move(7)
    def wait(self):
        """Stop at a wait, and let values and time come before or after that is recorded."""
        attempts = self.do("claim", self.a_worker(), self.a_busy_queue(), 2) + self.attempts()[:1]
        attempts = list(dict.fromkeys(attempts))
        for attempt in attempts:
            self.do("wait", attempt, self.chance.choice(["sleep", "value", "value"]))
        if self.one_in(2):
            self.end_waits()
            self.keep_house()
        self.record(attempts)

    @move(4)
    def end_waits(self):
        tasks = list(self.model.tasks.values())
        waiting = [task for task in tasks if task.wait]
        self.do("send", self.some(tasks if self.one_in(3) else waiting), self.one_in(5))
        self.do(self.chance.choice(["wake", "run_out_of_time"]), self.some(waiting)[:1])

    @move(4)
    def finish(self):
        self.record(self.attempts())

    @move(4)
    def crash_and_claim_again(self):
        worker_id = self.a_worker()
        for _ in range(self.chance.randint(1, 3)):
            self.do("crash", worker_id)
            self.do("claim", worker_id, self.a_busy_queue(), 3)

    @move(2)
    def fall_silent(self):
        self.do("fall_silent", worker_id := self.a_worker())
        self.claim()
        self.do("beat", worker_id) if self.one_in(3) else self.do("reap")

    @move(6)
    def keep_house(self):
        if self.one_in(2):
            self.do("settle")
        else:
            self.do("do_chore", self.chance.choice(sorted(HOUSEKEEPING_STEPS)))

    @move(3)
    def let_time_pass(self):
        tasks = self.model.tasks.values()
        self.do("become_due", self.some(task for task in tasks if not task.is_due))
        self.do("expire", self.some(task for task in tasks if task.can_expire)[:1])

    @move(3)
    def grow_old(self):
        self.do("grow_old", self.some(self.model.having("succeeded", "cancelled")))
        if not self.one_in(4):
            self.do("prune")

    def teardown(self):
        """Once all goes well again, each task ends, unless it waits for one that has failed."""
        if sys.exception():
            return
        actions = self.actions
        for queue_name in QUEUES:
            actions.resume(queue_name)
        for worker_id in actions.worker_ids:
            actions.crash(worker_id)
        actions.become_due(task for task in self.model.tasks.values() if not task.is_due)
        actions.run_out_of_time([task for task in self.model.tasks.values() if task.wait])
        actions.settle()
        while ready := self.model.having("ready"):
            attempts = actions.claim(actions.worker_ids[0], ready[0].queue_name, len(ready))
            actions.record(attempts, ["succeeds"] * len(attempts))
            actions.settle()
        actions.compare()
        for task in self.model.having(*PENDING, "running"):
            assert task.state == "tasks"
            assert any(parent.state in ("failed", "tasks") for parent in task.parents)
