"""Prometheus metrics. They are read from the database, so any process gives the same figures."""

from collections.abc import Iterator

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from django_bgtasks.conf import settings

try:
    from prometheus_client import CollectorRegistry, Metric
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
    from prometheus_client.exposition import choose_encoder
except ModuleNotFoundError as error:
    raise ImproperlyConfigured(
        "Metrics need the `prometheus` extra. Run: pip install 'django-bgtasks[prometheus]'"
    ) from error

_STATUSES = ("waiting", "scheduled", "ready", "running", "failed")
_OUTCOMES = ("succeeded", "retried", "failed")


class Collector:
    """For a project that already serves metrics: `REGISTRY.register(Collector())`."""

    def describe(self) -> list[Metric]:
        """Without this, registering would query the database."""
        return []

    def collect(self) -> Iterator[Metric]:
        yield from _queues()
        yield from _attempts()
        yield from _health()


@require_safe
@never_cache
def metrics_view(request: HttpRequest) -> HttpResponse:
    """Answer the holder of `BGTASKS["METRICS_TOKEN"]`, and staff who may view tasks."""
    if not (_has_token(request) or _may_view_tasks(request)):
        return HttpResponse(
            "Send the header 'Authorization: Bearer <token>', with BGTASKS['METRICS_TOKEN'].\n",
            status=401,
            content_type="text/plain",
            headers={"WWW-Authenticate": "Bearer"},
        )
    registry = CollectorRegistry()
    registry.register(Collector())
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(registry), content_type=content_type)


# For LoginRequiredMiddleware, as a scraper has no session.
metrics_view.login_required = False  # type: ignore[attr-defined]


def _has_token(request: HttpRequest) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if not settings.METRICS_TOKEN or scheme.lower() != "bearer":
        return False
    return constant_time_compare(token.strip(), settings.METRICS_TOKEN)


def _may_view_tasks(request: HttpRequest) -> bool:
    user = getattr(request, "user", None)
    return bool(
        user and getattr(user, "is_staff", False) and user.has_perm("django_bgtasks.view_task")
    )


def _queues() -> list[Metric]:
    from django_bgtasks.store.reports import overview

    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"bgtasks_{name}", meaning, labels=["queue", *labels])

    tasks = gauge("tasks", "Tasks that have this status now.", "status")
    capped = gauge("tasks_capped", "1 if counting stopped early, so there may be more.", "status")
    age = gauge("queue_latency_seconds", "How long the oldest ready task has been due.")
    paused = gauge("queue_paused", "1 if the queue is paused.")
    workers = gauge("queue_workers", "Live worker processes that serve the queue.")
    for queue in overview.queues():
        for status in _STATUSES:
            count: overview.Count = getattr(queue, status)
            tasks.add_metric([queue.name, status], count.value)
            capped.add_metric([queue.name, status], count.is_capped)
        age.add_metric([queue.name], queue.oldest_age or 0)
        paused.add_metric([queue.name], queue.paused)
        workers.add_metric([queue.name], queue.workers)
    return [tasks, capped, age, paused, workers]


def _attempts() -> list[Metric]:
    from django_bgtasks.store.reports import trends

    labels = ["task", "queue"]
    attempts = CounterMetricFamily(
        "bgtasks_attempts", "Attempts that have ended.", labels=[*labels, "outcome"]
    )
    run = SummaryMetricFamily("bgtasks_run_seconds", "How long attempts ran.", labels=labels)
    wait = SummaryMetricFamily(
        "bgtasks_wait_seconds", "How long tasks were due before they were claimed.", labels=labels
    )
    for key, counts in sorted(trends.totals().items()):
        for outcome in _OUTCOMES:
            attempts.add_metric([*key, outcome], getattr(counts, outcome))
        run.add_metric(key, counts.attempts, counts.run_seconds)
        wait.add_metric(key, counts.attempts, counts.wait_seconds)
    return [attempts, run, wait]


def _health() -> list[Metric]:
    from django_bgtasks.store import agenda
    from django_bgtasks.store.reports import overview

    due_in = agenda.read()
    return [
        GaugeMetricFamily(
            "bgtasks_workers",
            "Live worker processes.",
            sum(process.is_alive for process in overview.processes()),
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
