"""The queue's rules in plain Python, with no database.

What a caller or a worker does has one right result, which the model works out. Housekeeping has
some freedom, so for it the model says only which moves are open to each task.
"""

from dataclasses import dataclass, field

from django_bgtasks.store.attempt import Verdict

CONCURRENCY = 2
# The status `waiting` is four states here, by what the task waits for.
SUSPENDED = ("sleep", "value")
PENDING = (*SUSPENDED, "tasks", "limit", "scheduled", "ready")
ENDED = ("succeeded", "failed", "cancelled")

LEGAL = {
    "tasks": {"limit", "scheduled", "ready", "cancelled"},
    "scheduled": {"limit", "ready", "cancelled"},
    "limit": {"ready", "cancelled"},
    "ready": {"running", "limit", "cancelled"},
    "sleep": {"limit", "ready", "cancelled"},
    "value": {"limit", "ready", "cancelled"},
    "running": {*SUSPENDED, "limit", "scheduled", "ready", *ENDED},
    "failed": {*PENDING, "cancelled"},
    "cancelled": {*PENDING},
    "succeeded": set(),
}


@dataclass(eq=False)
class Task:
    id: int
    kind: str
    key: int = 0
    fair_key: str | None = None
    queue_name: str = "default"
    priority: int = 0
    parents: list["Task"] = field(default_factory=list)
    even_if_failed: bool = False
    is_unique: bool = False
    is_debounced: bool = False
    # Its burst has lasted longer than `debounce_max`.
    is_overlong: bool = False
    is_due: bool = True
    can_expire: bool = False
    has_expired: bool = False
    is_old: bool = False
    is_deleted: bool = False
    state: str = "ready"
    claim: int | None = None
    worker_id: int | None = None
    attempts: int = 0
    failures: int = 0
    crashes: int = 0
    has_ever_crashed: bool = False
    cancel_requested: bool = False
    result: str | None = None
    progress: float | None = None
    checkpoint: str | None = None
    # The kind of wait that it has begun and not got past, and how many it has got past.
    wait: str | None = None
    is_time_up: bool = False
    # Its sleep has become a checkpoint, though it has not run since.
    has_slept: bool = False
    waits_passed: int = 0
    # The values that were sent to it and not yet taken.
    values: list[str] = field(default_factory=list)

    def __repr__(self):
        parents = [parent.id for parent in self.parents]
        flags = [name for name, value in vars(self).items() if value is True]
        return f"<{self.state} {self.kind} #{self.id} after {parents} {' '.join(flags)}>"

    @property
    def place(self):
        return -self.priority, self.id

    @property
    def next_stop(self):
        """Where it goes once it waits for no other task."""
        if not self.is_due:
            return "scheduled"
        return "limit" if self.is_limited else "ready"

    @property
    def is_limited(self):
        """The two kinds share one limit."""
        return self.kind in ("limited", "sharing")

    @property
    def can_go_on(self):
        return self.is_time_up or (self.wait == "value" and bool(self.values))

    def end_wait(self):
        """A sleep is stored as it ends, which is progress."""
        if self.wait == "sleep":
            self.has_slept, self.failures, self.crashes = True, 0, 0

    @property
    def needs_care(self):
        return self.kind == "fragile" or self.crashes > 0

    def goes_before(self, other):
        """Within a priority, only the tasks of one fair key have an order."""
        is_ordered = self.priority != other.priority or self.fair_key == other.fair_key
        return is_ordered and self.place < other.place


