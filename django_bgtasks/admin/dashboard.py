"""The overview: what needs a person, then how things stand. Each part needs its permission."""

from datetime import datetime
from typing import Any

from django.utils.translation import gettext as _

from django_bgtasks.admin import charts
from django_bgtasks.admin.access import Access
from django_bgtasks.db import clock
from django_bgtasks.models import Schedule
from django_bgtasks.status import ScheduleStatus, Status
from django_bgtasks.store.reports import overview, trends
from django_bgtasks.store.reports.overview import Count, QueueState

# The overview refreshes itself, so it counts less far than the pages that it links to.
_COUNT_CAP = 20_000
_ROWS = 5
_QUEUE_ROWS = 12
_TILES = (Status.READY, Status.RUNNING, Status.SCHEDULED, Status.WAITING, Status.FAILED)


def by_urgency(queues: list[QueueState]) -> list[QueueState]:
    return sorted(queues, key=lambda queue: (not queue.is_unserved, not queue.paused))


def context(access: Access, span_name: str) -> dict[str, Any]:
    sees, now = access.sees, clock.now()
    span_name = span_name if span_name in trends.SPANS else "hour"
    spans = {"hour": _("Hour"), "day": _("Day"), "week": _("Week")}
    page: dict[str, Any] = {"access": access, "span": span_name, "spans": spans}
    if sees["task"] or sees["queue"] or sees["worker"]:
        page |= _capacity(access)
    if sees["schedule"]:
        page |= _schedules()
    if sees["task"]:
        page |= _troubles() | _trends(trends.SPANS[span_name], now)
    concerns = ("no_worker", "unserved", "held", "silent", "broken", "stuck", "failures")
    return page | {"has_concerns": any(map(page.get, concerns)), "now": now}


def _capacity(access: Access) -> dict[str, Any]:
    queues, workers = by_urgency(overview.queues(cap=_COUNT_CAP)), overview.workers()
    no_worker = not any(worker.is_alive for worker in workers)
    page: dict[str, Any] = {"no_worker": no_worker}
    if access.sees["task"] or access.sees["queue"]:
        page["unserved"] = [queue for queue in queues if queue.is_unserved][:_ROWS]
        page["held"] = [queue for queue in queues if queue.paused and queue.ready.value][:_ROWS]
    if access.sees["task"]:
        page["tiles"] = [(status, _total(queues, status)) for status in _TILES]
    if access.sees["queue"]:
        page |= {"queues": queues[:_QUEUE_ROWS], "queue_count": len(queues)}
    if access.sees["worker"]:
        busiest = sorted(workers, key=lambda worker: (worker.is_alive, not worker.held))
        page |= {"workers": busiest[:_ROWS], "worker_count": len(workers)}
        page["silent"] = [worker for worker in workers if not worker.is_alive][:_ROWS]
    return page


def _total(queues: list[QueueState], status: Status) -> Count:
    counts = [getattr(queue, status.value) for queue in queues]
    return Count(sum(each.value for each in counts), any(each.is_capped for each in counts))


def _schedules() -> dict[str, Any]:
    schedules = Schedule.rows.defer("payload", "call")
    wanted = schedules.filter(is_dormant=False).exclude(status=ScheduleStatus.OFF)
    return {
        "upcoming": list(schedules.exclude(next_run_at=None).order_by("next_run_at")[:_ROWS]),
        "broken": list(wanted.exclude(problem=None)[:_ROWS]),
    }


def _troubles() -> dict[str, Any]:
    groups = overview.failure_groups(cap=_COUNT_CAP)
    return {
        "stuck": list(overview.stuck()[:_ROWS]),
        "failures": overview.with_messages(groups[:_ROWS]),
        "has_more_failures": len(groups) > _ROWS or any(each.tasks.is_capped for each in groups),
    }


def _trends(span: trends.Span, now: datetime) -> dict[str, Any]:
    by_name = trends.by_name(span, now).items()
    failing = [(name, counts) for name, counts in by_name if counts.failed or counts.retried]
    return {
        "charts": charts.charts(span, trends.series(span, now)),
        "slowest": sorted(by_name, key=lambda item: -item[1].mean_run)[:_ROWS],
        "failing": sorted(failing, key=lambda item: -item[1].failed - item[1].retried)[:_ROWS],
    }
