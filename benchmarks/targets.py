"""The ratios and bounds that this queue is tuned to keep."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.contenders import CONTENDERS
from benchmarks.results import Result, Row

PEERS = ("database", "redis")
DATABASE = ("database",)
BASELINE = ("baseline",)
OURS = ("ours",)


@dataclass(frozen=True)
class Target:
    case: str
    title: str
    against: tuple[str, ...] = ()  # Kinds of contender. With none, the figure itself is bounded.
    at_least: float | None = None
    at_most: float | None = None
    options: dict = field(default_factory=dict)  # Which of this queue's rows, if not the first.
    figure: str | None = None
    inverse: bool = False  # For times, so that a greater ratio is always better.

    def measure(self, result: Result) -> float | None:
        ours = [row for row in result.measured() if CONTENDERS[row.contender].kind in OURS]
        row = next((each for each in ours if self.options.items() <= each.options.items()), None)
        if row is None:
            return None
        if not self.against:
            return row.median(self.figure)
        ratios = [row.median() / other.median() for other in self.other_releases(result, row)]
        return min((1 / ratio if self.inverse else ratio for ratio in ratios), default=None)

    def other_releases(self, result: Result, ours: Row) -> list[Row]:
        others = (row for row in result.measured() if row is not ours)
        return [row for row in others if CONTENDERS[row.contender].kind in self.against]

    def verdict(self, value: float) -> str:
        if self.at_least is not None:
            return f"at least {self.at_least}: {'met' if value >= self.at_least else 'MISSED'}"
        return f"at most {self.at_most}: {'met' if value <= self.at_most else 'MISSED'}"


ASYNC = {"body": "async_noop"}
AFTER_INSTANT = {"after_instant_tasks": True}
TARGETS = [
    Target("drain", "Drain no-op tasks, against the fastest peer", PEERS, 4),
    Target("drain", "Drain async no-op tasks, against the fastest peer", PEERS, 4, options=ASYNC),
    Target("orm", "Drain ORM inserts, against the fastest peer", PEERS, 1.5),
    Target("orm", "Drain ORM inserts, against the same loop with no queue", BASELINE, 0.9),
    Target("bulk", "Bulk enqueue in calls of 5,000, against the fastest peer", PEERS, 3),
    Target(
        "bulk",
        "Bulk enqueue in calls of 50,000, against the fastest peer",
        PEERS,
        3,
        options={"call_size": 50_000},
    ),
    Target("single", "Single enqueue, against the fastest database peer", DATABASE, 1),
    Target("single", "Single enqueue, against a bare INSERT", BASELINE, 0.9),
    Target(
        "latency", "Time to start, against the quickest database peer", DATABASE, 1.4, inverse=True
    ),
    Target("latency", "Time to start, p99 in ms", at_most=5, figure="p99 ms"),
    Target("sqlite", "Drain on SQLite, against the fastest peer there", PEERS, 10),
    Target("mariadb", "Drain on MariaDB, against the fastest peer there", PEERS, 10),
    Target("tasks-backends", "`django.tasks`, against the fastest other backend", PEERS, 10),
    Target("peer-steps", "Stored steps, against DBOS", PEERS, 3),
    Target("peer-sleeps", "Durable sleeps, against DBOS", PEERS, 3),
    Target("peer-one-key", "One task at a time, against DBOS", PEERS, 3),
    Target("peer-keys", "One task at a time for each key, against DBOS", PEERS, 3),
    Target("peer-fair", "Fair tasks, against DBOS", PEERS, 3),
    Target("celery-late", "Celery no-op tasks with acks_late, against its own brokers", PEERS, 10),
    Target("celery-drain", "Celery no-op tasks, against its own brokers", PEERS, 5),
    Target("celery-orm", "Celery ORM inserts, against its own brokers", PEERS, 5),
    Target("celery-delay", "Celery's delay(), against its own brokers", PEERS, 1.3),
    Target("celery-chain", "A Celery chain, against its own brokers", PEERS, 1),
    Target("celery-chord", "A Celery chord, against its own brokers", PEERS, 1),
    Target(
        "history",
        "Drain beside a long history, against an empty table",
        OURS,
        0.85,
        options={"history": True},
    ),
    Target(
        "snapshot",
        "Drain under an old snapshot, against none",
        OURS,
        0.6,
        options={"old_snapshot": True},
    ),
    Target("transactions", "Enqueue in transactions, against a bare INSERT", BASELINE, 0.85),
    Target("slow", "Slow tasks, % of threads busy", at_least=95),
    Target(
        "slow",
        "Slow tasks, longest urgent wait in ms",
        at_most=500,
        figure="longest urgent wait ms",
    ),
    Target(
        "slow",
        "Slow tasks after instant ones, % of threads busy",
        at_least=95,
        options=AFTER_INSTANT,
    ),
    Target(
        "slow",
        "Slow tasks after instant ones, longest urgent wait in ms",
        at_most=500,
        options=AFTER_INSTANT,
        figure="longest urgent wait ms",
    ),
    Target(
        "fair-drain",
        "Drain over 100,000 fair keys, against plain tasks",
        OURS,
        0.25,
        options={"keys": 100_000},
    ),
    Target("fair-start", "A new fair key's longest wait in ms", at_most=1000, figure="worst ms"),
    Target("limit-keys", "One at a time, tasks/s on one key", at_least=816, options={"keys": 1}),
    Target(
        "limit-keys",
        "One at a time, tasks/s on 10,000 keys",
        at_least=7000,
        options={"keys": 10_000},
    ),
    Target("idle", "Idle worker, % of a core", at_most=0.5),
    Target("idle", "Idle worker, queries a second", at_most=5, figure="queries/s"),
    Target("idle", "Idle worker, proportional MB", at_most=96, figure="proportional MB"),
]


def measured(results: dict[str, Result]) -> Iterator[tuple[Target, float]]:
    for target in TARGETS:
        if target.case in results and (value := target.measure(results[target.case])) is not None:
            yield target, value
