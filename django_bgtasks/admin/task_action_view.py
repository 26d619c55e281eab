"""Handles a click on Retry, Run now, Cancel or Delete."""

from collections import Counter
from dataclasses import dataclass

from django.contrib import messages
from django.db.models import ProtectedError, QuerySet, RestrictedError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_bgtasks.admin.base import BaseAdmin
from django_bgtasks.admin.task_actions import DELETE, Action, Selection
from django_bgtasks.models import Task
from django_bgtasks.presentation import formatting
from django_bgtasks.status import Status

# The limit keeps a request down to seconds.
MAX_TASKS_PER_CLICK = 200_000
_MAX_LISTED = 10
_FORM_FIELDS = ("action", "as_of", "next", "all", "filters", "task")


@dataclass
class ActionView:
    """Applies one action to the selected tasks, logs it and tells the user what happened."""

    admin: BaseAdmin
    request: HttpRequest
    action: Action
    selection: Selection

    def get_response(self) -> HttpResponse:
        tasks, ticked_ids = self.selection.eligible_for(self.action), self.selection.ticked_ids
        next_url = self.admin.next_url(self.request)
        if ticked_ids == []:
            messages.warning(self.request, _("Tick at least one task first."))
        elif self._needs_confirmation() and tasks.exists():
            return self._confirmation_page(tasks, next_url)
        elif ticked_ids is None:
            self._apply_to_all(tasks)
        else:
            self._apply_to_ticked(tasks, ticked_ids)
            came_from_task = next_url == self.admin.url("task_change", ticked_ids[0])
            if came_from_task and not Task.objects.filter(pk=ticked_ids[0]).exists():
                next_url = self.admin.url("task_changelist")
        return HttpResponseRedirect(next_url)

    def _needs_confirmation(self) -> bool:
        if "confirmed" in self.request.POST or not self.action.warning:
            return False
        return self.action is DELETE or self.selection.ticked_ids is None

    def _confirmation_page(self, tasks: QuerySet[Task], next_url: str) -> HttpResponse:
        count, posted = tasks[:MAX_TASKS_PER_CLICK].count(), self.request.POST
        title = ngettext("%(action)s: %(count)s task?", "%(action)s: %(count)s tasks?", count)
        return self.admin.render(
            self.request,
            "confirm.html",
            title=title % {"action": self.action.label, "count": formatting.number(count)},
            action=self.action,
            filters=self.selection.filters,
            tasks=list(tasks.only("name", "title", "status")[:_MAX_LISTED]),
            unlisted=max(0, count - _MAX_LISTED),
            fields=[(name, value) for name in _FORM_FIELDS for value in posted.getlist(name)],
            next_url=next_url,
        )

    def _apply_to_all(self, tasks: QuerySet[Task]) -> None:
        count = self._apply(tasks[:MAX_TASKS_PER_CLICK])
        if not count:
            messages.warning(self.request, _("Nothing was changed: no such task is left."))
            return
        filters = ", ".join(f"{name}={value}" for name, value in self.selection.filters.items())
        group = f"{count:,} of {filters or 'all tasks'}"
        message = f"{self.action.log_message} {group}."
        self.admin.log(self.request, {"": group}, message, self.action.log_flag)
        if count == MAX_TASKS_PER_CLICK:
            text = _("One click changes at most %s tasks. Repeat it for the rest.")
            messages.warning(self.request, text % formatting.number(count))

    def _apply_to_ticked(self, tasks: QuerySet[Task], ticked_ids: list[int]) -> None:
        eligible = list(tasks.only("name", "title", "status"))
        if self._apply(tasks):
            names = {str(task.pk): str(task) for task in eligible}
            self.admin.log(self.request, names, f"{self.action.log_message}.", self.action.log_flag)
            if any(task.status == Status.RUNNING for task in eligible):
                text = _("A running task shows as cancelled once it has stopped.")
                messages.info(self.request, text)
        if skipped := set(ticked_ids) - {task.pk for task in eligible}:
            messages.warning(self.request, _describe_skipped(skipped))

    def _apply(self, tasks: QuerySet[Task]) -> int:
        # Counted by the batch, as the batches before an error stay committed.
        batch_sizes: list[int] = []
        try:
            self.action.apply(tasks, batch_sizes.append)
        except (ProtectedError, RestrictedError) as error:
            model_name = next(iter(error.args[1]))._meta.verbose_name
            text = _("Deleting stopped at a task that a “%s” refers to.")
            messages.error(self.request, text % model_name)
        if count := sum(batch_sizes):
            values = {"n": count, "count": formatting.number(count)}
            messages.success(self.request, self.action.success_message % values)
        return count


def _describe_skipped(ids: set[int]) -> str:
    """Return a message with the present status of the tasks that an action skipped."""
    rows = Task.objects.filter(pk__in=ids).values_list("status", "cancel_requested")
    states = Counter(
        _("stopping") if is_stopping else Status(status).label.lower()
        for status, is_stopping in rows
    )
    states += Counter({_("deleted"): len(ids) - states.total()})
    if len(ids) == 1:
        text = _("Task %(id)s was left alone: it is now %(state)s.")
        return text % {"id": min(ids), "state": next(iter(states))}
    listed = ", ".join(f"{count} {state}" for state, count in states.most_common())
    return _("%(count)s tasks were left alone: %(states)s.") % {"count": len(ids), "states": listed}
