"""Builds the Prometheus metrics. It needs the `prometheus` extra."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

from django_bgtasks.presentation import health
from django_bgtasks.store import next_due, stats
from django_bgtasks.store.reports import overview

_OUTCOMES = ("succeeded", "retried", "failed")


def collect() -> Iterator[Metric]:
    yield from _queues()
    yield from _attempts()
    yield from _health()


def _queues() -> list[Metric]:
    def gauge(name: str, help_text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"bgtasks_{name}", help_text, labels=["queue", *labels])

    tasks = gauge("tasks", "Tasks that have this status now.", "status")
    capped = gauge("tasks_capped", "1 if counting stopped early, so there may be more.", "status")
    age = gauge("queue_latency_seconds", "How long the oldest ready task has been due.")
    paused = gauge("queue_paused", "1 if the queue is paused.")
    workers = gauge("queue_workers", "Live worker processes that serve the queue.")
    for queue in overview.queues():
        for status, count in health.task_counts(queue).items():
            tasks.add_metric([queue.name, status.value], count.value)
            capped.add_metric([queue.name, status.value], count.is_capped)
        age.add_metric([queue.name], queue.oldest_age or 0)
        paused.add_metric([queue.name], queue.paused)
        workers.add_metric([queue.name], queue.workers)
    return [tasks, capped, age, paused, workers]


def _attempts() -> list[Metric]:
    labels = ["task", "queue"]
    attempts = CounterMetricFamily(
        "bgtasks_attempts", "Attempts that have ended.", labels=[*labels, "outcome"]
    )
    run = SummaryMetricFamily("bgtasks_run_seconds", "How long attempts ran.", labels=labels)
    wait = SummaryMetricFamily(
        "bgtasks_wait_seconds", "How long tasks were due before they were claimed.", labels=labels
    )
    for key, counts in sorted(stats.totals().items()):
        for outcome in _OUTCOMES:
            attempts.add_metric([*key, outcome], getattr(counts, outcome))
        run.add_metric(key, counts.attempts, counts.run_seconds)
        wait.add_metric(key, counts.attempts, counts.wait_seconds)
    return [attempts, run, wait]


def _health() -> list[Metric]:
    due_in = next_due.read()
    return [
        GaugeMetricFamily(
            "bgtasks_workers", "Live worker processes.", health.count_alive(overview.processes())
        ),
        GaugeMetricFamily(
            "bgtasks_stuck_tasks",
            "Tasks that have run for STUCK_AFTER without progress.",
            overview.stuck().count(),
        ),
        GaugeMetricFamily(
            "bgtasks_overdue_seconds",
            "How late the next delayed task or schedule is in being released.",
            max(0, -due_in.scheduled, -due_in.schedules),
        ),
    ]
