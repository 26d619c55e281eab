"""Defines the admin's pages for schedules."""

import re
import time
from contextlib import nullcontext
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import get_object_or_404
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.dateformat import format as format_date
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from django_bgtasks.admin.base import Context, View, admin_url, view_permissions
from django_bgtasks.admin.schedule_fields import local_time
from django_bgtasks.admin.schedule_form import TIMING_FIELDS, ScheduleForm
from django_bgtasks.db import clock
from django_bgtasks.db.sql import among, batches
from django_bgtasks.db.transactions import write_transaction
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Schedule, Task
from django_bgtasks.presentation import formatting, masking
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store.reports.search import containing
from django_bgtasks.store.schedules import declarations, editing

if TYPE_CHECKING:
    from django.contrib.admin.options import _FieldsetSpec

    _ModelAdmin = admin.ModelAdmin[Schedule]
else:
    _ModelAdmin = admin.ModelAdmin

_WHEN_FIELDS = (
    *("timezone", "cron", "every", "at", "run_at_once"),
    *("start_at", "end_at", "max_runs", "overlap", "shown"),
)
# Each status is drawn in the colour of a task's status.
_COLOURS = {"on": "succeeded", "off": "cancelled", "finished": "running", "expired": "waiting"}
# For each action, its entry in the admin's log and its message to the user.
_ACTIONS = {
    "enable": (_("Enabled."), _("Enabled: %(count)d of %(chosen)d.")),
    "disable": (_("Disabled."), _("Disabled: %(count)d of %(chosen)d.")),
    "run_now": (_("Run now."), _("Enqueued a run: %(count)d of %(chosen)d.")),
}