class Model:
    def __init__(self):
        self.tasks = {}
        self.paused = set()
        # The tasks whose hook has yet to be seen.
        self.alerts_owed = []

    def having(self, *states):
        return [task for task in self.tasks.values() if task.state in states]

    def add(self, task):
        """Return `task`, or the duplicate that takes its place."""
        for duplicate in self.tasks.values():
            if (
                task.is_unique
                and duplicate.is_unique
                and (duplicate.kind, duplicate.key) == (task.kind, task.key)
                and duplicate.is_debounced == task.is_debounced
            ):
                if duplicate.is_overlong:
                    duplicate.is_unique = False
                    break
                if task.is_debounced:
                    # The one way back from "limit" or "ready", and so no part of `LEGAL`.
                    duplicate.state, duplicate.is_due = "scheduled", False
                    duplicate.queue_name, duplicate.priority = task.queue_name, task.priority
                    duplicate.fair_key = task.fair_key
                duplicate.is_due |= task.is_due
                duplicate.can_expire &= task.can_expire
                duplicate.has_expired = False
                return duplicate
        assert task.id not in self.tasks, "A call was given a task that is not its duplicate."
        task.state = "tasks" if task.parents else task.next_stop
        self.tasks[task.id] = task
        return task

    def move(self, task, state):
        assert state in LEGAL[task.state], f"{task} may not become {state}"
        is_end = state in ENDED and task.state not in ENDED
        task.state, task.claim, task.worker_id = state, None, None
        if state in ("running", *ENDED):
            task.is_unique = False
        if state in ENDED:
            task.cancel_requested = task.is_old = False
        if (state == "failed" and task.kind == "fragile") or (is_end and task.kind == "hooked"):
            self.alerts_owed.append(task)

    def line(self, queue_name):
        """The tasks that a claim can get, in order but for the turns of fair keys."""
        ready = [task for task in self.having("ready") if task.queue_name == queue_name]
        return [] if queue_name in self.paused else sorted(ready, key=lambda task: task.place)

    def claim(self, task, token, worker_id):
        self.move(task, "running")
        task.claim, task.worker_id = token, worker_id
        task.attempts += 1

    def holder(self, attempt):
        """The attempt's task, unless its claim is stale."""
        task = self.tasks.get(attempt.id)
        return task if task and task.claim == attempt.claim.token else None

    def end_attempt(self, task, outcome):
        verdict = outcome.verdict
        task.attempts -= verdict in (Verdict.HANDED_BACK, Verdict.EXPIRED, Verdict.UNKNOWN)
        task.failures += verdict in (Verdict.RETRY, Verdict.FAILED)
        task.crashes += verdict is Verdict.CRASHED
        task.has_ever_crashed |= verdict is Verdict.CRASHED
        is_cut_short = verdict in (Verdict.CRASHED, Verdict.INTERRUPTED)
        if verdict is Verdict.SUCCEEDED:
            state, task.result = "succeeded", outcome.result
        elif verdict is Verdict.EXPIRED or task.cancel_requested:
            state = "cancelled"
        elif (
            verdict is Verdict.FAILED
            or (is_cut_short and task.kind == "fragile")
            or task.crashes >= 3
        ):
            state = "failed"
        elif outcome.wait:
            task.is_due, task.wait = True, outcome.wait.kind.value
            state = task.next_stop if task.can_go_on else task.wait
            if task.can_go_on:
                task.end_wait()
        else:
            task.is_due = not outcome.delay
            state = task.next_stop
        self.move(task, state)

    def cancel(self, tasks):
        """Return how many of `tasks` this changes."""
        asked = [task for task in tasks if task.state == "running" and not task.cancel_requested]
        stopped = [task for task in tasks if task.state in (*PENDING, "failed")]
        for task in asked:
            task.cancel_requested = True
        for task in stopped:
            self.move(task, "cancelled")
        self._cancel_dependants(stopped)
        return len(asked) + len(stopped)

    def retry(self, tasks):
        tasks = [task for task in tasks if task.state in ("failed", "cancelled")]
        for task in tasks:
            task.parents = [parent for parent in task.parents if not parent.is_deleted]
            task.failures = task.crashes = 0
            task.can_expire = task.has_expired = task.is_old = False
            # Only a task that has never run still waits for its time.
            task.is_due |= task.attempts > 0
            self.move(task, "tasks" if task.parents else task.next_stop)
        return len(tasks)

    def run_now(self, tasks):
        tasks = [task for task in tasks if task.state == "scheduled"]
        for task in tasks:
            task.is_due = True
            self.move(task, task.next_stop)
        return len(tasks)

    def delete(self, tasks):
        tasks = [task for task in tasks if task.state != "running"]
        for task in tasks:
            self.forget(task)
        self._cancel_dependants([task for task in tasks if task.state != "succeeded"])
        return len(tasks)

    def forget(self, task):
        task.is_deleted = True
        del self.tasks[task.id]

    def pause(self, queue_name):
        for task in self.line(queue_name):
            if task.is_limited:
                self.move(task, "limit")
        self.paused.add(queue_name)

    def open_moves(self, task):
        """The states to which housekeeping may take `task` now, and must before it rests."""
        moves = set()
        if task.state in PENDING and task.has_expired:
            moves.add("cancelled")
        if task.state == "scheduled" and task.is_due:
            moves.add(task.next_stop)
        if task.state in SUSPENDED and task.can_go_on:
            moves.add(task.next_stop)
        if task.state == "limit" and self._is_next_for_a_slot(task):
            moves.add("ready")
        if task.state == "tasks":
            if all(self._is_met(task, parent) for parent in task.parents):
                moves.add(task.next_stop)
            elif not task.even_if_failed and any(p.state == "cancelled" for p in task.parents):
                moves.add("cancelled")
        return moves

    def dependants(self, parent):
        return [task for task in self.tasks.values() if parent in task.parents]

    def slots_taken(self, key):
        admitted = self.having("ready", "running")
        return sum(task.is_limited and task.key == key for task in admitted)

    def _is_met(self, task, parent):
        has_ended = parent.state in ENDED or parent.is_deleted
        return parent.state == "succeeded" or (task.even_if_failed and has_ended)

    def _is_next_for_a_slot(self, task):
        held = [t for t in self.having("limit") if t.key == task.key]
        line = [t for t in held if t.queue_name not in self.paused]
        ahead = sum(t.goes_before(task) for t in line)
        return task in line and ahead < CONCURRENCY - self.slots_taken(task.key)

    def _cancel_dependants(self, parents):
        for parent in parents:
            waiting = [task for task in self.dependants(parent) if task.state == "tasks"]
            self.cancel([task for task in waiting if not task.even_if_failed])
