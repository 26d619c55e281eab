"""Holds the ledger, the tasks' rows and the atomic tasks' effects against the promises."""

from collections import Counter, defaultdict
from itertools import pairwise, zip_longest
from operator import eq, ge, le
from typing import NamedTuple

from tests.chaos import CONCURRENCY, ITEMS, RESUME_WITHIN, STARTS_A_SECOND

ATOMIC = ("atomic", "sending", "hostage")
# Only Celery's own retry rules apply, so a write that an outage breaks fails the task, visibly.
OUTAGE = (
    "django_bgtasks.celery.attempts.TracerFailed",
    *(f"django.db.utils.{name}" for name in ("OperationalError", "InterfaceError")),
)
CELERY_FAILS_ON = {"celery_once": ("WorkerCrashed", "WorkerStopped"), "celery_late": OUTAGE}
# A body reads the clock a little after the worker has let it begin.
RATE_SLACK = 0.1


class Row(NamedTuple):
    id: int
    number: int
    kind: str
    status: str
    attempts: int
    result: int | None
    # The messages of its crashes, oldest first.
    crashes: tuple[str, ...] = ()
    # The type of its last error.
    error: str | None = None


class Audit:
    """Each check yields what breaks its promise. `effects` has a number for each effect row."""

    def __init__(self, history, rows, effects):
        self.history, self.attempts = history, history.attempts
        self.rows = {row.id: row for row in rows}
        self.effects = Counter(effects)
        self.promised, self.withdrawn = [], set()
        stored = {row.number for row in rows}
        for batch in history.events["batch"]:
            numbers = {task["number"] for task in batch.tasks}
            # A commit whose reply was lost may go either way, but only as a whole.
            if batch.fate == "committed" or (batch.fate == "in doubt" and numbers & stored):
                self.promised += [task | {"open_until": batch.open_until} for task in batch.tasks]
            else:
                self.withdrawn |= numbers

    def broken_promises(self):
        checks = {
            "lost": self.lost,
            "left running or waiting": self.unfinished,
            "duplicate effects of atomic tasks": self.duplicate_effects,
            "missing effects of atomic tasks": self.missing_effects,
            "Celery tasks started twice without `acks_late`": self.started_twice,
            "innocent tasks failed": self.innocent_failures,
            "poison tasks not failed by their third crash": self.surviving_poison,
            "run before or without their commit": self.uncommitted,
            "results from a lost claim": self.stale_results,
            "taken from a live worker": self.takeovers,
            "started before a parent ended": self.early_dependants,
            "loops that skipped an item or repeated two": self.bad_resumptions,
            "starts over `concurrency`": self.over_concurrency,
            "starts over `rate`": self.over_rate,
            "hosts that were slow to follow a new leader": self.slow_resumptions,
        }
        return {title: list(check()) for title, check in checks.items()}

    def allowances(self):
        """What the promises allow. These show that the faults hit something."""
        every = [each for attempts in self.attempts.values() for each in attempts]
        failed_once = [row for row in self._of_kind("celery_once") if row.status == "failed"]
        returned = Counter(each.number for each in every if each.returned)
        return {
            "tasks": len(self.rows),
            "commits in doubt": sum(b.fate == "in doubt" for b in self.history.events["batch"]),
            "tasks rolled back": len(self.withdrawn),
            "tasks that were in a crash": sum(bool(row.crashes) for row in self.rows.values()),
            "attempts cut short by a kill": sum(each.returned is None for each in every),
            "attempts on a host that was taken for dead": sum(
                map(self.history.was_stranded, every)
            ),
            "bodies that ran to their end twice": sum(count > 1 for count in returned.values()),
            "starts over `concurrency`, counting such hosts": len(
                list(self.over_concurrency(excuse=False))
            ),
            "Celery tasks failed by a crash, without `acks_late`": len(failed_once),
            "of those, tasks that had not begun": sum(
                not self.attempts[row.number] for row in failed_once
            ),
            "tasks failed by three of the run's own kills": sum(
                map(self._was_hit_thrice, self.rows.values())
            ),
        }

    def lost(self):
        for task in self.promised:
            row = self.rows.get(task["id"])
            # A unique call may have been given its duplicate, and a debounced one a later call.
            stands_for = {"unique": le, "debounced": ge}.get(task["kind"], eq)
            if row is None or not stands_for(row.number, task["number"]):
                yield f"{task['kind']} number {task['number']} has no row"
        for row in self._with_status("succeeded"):
            if not any(each.returned for each in self.attempts[row.number]):
                yield f"{row} never ran to its end"

    def unfinished(self):
        return self._with_status("waiting", "scheduled", "ready", "running")

    def duplicate_effects(self):
        succeeded = {row.number for row in self._with_status("succeeded")}
        for number, count in self.effects.items():
            if count > (number in succeeded):
                yield f"number {number} has {count} effects"

    def missing_effects(self):
        succeeded = self._with_status("succeeded")
        return (row for row in succeeded if row.kind in ATOMIC and not self.effects[row.number])

    def started_twice(self):
        return (row for row in self._of_kind("celery_once") if len(self.attempts[row.number]) > 1)

    def innocent_failures(self):
        for row in self._with_status("failed", "cancelled"):
            if row.error in CELERY_FAILS_ON.get(row.kind, ()):
                continue
            if row.kind != "poison" and not self._was_hit_thrice(row):
                yield row

    def surviving_poison(self):
        for row in self._of_kind("poison"):
            runs = [a for a in self.attempts[row.number] if not self.history.was_stranded(a)]
            if row.status != "failed" or len(runs) > 3:
                yield row

    def uncommitted(self):
        stored = {row.number for row in self.rows.values()}
        for number in self.withdrawn:
            if self.attempts.get(number) or number in stored:
                yield f"number {number} was rolled back"
        for task in self.promised:
            if any(each.start < task["open_until"] for each in self._attempts_at(task["id"])):
                yield self.rows[task["id"]]

    def stale_results(self):
        """All tasks but the plain ones return the number of their attempt."""
        for row in self._with_status("succeeded"):
            if row.kind not in ("plain", "celery_once") and row.result != row.attempts:
                yield row

    def takeovers(self):
        """An attempt that has not raised is followed only if its process is dead or cut off."""
        for row in self.rows.values():
            for first, second in pairwise(self.attempts[row.number]):
                # An atomic body that returned can still lose its commit.
                is_over = first.returned is False or (first.returned and row.kind in ATOMIC)
                held_until = first.end if is_over else self.history.last_sign[first.process]
                if second.start < held_until and not self.history.was_stranded(first):
                    yield f"{first} and {second}"

    def early_dependants(self):
        for task in self.promised:
            starts = [each.start for each in self._attempts_at(task["id"])]
            for parent_id in task["parents"] if starts else ():
                # The last attempt is the one whose success was recorded.
                last = self._attempts_at(parent_id)[-1:]
                if not (last and last[0].returned and last[0].end <= min(starts)):
                    yield f"{self.rows[task['id']]} before task {parent_id}"

    def bad_resumptions(self):
        for row in self._of_kind("resuming"):
            attempts, reached = self.attempts[row.number], 0
            for attempt, successor in zip_longest(attempts, attempts[1:]):
                # A host that was taken for dead may go on for a moment, but saves nothing.
                items = [i for i, at in attempt.items if not successor or at < successor.start]
                if items and items[0] not in (reached, reached + 1):
                    yield f"{attempt} after item {reached}"
                reached = items[-1] if items else reached
            done = {item for each in attempts for item, _ in each.items}
            if row.status == "succeeded" and done != set(range(ITEMS)):
                yield f"{row} did only {done}"

    def over_concurrency(self, *, excuse=True):
        for attempts in self._by_key("concurrent", "sharing"):
            running = []
            for attempt in attempts:
                if not (excuse and self.history.was_stranded(attempt)):
                    running = [each for each in running if each.end > attempt.start] + [attempt]
                    if len(running) > CONCURRENCY:
                        yield running

    def over_rate(self):
        for attempts in self._by_key("rated"):
            # A process can be frozen between being let begin and beginning.
            punctual = [a for a in attempts if not self.history.was_just_thawed(a)]
            for first, last in zip(punctual, punctual[STARTS_A_SECOND:], strict=False):
                if last.start - first.start < 1 - RATE_SLACK:
                    yield f"{STARTS_A_SECOND + 1} starts from {first} to {last}"

    def slow_resumptions(self):
        for host, seconds in self.history.resumptions():
            if seconds > RESUME_WITHIN:
                yield f"host {host} took {seconds:.1f} s"

    def _was_hit_thrice(self, row):
        """Whether the run killed a suspect that ran alone. No queue could tell from guilt."""
        if row.status != "failed" or row.kind == "poison" or len(row.crashes) < 3:
            return False
        last = self.attempts[row.number][-1:]
        if last and last[0].attempt == row.attempts:
            every = (each for attempts in self.attempts.values() for each in attempts)
            beside = (each for each in every if each.process == last[0].process)
            if any(each is not last[0] and each.end > last[0].start for each in beside):
                return False
        killed = {pid for each in self.history.events["killed"] for pid in each.pids}
        message = row.crashes[-1]
        return "heartbeats" in message or any(f"Process {pid} " in message for pid in killed)

    def _attempts_at(self, task_id):
        return self.attempts[self.rows[task_id].number] if task_id in self.rows else []

    def _with_status(self, *statuses):
        return (row for row in self.rows.values() if row.status in statuses)

    def _of_kind(self, *kinds):
        return (row for row in self.rows.values() if row.kind in kinds)

    def _by_key(self, *kinds):
        by_key = defaultdict(list)
        for row in self._of_kind(*kinds):
            for attempt in self.attempts[row.number]:
                by_key[attempt.key].append(attempt)
        return [sorted(each, key=lambda attempt: attempt.start) for each in by_key.values()]