class ScheduleAdmin(_ModelAdmin):
    """Extends Django's list and form with a status card and a preview of the next runs."""

    form = ScheduleForm
    list_display = ("name", "task", "status_badge", "rule", "next_run", "runs", "skip_count")
    list_filter = ("status", "is_dormant")
    search_fields = ("name", "task_name")
    ordering = ("name",)
    actions = ("enable", "disable", "run_now")
    change_form_template = "admin/django_bgtasks/schedule.html"
    change_list_template = "admin/django_bgtasks/schedule_list.html"
    delete_confirmation_template = "admin/django_bgtasks/schedule_delete.html"
    delete_selected_confirmation_template = "admin/django_bgtasks/schedule_delete_selected.html"

    def get_fieldsets(self, request: HttpRequest, obj: Schedule | None = None) -> "_FieldsetSpec":
        if obj is None or self.has_change_permission(request, obj):
            return [
                (None, {"fields": ("name", "task_name", "args", "kwargs", "options")}),
                (_("When"), {"fields": _WHEN_FIELDS}),
            ]
        # Shown read-only, `args` and `kwargs` would not be masked, and times would have no zone.
        limits = {"start_at": "start", "end_at": "end"}
        times = [shown for name, shown in limits.items() if getattr(obj, name)]
        cron = ["cron"] if obj.cron else []
        fields = ("task_name", "arguments", "options", "rule", *cron, *times, "overlap")
        return [(None, {"fields": fields})]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Schedule]:
        return super().get_queryset(request).defer("payload", "call")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Schedule], search_term: str
    ) -> tuple[QuerySet[Schedule], bool]:
        """Match every word and every quoted phrase, ignoring case on all databases."""
        for phrase, word in re.findall(r'"([^"]+)"|(\S+)', search_term):
            queryset = queryset.filter(containing(phrase or word, self.search_fields))
        return queryset, False

    def get_urls(self) -> list[URLPattern]:
        def own_path(route: str, view: View, name: str) -> URLPattern:
            guarded = self.admin_site.admin_view(view)
            return path(route, guarded, name=f"django_bgtasks_schedule_{name}")

        return [
            own_path("preview/", require_POST(self.preview_view), "preview"),
            own_path("<int:pk>/preview/", require_POST(self.preview_view), "preview"),
            own_path("<int:pk>/act/", self.action_view, "act"),
            *super().get_urls(),
        ]

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # A filter on the payload would reveal a masked argument, letter by letter.
        return lookup.partition("__")[0] in (*self.list_filter, *self.search_fields)

    def has_change_permission(self, request: HttpRequest, obj: Schedule | None = None) -> bool:
        return super().has_change_permission(request) and not (obj and obj.is_declared)

    def has_delete_permission(self, request: HttpRequest, obj: Schedule | None = None) -> bool:
        # A worker would create the schedule again while its code declares it.
        is_in_code = obj and obj.is_declared and not obj.is_dormant
        return super().has_delete_permission(request) and not is_in_code

    def changelist_view(
        self, request: HttpRequest, extra_context: Context | None = None
    ) -> HttpResponse:
        context = {"can_view": view_permissions(request, self.admin_site), "title": _("Schedules")}
        context["name_clashes"] = declarations.name_clashes()
        return super().changelist_view(request, context | (extra_context or {}))

    # On SQLite, Django's own transaction would fail if a worker wrote after its first read.
    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with write_transaction() if request.method == "POST" else nullcontext():
            return super().changeform_view(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with write_transaction() if request.method == "POST" else nullcontext():
            return super().delete_view(request, *args, **kwargs)

    def render_delete_form(self, request: HttpRequest, context: Context) -> HttpResponse:
        context["queryset"] = Schedule.objects.filter(pk=cast(Schedule, context["object"]).pk)
        return super().render_delete_form(request, context)

    def render_change_form(
        self, request: HttpRequest, context: Context, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["can_view"] = view_permissions(request, self.admin_site)
        # The form's own instance may hold edits that were refused.
        if (obj := kwargs.get("obj")) and (schedule := Schedule.objects.filter(pk=obj.pk).first()):
            context |= _next_runs_context(schedule) | {
                "schedule": schedule,
                "status_badge": self.status_badge(schedule),
                "can_change": self.has_change_permission(request),
                "name_clashes": declarations.name_clashes().filter(pk=schedule.pk),
                "last_run": _as_text(schedule, schedule.last_run_at),
                "last_skip": _as_text(schedule, schedule.last_skipped_at),
            }
        return super().render_change_form(request, context, *args, **kwargs)

    def preview_view(self, request: HttpRequest, pk: int | None = None) -> HttpResponse:
        """Render the runs that would follow if the form of a new or stored schedule were saved."""
        if not (
            self.has_change_permission(request) or (self.has_add_permission(request) and not pk)
        ):
            raise PermissionDenied
        schedule = get_object_or_404(self.get_queryset(request), pk=pk) if pk else Schedule()
        typed = {name: request.POST.get(name, "") for name in (*TIMING_FIELDS, "shown")}
        form = ScheduleForm(typed, instance=schedule)
        context: Context = {"errors": [e for n in TIMING_FIELDS for e in form.errors.get(n, ())]}
        if not context["errors"]:
            changes = {name: form.cleaned_data[name] for name in TIMING_FIELDS}
            context = _next_runs_context(editing.preview_timing(schedule, changes))
        return TemplateResponse(request, "admin/django_bgtasks/parts/next_runs.html", context)

    def action_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        back = HttpResponseRedirect(admin_url(self.admin_site, "schedule_change", pk))
        if request.method != "POST":
            # The login after an expired session leads here, and so does Back to a question.
            messages.warning(request, _("That page had expired, so nothing was changed."))
            return back
        if (action := request.POST.get("action", "")) not in _ACTIONS:
            raise Http404
        question = getattr(self, action)(request, self.get_queryset(request).filter(pk=pk))
        return question or back

    @admin.action(description=_("Enable the selected schedules"), permissions=["change"])
    def enable(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> HttpResponse | None:
        """Enable the schedules, but first ask if that would run a one-off whose time has passed."""
        if "confirmed" in request.POST or not (past := editing.run_at_once_if_enabled(queryset)):
            self._apply(request, "enable", queryset)
            return None
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request) | {
            "title": _("Run at once?"),
            "can_view": view_permissions(request, self.admin_site),
            "schedules": past,
            "fields": [(name, each) for name, values in request.POST.lists() for each in values],
            "back": request.get_full_path().replace("/act/", "/change/"),
        }
        return TemplateResponse(request, "admin/django_bgtasks/schedule_enable.html", context)

    @admin.action(description=_("Disable the selected schedules"), permissions=["change"])
    def disable(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> None:
        self._apply(request, "disable", queryset)

    @admin.action(description=_("Run the selected schedules now"), permissions=["change"])
    def run_now(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> None:
        self._apply(request, "run_now", queryset)

    @admin.display(description=_("status"), ordering="status")
    def status_badge(self, schedule: Schedule) -> str:
        colour, label = _COLOURS.get(schedule.status), schedule.get_status_display()
        if schedule.is_dormant:
            colour, label = "scheduled", str(_("Dormant"))
        elif schedule.problem:
            colour, label = "failed", str(_("Broken"))
        return format_html('<span class="bgt-badge bgt-{}">{}</span>', colour, label)

    @admin.display(description=_("rule"))
    def rule(self, schedule: Schedule) -> str:
        return schedule.describe()

    @admin.display(description=_("next run"), ordering="next_run_at")
    def next_run(self, schedule: Schedule) -> str | None:
        if schedule.next_run_at is None:
            return None
        delay = formatting.relative(clock.aware(schedule.next_run_at).timestamp() - time.time())
        exact = _as_text(schedule, schedule.next_run_at)
        return format_html('<span title="{}">{}</span>', exact, delay)

    @admin.display(description=_("start"))
    def start(self, schedule: Schedule) -> str:
        return _as_text(schedule, schedule.start_at)

    @admin.display(description=_("end"))
    def end(self, schedule: Schedule) -> str:
        return _as_text(schedule, schedule.end_at)

    @admin.display(description=_("task"), ordering="task_name")
    def task(self, schedule: Schedule) -> str:
        short = schedule.task_name.rpartition(".")[2]
        return format_html('<span title="{}">{}</span>', schedule.task_name, short)

    @admin.display(description=_("runs"), ordering="run_count")
    def runs(self, schedule: Schedule) -> str:
        count = f"{schedule.run_count}" + (f" / {schedule.max_runs}" if schedule.max_runs else "")
        if not self.admin_site.is_registered(Task):
            return count
        url = admin_url(self.admin_site, "task_changelist")
        return format_html('<a href="{}?schedule_id={}">{}</a>', url, schedule.pk, count)

    @admin.display(description=_("arguments"))
    def arguments(self, schedule: Schedule) -> str:
        try:
            shown = masking.arguments(schedule.task_name, schedule.payload)
        except Undecodable as error:
            return str(error)
        pairs = ((name, formatting.value(value)) for name, value in shown)
        return format_html_join("", "<div><code>{} = {}</code></div>", pairs) or "-"

    def _apply(self, request: HttpRequest, action: str, queryset: QuerySet[Schedule]) -> None:
        """Apply an action to the schedules that it would change, log it and report the count."""
        chosen, schedules = queryset.count(), queryset.order_by("pk").only("name")
        if action == "enable":
            schedules = schedules.filter(status=ScheduleStatus.OFF)
        elif action == "disable":
            schedules = schedules.exclude(status=ScheduleStatus.OFF)
        changed: list[Schedule] = []
        for batch in batches(schedules):
            changed += self._apply_batch(request, action, batch)
        entry, message = _ACTIONS[action]
        for batch in batches(changed):
            LogEntry.objects.log_actions(request.user.pk, batch, CHANGE, str(entry))  # type: ignore[arg-type]
        level = messages.SUCCESS if len(changed) == chosen > 0 else messages.WARNING
        self.message_user(request, message % {"count": len(changed), "chosen": chosen}, level)

    def _apply_batch(
        self, request: HttpRequest, action: str, batch: list[Schedule]
    ) -> list[Schedule]:
        """Return the schedules that changed. If one is invalid, the rest are done one by one."""
        queryset = Schedule.objects.filter(pk__in=among(each.pk for each in batch))
        try:
            getattr(queryset, action)()
        except ValidationError as error:
            if len(batch) > 1:
                return [each for each in batch if self._apply_batch(request, action, [each])]
            messages.error(request, f"{batch[0]}: {' '.join(error.messages)}")
            return []
        return batch


def _as_text(schedule: Schedule, moment: datetime | None) -> str:
    """Write a time in the schedule's zone, and name it. A template would use the current zone."""
    if moment is None:
        return ""
    local = local_time(schedule, moment)
    return f"{format_date(local, 'D j M Y, H:i:s')} {local.tzname()}"


def _next_runs_context(schedule: Schedule) -> Context:
    now = clock.now()
    runs = [] if schedule.problem else schedule.next_runs()
    shown = [(_as_text(schedule, run), (run - now).total_seconds()) for run in runs]
    return {"previewed": schedule, "runs": shown}
