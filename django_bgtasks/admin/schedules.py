"""Schedules: Django's own list and form, with switches and a preview of the rule."""

import re
import time
from contextlib import nullcontext
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.dateformat import format as format_date
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from django_bgtasks.admin.access import APP_LABEL, Access, page_url
from django_bgtasks.admin.base import View
from django_bgtasks.admin.schedule_form import TIMING, ScheduleForm
from django_bgtasks.db import clock
from django_bgtasks.db.sql import among, batches
from django_bgtasks.db.transactions import write_transaction
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Schedule, Task
from django_bgtasks.presentation import formatting, masking
from django_bgtasks.status import ScheduleStatus
from django_bgtasks.store.reports import listing

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Schedule]
else:
    _ModelAdmin = admin.ModelAdmin

_SHOWN_RUNS = 5
_TONES = {"on": "succeeded", "off": "cancelled", "finished": "running", "expired": "waiting"}
# For each action, its line in the admin's log and its message.
_ACTIONS = {
    "enable": (_("Enabled."), _("Enabled: %(count)d of %(chosen)d.")),
    "disable": (_("Disabled."), _("Disabled: %(count)d of %(chosen)d.")),
    "run_now": (_("Run now."), _("Enqueued a run: %(count)d of %(chosen)d.")),
}


