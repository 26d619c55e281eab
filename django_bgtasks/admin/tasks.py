"""The pages about tasks: the list, the failures, one task, and the correction of its arguments."""

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.decorators import method_decorator
from django.utils.translation import gettext as _
from django.views.decorators.http import require_POST

from django_bgtasks import codec
from django_bgtasks.admin import acting, task_list, timeline
from django_bgtasks.admin.base import PageAdmin, View
from django_bgtasks.admin.correction import CorrectionForm
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters
from django_bgtasks.store import actions
from django_bgtasks.store.reports import overview

_FAILURE_GROUPS = 100


class TaskAdmin(PageAdmin):
    def routes(self) -> list[tuple[str, View, str]]:
        return [
            ("", self.list_view, "changelist"),
            ("failures/", self.failures_view, "failures"),
            ("act/", self.act_view, "act"),
            ("<str:object_id>/change/", self.task_view, "change"),
            ("<str:object_id>/correct/", self.correct_view, "correct"),
            # Django links to this from a project's foreign keys. The task's page has the button.
            ("<str:object_id>/delete/", self.task_view, "delete"),
        ]

    def list_view(self, request: HttpRequest) -> HttpResponse:
        page = task_list.context(self.access(request), request.GET)
        return self.render(request, "task_list", title=_("Tasks"), **page)

    def failures_view(self, request: HttpRequest) -> HttpResponse:
        groups = overview.failure_groups()
        return self.render(
            request,
            "failures",
            title=_("Failures"),
            failures=overview.with_messages(groups[:_FAILURE_GROUPS]),
            is_partial=len(groups) > _FAILURE_GROUPS or any(g.tasks.is_capped for g in groups),
        )

    @method_decorator(require_POST)
    def act_view(self, request: HttpRequest) -> HttpResponse:
        return acting.respond(self, request)

    def task_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (task := _find(object_id)) is None:
            return self._gone(request, object_id)
        page = timeline.context(self.access(request), task)
        return self.render(request, "task", title=str(task), **page)

    def correct_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        access = self.access(request)
        access.require("retry_task", "change_task")
        if (task := _find(object_id)) is None:
            return self._gone(request, object_id)
        back = HttpResponseRedirect(access.url("task_change", task.pk))
        stale = _("Nothing was changed: the task has moved on since that page was made.")
        version = codec.fingerprint([task.pk, task.attempts, str(task.finished_at)])
        is_post = request.method == "POST"
        if task.status not in actions.RETRYABLE or (
            is_post and request.POST.get("seen") != version
        ):
            messages.warning(request, stale)
            return back
        try:
            form = CorrectionForm(task, request.POST if is_post else None)
        except Undecodable as error:
            messages.error(request, str(error))
            return back
        if not form.is_valid():
            title = _("Correct the arguments")
            return self.render(request, "correct", title=title, task=task, form=form, seen=version)
        if actions.retry_with(task.pk, **form.cleaned_data):
            names = ", ".join(form.edited())
            logged = f"Corrected {names} and retried." if names else "Retried."
            self.log(request, [(task.pk, str(task))], logged)
            messages.success(request, _("Saved the arguments and retried the task."))
        else:
            messages.warning(request, stale)
        return back

    def _gone(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if "X-Bgtasks-Refresh" in request.headers:
            raise Http404
        text = _("There is no task “%s”. It may have been pruned or deleted.")
        messages.warning(request, text % object_id[:40])
        return HttpResponseRedirect(self.access(request).url("task_changelist"))


def _find(object_id: str) -> Task | None:
    try:
        task_id = filters.row_id(object_id, "id")
    except ValueError:
        return None
    task: Task | None = Task.objects.filter(pk=task_id).first()
    return task
