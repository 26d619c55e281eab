"""Builds the template context of the overview page, with only what the user may view."""

from datetime import datetime

from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.utils.translation import gettext as _

from django_bgtasks.admin import charts
from django_bgtasks.admin.base import Context, view_permissions
from django_bgtasks.db import clock
from django_bgtasks.models import Schedule
from django_bgtasks.presentation import health, redaction
from django_bgtasks.presentation.health import WorkerStatus
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store import stats
from django_bgtasks.store.reports import overview
from django_bgtasks.store.reports.overview import QueueState
from django_bgtasks.store.schedules import declarations

# The overview refreshes itself, so it stops counting sooner than the pages that it links to.
_COUNT_CAP = 20_000
_MAX_ROWS = 5
_MAX_QUEUES = 12
# The keys of the context that are listed under "Needs attention".
_ALERTS = (
    "no_worker",
    "unserved_queues",
    "paused_queues",
    "silent_workers",
    "stalled_workers",
    "broken_schedules",
    "clashing_schedules",
    "stuck_tasks",
    "failures",
)


def get_context(request: HttpRequest, site: AdminSite) -> Context:
    can_view, now = view_permissions(request, site), clock.now()
    spans = {"hour": _("Hour"), "day": _("Day"), "week": _("Week")}
    if (span := request.GET.get("span", "")) not in spans:
        span = "hour"
    context: Context = {"can_view": can_view, "now": now, "span": span, "spans": spans}
    if can_view["task"] or can_view["queue"] or can_view["worker"]:
        context |= _queues_and_workers(can_view)
    if can_view["schedule"]:
        context |= _schedules()
    if can_view["task"]:
        context |= _failed_and_stuck_tasks() | _activity(stats.SPANS[span], now)
    return context | {"has_alerts": any(map(context.get, _ALERTS))}


def by_urgency(queues: list[QueueState]) -> list[QueueState]:
    """Sort queues with those that lack a worker first, and the paused ones next."""
    return sorted(queues, key=lambda queue: (not queue.is_unserved, not queue.paused))


def _queues_and_workers(can_view: dict[str, bool]) -> Context:
    queues, workers = by_urgency(overview.queues(cap=_COUNT_CAP)), overview.workers()
    context: Context = {"no_worker": not health.count_alive(workers)}
    if can_view["task"] or can_view["queue"]:
        context["unserved_queues"] = [queue for queue in queues if queue.is_unserved][:_MAX_ROWS]
        context["paused_queues"] = [q for q in queues if q.paused and q.due.value][:_MAX_ROWS]
    if can_view["task"]:
        context["task_counts"] = health.task_counts(*queues)
    if can_view["queue"]:
        context |= {"queues": queues[:_MAX_QUEUES], "queue_count": len(queues)}
    if can_view["worker"]:
        context |= {
            "workers": sorted(workers, key=lambda w: (w.is_alive, not w.held))[:_MAX_ROWS],
            "worker_count": len(workers),
            "silent_workers": health.with_status(workers, WorkerStatus.SILENT)[:_MAX_ROWS],
            "stalled_workers": health.with_status(workers, WorkerStatus.STALLED)[:_MAX_ROWS],
        }
    return context


def _schedules() -> Context:
    schedules = Schedule.objects.defer("payload", "call")
    upcoming = schedules.exclude(next_run_at=None).order_by("next_run_at")
    active = schedules.filter(is_dormant=False).exclude(status=ScheduleStatus.OFF)
    return {
        "upcoming_schedules": list(upcoming[:_MAX_ROWS]),
        "broken_schedules": list(active.exclude(problem=None)[:_MAX_ROWS]),
        "clashing_schedules": list(declarations.name_clashes()[:_MAX_ROWS]),
    }


def _failed_and_stuck_tasks() -> Context:
    groups = overview.failure_groups(cap=_COUNT_CAP)
    return {
        "stuck_tasks": list(overview.stuck()[:_MAX_ROWS]),
        "failures": overview.with_messages(groups[:_MAX_ROWS], redaction.redact),
        "has_more_failures": len(groups) > _MAX_ROWS or any(g.tasks.is_capped for g in groups),
    }


def _activity(span: stats.Span, now: datetime) -> Context:
    by_name = stats.by_name(span, now).items()
    failing = [(name, counts) for name, counts in by_name if counts.failed or counts.retried]
    return {
        "charts": charts.build(span, stats.series(span, now)),
        "slowest": sorted(by_name, key=lambda item: -item[1].mean_run)[:_MAX_ROWS],
        "failing": sorted(failing, key=lambda item: -item[1].failed - item[1].retried)[:_MAX_ROWS],
    }