class ScheduleAdmin(_ModelAdmin):
    form = ScheduleForm
    list_display = ("name", "task", "state", "rule", "next_run", "runs", "skip_count")
    list_filter = ("status", "is_dormant")
    search_fields = ("name", "task_name")
    ordering = ("name",)
    actions = ("enable", "disable", "run_now")
    change_form_template = f"admin/{APP_LABEL}/schedule.html"
    change_list_template = f"admin/{APP_LABEL}/schedule_list.html"

    def get_fieldsets(self, request: HttpRequest, obj: Schedule | None = None) -> Any:
        if obj is None or self.has_change_permission(request, obj):
            return [
                (None, {"fields": ("name", "task_name", "args", "kwargs", "options")}),
                (_("When"), {"fields": (*TIMING, "overlap")}),
            ]
        # Shown read-only, `args` and `kwargs` would not be masked.
        timing = [name for name in TIMING if getattr(obj, name) is not None]
        return [(None, {"fields": ("task_name", "arguments", "options", *timing, "overlap")})]

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).defer("payload", "call")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        """Each word, or phrase in double quotes, must be found. Case matters on no database."""
        for phrase, word in re.findall(r'"([^"]+)"|(\S+)', search_term):
            queryset = queryset.filter(listing.containing(phrase or word, self.search_fields))
        return queryset, False

    def get_urls(self) -> list[URLPattern]:
        def posted(route: str, view: View, name: str) -> URLPattern:
            guarded = self.admin_site.admin_view(require_POST(view))
            return path(route, guarded, name=f"{APP_LABEL}_schedule_{name}")

        return [
            posted("preview/", self.preview_view, "preview"),
            posted("<int:pk>/act/", self.act_view, "act"),
            *super().get_urls(),
        ]

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        # A filter on the payload would tell a hidden argument, letter by letter.
        return lookup.partition("__")[0] in (*self.list_filter, *self.search_fields)

    def has_change_permission(self, request: HttpRequest, obj: Schedule | None = None) -> bool:
        return super().has_change_permission(request) and not (obj and obj.is_declared)

    def has_delete_permission(self, request: HttpRequest, obj: Schedule | None = None) -> bool:
        would_return = obj and obj.is_declared and not obj.is_dormant
        return super().has_delete_permission(request) and not would_return

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        shared = {"access": Access(request, self.admin_site), "title": _("Schedules")}
        return super().changelist_view(request, shared | (extra_context or {}))

    # On SQLite, Django's own transaction would fail if a worker wrote after its first read.
    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with write_transaction() if request.method == "POST" else nullcontext():
            return super().changeform_view(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with write_transaction() if request.method == "POST" else nullcontext():
            return super().delete_view(request, *args, **kwargs)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["access"] = Access(request, self.admin_site)
        # The form's own instance may hold edits that were refused.
        if (obj := kwargs.get("obj")) and (row := Schedule.objects.filter(pk=obj.pk).first()):
            runs = [] if row.problem else row.next_runs(_SHOWN_RUNS)
            context |= _outlook(row, runs) | {
                "schedule": row,
                "state": self.state(row),
                "may_act": self.has_change_permission(request),
            }
        return super().render_change_form(request, context, *args, **kwargs)

    def preview_view(self, request: HttpRequest) -> HttpResponse:
        """Say what the rule in a form means, before it is saved."""
        if not (self.has_add_permission(request) or self.has_change_permission(request)):
            raise PermissionDenied
        form = ScheduleForm({name: request.POST.get(name, "") for name in TIMING})
        context: dict[str, Any] = {"errors": [e for n in TIMING for e in form.errors.get(n, ())]}
        if not context["errors"]:
            row = Schedule(**{name: form.cleaned_data[name] for name in TIMING})
            ticks = row.timetable.from_tick(row.at or row.timetable.next_after(clock.now()))
            runs = islice(ticks, min(row.max_runs or _SHOWN_RUNS, _SHOWN_RUNS))
            context = _outlook(row, [run.astimezone(ZoneInfo(row.timezone)) for run in runs])
        return TemplateResponse(request, f"admin/{APP_LABEL}/parts/outlook.html", context)

    def act_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        if (action := request.POST.get("action", "")) not in _ACTIONS:
            raise Http404
        self._act(request, action, self.get_queryset(request).filter(pk=pk))
        return HttpResponseRedirect(page_url(self.admin_site, "schedule_change", pk))

    @admin.action(description=_("Enable the selected schedules"), permissions=["change"])
    def enable(self, request: HttpRequest, queryset: Any) -> None:
        self._act(request, "enable", queryset)

    @admin.action(description=_("Disable the selected schedules"), permissions=["change"])
    def disable(self, request: HttpRequest, queryset: Any) -> None:
        self._act(request, "disable", queryset)

    @admin.action(description=_("Run the selected schedules now"), permissions=["change"])
    def run_now(self, request: HttpRequest, queryset: Any) -> None:
        self._act(request, "run_now", queryset)

    @admin.display(description=_("status"), ordering="status")
    def state(self, row: Schedule) -> str:
        tone, label = _TONES.get(row.status), row.get_status_display()
        if row.is_dormant:
            tone, label = "scheduled", str(_("Dormant"))
        elif row.problem:
            tone, label = "failed", str(_("Broken"))
        return format_html('<span class="bgt-badge bgt-{}">{}</span>', tone, label)

    @admin.display(description=_("rule"))
    def rule(self, row: Schedule) -> str:
        return row.describe()

    @admin.display(description=_("next run"), ordering="next_run_at")
    def next_run(self, row: Schedule) -> str | None:
        if row.next_run_at is None:
            return None
        due = clock.aware(row.next_run_at)
        return formatting.relative(due.timestamp() - time.time())

    @admin.display(description=_("task"), ordering="task_name")
    def task(self, row: Schedule) -> str:
        short = row.task_name.rpartition(".")[2]
        return format_html('<span title="{}">{}</span>', row.task_name, short)

    @admin.display(description=_("runs"), ordering="run_count")
    def runs(self, row: Schedule) -> str:
        count = f"{row.run_count} / {row.max_runs}" if row.max_runs else row.run_count
        if not self.admin_site.is_registered(Task):
            return str(count)
        url = page_url(self.admin_site, "task_changelist")
        return format_html('<a href="{}?schedule_id={}">{}</a>', url, row.pk, count)

    @admin.display(description=_("arguments"))
    def arguments(self, row: Schedule) -> str:
        try:
            shown = masking.arguments(row.task_name, row.payload)
        except Undecodable as error:
            return str(error)
        pairs = ((name, formatting.value(value)) for name, value in shown)
        return format_html_join("", "<div><code>{} = {}</code></div>", pairs) or "-"

    def _act(self, request: HttpRequest, action: str, queryset: Any) -> None:
        """Act on what would change. One schedule that is broken holds up no other."""
        chosen, rows = queryset.count(), queryset.order_by("pk").only("name")
        if action == "enable":
            rows = rows.filter(status=ScheduleStatus.OFF)
        elif action == "disable":
            rows = rows.exclude(status=ScheduleStatus.OFF)
        done = [row for batch in batches(rows) for row in self._try(request, action, batch)]
        entry, message = _ACTIONS[action]
        for batch in batches(done):
            LogEntry.objects.log_actions(request.user.pk, batch, CHANGE, str(entry))  # type: ignore[arg-type]
        level = messages.SUCCESS if len(done) == chosen > 0 else messages.WARNING
        self.message_user(request, message % {"count": len(done), "chosen": chosen}, level)

    def _try(self, request: HttpRequest, action: str, rows: list[Schedule]) -> list[Schedule]:
        try:
            getattr(Schedule.objects.filter(pk__in=among(row.pk for row in rows)), action)()
        except ValidationError as error:
            if len(rows) > 1:
                return [row for each in rows for row in self._try(request, action, [each])]
            self.message_user(request, f"{rows[0]}: {' '.join(error.messages)}", messages.ERROR)
            return []
        return rows


def _outlook(row: Schedule, runs: list[datetime]) -> dict[str, Any]:
    now = clock.now()
    return {
        "words": row.describe(),
        "runs": [
            (
                format_date(run, "D j M Y, H:i:s"),
                run.tzname(),
                formatting.relative((run - now).total_seconds()),
            )
            for run in runs
        ],
    }
