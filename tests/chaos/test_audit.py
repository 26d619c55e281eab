"""Each of the audit's checks can fail, and excuses no more than the promises do."""

from types import SimpleNamespace

import pytest

from tests.chaos import CONCURRENCY, ITEMS, STARTS_A_SECOND
from tests.chaos.audit import Audit, Row
from tests.chaos.history import History

pytestmark = pytest.mark.once

SILENCE = "The worker stopped sending heartbeats."


class Story:
    """A made-up run. A task's id is its number."""

    def __init__(self):
        self.entries, self.rows, self.effects = [], [], []

    def note(self, event, time, **fields):
        self.entries.append(SimpleNamespace(event=event, time=time, **fields))

    def task(self, number, kind="plain", status="succeeded", *, fate="committed", **more):
        task = {"number": number, "id": number, "kind": kind, "parents": more.pop("parents", [])}
        self.note("batch", 1, fate=fate, open_until=1, tasks=[task])
        if status:
            self.rows.append(
                Row(number, number, kind, status, **{"attempts": 1, "result": 1} | more)
            )

    def ran(self, number, start=10, end=11, *, attempt=1, on="a", items=(), returned=True):
        """`on` names a host and its one process. With no `end`, that process died first."""
        mine = {"number": number, "attempt": attempt, "process": on}
        self.note("start", start, key=0, host=on, pid=1, **mine)
        for item in items:
            self.note("item", start, item=item, **mine)
        if end:
            self.note("end", end, returned=returned, **mine)

    def broken(self):
        audit = Audit(History(self.entries), self.rows, self.effects)
        return [title for title, cases in audit.broken_promises().items() if cases]


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize(
    ("status", "fate", "has_run", "broken"),
    [
        ("succeeded", "committed", True, []),
        (None, "committed", False, ["lost"]),
        ("succeeded", "committed", False, ["lost"]),
        ("running", "committed", True, ["left running or waiting"]),
        ("failed", "committed", True, ["innocent tasks failed"]),
        ("succeeded", "in doubt", True, []),
        (None, "in doubt", False, []),
        (None, "in doubt", True, ["run before or without their commit"]),
        ("succeeded", "rolled back", True, ["run before or without their commit"]),
    ],
)
def test_a_task_runs_if_and_only_if_it_committed(story, status, fate, has_run, broken):
    story.task(1, status=status, fate=fate)
    if has_run:
        story.ran(1)
    assert story.broken() == broken


@pytest.mark.parametrize(("ran_with", "broken"), [(2, []), (1, ["lost"])])
def test_a_debounced_task_runs_with_the_arguments_of_its_last_call(story, ran_with, broken):
    calls = [{"number": number, "id": 1, "kind": "debounced", "parents": []} for number in (1, 2)]
    story.note("batch", 1, fate="committed", open_until=1, tasks=calls)
    story.rows.append(Row(1, ran_with, "debounced", "succeeded", attempts=1, result=1))
    story.ran(ran_with)
    assert story.broken() == broken


def test_a_task_may_not_start_before_its_commit(story):
    story.task(1)
    story.ran(1, start=0.5)
    assert story.broken() == ["run before or without their commit"]


@pytest.mark.parametrize(("count", "word"), [(0, "missing"), (2, "duplicate")])
def test_an_atomic_task_has_one_effect(story, count, word):
    story.task(1, "atomic")
    story.ran(1)
    story.effects = [1] * count
    assert story.broken() == [f"{word} effects of atomic tasks"]


def test_the_result_is_the_last_attempts(story):
    story.task(1, "coroutine", attempts=2, result=1)
    story.ran(1)
    assert story.broken() == ["results from a lost claim"]


@pytest.mark.parametrize(("runs", "status"), [(4, "failed"), (1, "cancelled")])
def test_a_poison_task_fails_by_its_third_crash(story, runs, status):
    story.task(1, "poison", status)
    for number in range(runs):
        story.ran(1, 10 + number, None, attempt=number + 1, on=f"host {number}")
    assert story.broken() == ["poison tasks not failed by their third crash"]


@pytest.mark.parametrize(
    ("last_crash", "is_alone", "broken"),
    [
        (SILENCE, True, []),
        (SILENCE, False, ["innocent tasks failed"]),
        ("Process 5 exited with code 13.", True, ["innocent tasks failed"]),
    ],
)
def test_three_crashes_excuse_a_failure_only_if_the_run_killed_it_while_it_ran_alone(
    story, last_crash, is_alone, broken
):
    story.task(1, status="failed", attempts=3, crashes=(SILENCE, SILENCE, last_crash))
    story.ran(1, end=None, attempt=3)
    story.task(2)
    story.ran(2, start=8, end=9 if is_alone else 11)
    assert story.broken() == broken


@pytest.mark.parametrize(
    ("cut_off", "since", "broken"),
    [
        ("a", 11, []),
        ("b", 11, ["taken from a live worker"]),
        ("a", 30, ["taken from a live worker"]),
    ],
)
def test_a_task_runs_twice_at_once_only_if_its_host_was_cut_off(story, cut_off, since, broken):
    story.task(1)
    story.ran(1, 10, 20)
    story.ran(1, 15, 16, attempt=2, on="b")
    story.note("cut off", since + 8, host=cut_off, since=since)
    assert story.broken() == broken


def test_a_dependant_starts_after_its_parent_has_ended(story):
    story.task(1)
    story.ran(1, 10, 12)
    story.task(2, parents=[1])
    story.ran(2, 11, 13)
    assert story.broken() == ["started before a parent ended"]


@pytest.mark.parametrize(
    ("resumed_at", "is_broken"), [(1, True), (2, False), (3, False), (4, True)]
)
def test_a_loop_repeats_at_most_one_item_and_skips_none(story, resumed_at, is_broken):
    story.task(1, "resuming", attempts=2, result=2)
    story.ran(1, 10, None, items=range(3))
    story.ran(1, 12, 13, attempt=2, on="b", items=range(resumed_at, ITEMS))
    assert story.broken() == ["loops that skipped an item or repeated two"] * is_broken


@pytest.mark.parametrize("extra", [0, 1])
def test_one_task_over_the_concurrency_shows(story, extra):
    for number in range(CONCURRENCY + extra):
        story.task(number, "concurrent")
        story.ran(number)
    assert story.broken() == ["starts over `concurrency`"] * extra


@pytest.mark.parametrize("extra", [0, 1])
def test_one_start_over_the_rate_shows(story, extra):
    for number in range(STARTS_A_SECOND + extra):
        story.task(number, "rated")
        story.ran(number, start=10 + 0.8 * number / STARTS_A_SECOND)
    assert story.broken() == ["starts over `rate`"] * extra


@pytest.mark.parametrize(
    ("starts", "error", "broken"),
    [
        (0, "WorkerCrashed", []),
        (1, "WorkerCrashed", []),
        (1, "ValueError", ["innocent tasks failed"]),
        (2, "WorkerCrashed", ["Celery tasks started twice without `acks_late`"]),
    ],
)
def test_without_acks_late_a_crash_may_fail_a_task_but_not_repeat_it(story, starts, error, broken):
    story.task(1, "celery_once", "failed", error=error)
    for attempt in range(starts):
        story.ran(1, 10 + attempt, None, attempt=attempt + 1, on=f"host {attempt}")
    assert story.broken() == broken
