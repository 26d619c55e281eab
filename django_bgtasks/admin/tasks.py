"""Defines the admin's pages for tasks."""

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.translation import gettext as _

from django_bgtasks import codec
from django_bgtasks.admin import task_detail, task_list
from django_bgtasks.admin.arguments_form import ArgumentsForm
from django_bgtasks.admin.base import BaseAdmin, Context, require_permissions
from django_bgtasks.admin.send_form import SendForm
from django_bgtasks.admin.task_action_view import ActionView
from django_bgtasks.admin.task_actions import ACTIONS, Selection
from django_bgtasks.db.sql import among
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters, redaction
from django_bgtasks.status import RETRYABLE, WaitingFor
from django_bgtasks.store import actions, waits
from django_bgtasks.store.reports import overview

_MAX_FAILURE_GROUPS = 100


class TaskAdmin(BaseAdmin):
    """Lists and shows tasks and their failures, and lets the user act on them."""

    def get_urls(self) -> list[URLPattern]:
        return [
            self.path("", self.list_view, "changelist"),
            self.path("failures/", self.failures_view, "failures"),
            self.post_path("act/", self.action_view, "act"),
            self.path("confirm/", self.confirm_view, "confirm"),
            self.path("<str:object_id>/change/", self.detail_view, "change"),
            self.path("<str:object_id>/correct/", self.correct_view, "correct"),
            self.path("<str:object_id>/send/", self.send_view, "send"),
            # Django links to this from a project's foreign keys. The task's page has the button.
            self.path("<str:object_id>/delete/", self.detail_view, "delete"),
        ]

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return ModelAdmin.has_delete_permission(self, request, obj)

    def list_view(self, request: HttpRequest) -> HttpResponse:
        context = task_list.get_context(request)
        return self.render(request, "task_list.html", title=_("Tasks"), **context)

    def failures_view(self, request: HttpRequest) -> HttpResponse:
        groups = overview.failure_groups()
        is_capped = any(group.tasks.is_capped for group in groups)
        return self.render(
            request,
            "failures.html",
            title=_("Failures"),
            failures=overview.with_messages(groups[:_MAX_FAILURE_GROUPS], redaction.redact),
            has_more_failures=is_capped or len(groups) > _MAX_FAILURE_GROUPS,
        )

    def action_view(self, request: HttpRequest) -> HttpResponse:
        return self._act(request, request.POST)

    def confirm_view(self, request: HttpRequest) -> HttpResponse:
        """Ask about the action that the URL describes, and take the answer."""
        return self._act(request, request.GET)

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (task := _find_task(object_id)) is None:
            return self._not_found(request, object_id)
        context = task_detail.get_context(request, task)
        return self.render(request, "task.html", title=str(task), **context)

    def correct_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """Let the user edit the arguments of a failed or cancelled task, then retry it."""
        require_permissions(request, "retry_task", "change_task")
        if (task := _find_task(object_id)) is None:
            return self._not_found(request, object_id)
        redirect = HttpResponseRedirect(self.url("task_change", task.pk))
        stale_message = _("Nothing was changed: the task has moved on since you loaded the page.")
        # The form posts this back, which shows whether the task has run again meanwhile.
        version = codec.fingerprint([task.pk, task.attempts, str(task.finished_at)])
        data = request.POST if request.method == "POST" else None
        is_stale = data is not None and data.get("version") != version
        if is_stale or task.status not in RETRYABLE:
            # Back, after a correction, is a GET. That asked for no change.
            if data is not None:
                messages.warning(request, stale_message)
            return redirect
        try:
            form = ArgumentsForm(task, data)
        except Undecodable as error:
            messages.error(request, str(error))
            return redirect
        dependants = actions.dependants_to_retry([task.pk])
        if not form.is_valid():
            last = next(iter(redaction.last_errors(task, 1)), None)
            context: Context = {"task": task, "error": last, "form": form, "version": version}
            context["dependants"] = len(dependants)
            return self.render(request, "correct.html", title=_("Correct the arguments"), **context)
        if actions.retry_with(task.pk, **form.cleaned_data):
            if "with_dependants" in request.POST:
                actions.retry(Task.objects.filter(pk__in=among(dependants)), by=str(request.user))
            names = ", ".join(str(form.fields[name].label) for name in form.changed_data)
            message = f"Corrected {names} and retried." if names else "Retried."
            self.log(request, {str(task.pk): str(task)}, message)
            messages.success(request, _("Saved the arguments and retried the task."))
        else:
            messages.warning(request, stale_message)
        return redirect

    def send_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """Let the user send a value to a task's `wait_for()`."""
        require_permissions(request, "wake_task")
        if (task := _find_task(object_id)) is None:
            return self._not_found(request, object_id)
        initial = {"name": task.wait} if task.waiting_for == WaitingFor.VALUE else {}
        form = SendForm(request.POST if request.method == "POST" else None, initial=initial)
        if not form.is_valid():
            return self.render(request, "send.html", title=_("Send a value"), task=task, form=form)
        name = form.cleaned_data["name"]
        if waits.send(Task.objects.filter(pk=task.pk), **form.cleaned_data):
            self.log(request, {str(task.pk): str(task)}, f"Sent “{name}”.")
            messages.success(request, _("Sent “%s”.") % name)
        else:
            messages.warning(request, _("Nothing was sent: the task has ended."))
        return HttpResponseRedirect(self.url("task_change", task.pk))

    def _act(self, request: HttpRequest, form: QueryDict) -> HttpResponse:
        try:
            action, selection = ACTIONS[form.get("action", "")], Selection.from_form(form)
        except (KeyError, ValueError):
            messages.error(request, _("The form could not be read. Reload the page and try again."))
            return HttpResponseRedirect(self.next_url(request))
        require_permissions(request, action.permission)
        view = ActionView(self, request, action, selection)
        return view.post() if request.method == "POST" else view.ask()

    def _not_found(self, request: HttpRequest, object_id: str) -> HttpResponse:
        # The page's script is asking, and nobody would see a message.
        if "X-Bgtasks-Refresh" in request.headers:
            raise Http404
        text = _("There is no task “%s”. It may have been pruned or deleted.")
        messages.warning(request, text % object_id[:40])
        return HttpResponseRedirect(self.url("task_changelist"))


def _find_task(object_id: str) -> Task | None:
    try:
        task: Task = Task.objects.get(pk=filters.row_id(object_id, "id"))
    except (ValueError, Task.DoesNotExist):
        return None
    return task
