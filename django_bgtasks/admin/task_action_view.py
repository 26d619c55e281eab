"""Handles a click on Retry, Run now, Cancel or Delete."""

from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlencode

from django.contrib import messages
from django.db.models import ProtectedError, QuerySet, RestrictedError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_bgtasks.admin.base import BaseAdmin
from django_bgtasks.admin.task_actions import DELETE, RETRY, Action, Selection
from django_bgtasks.db.sql import among
from django_bgtasks.models import Task
from django_bgtasks.presentation import formatting
from django_bgtasks.status import Status
from django_bgtasks.store import actions

# The limit keeps a request down to seconds.
MAX_TASKS_PER_CLICK = 200_000
_MAX_LISTED = 10
_FORM_FIELDS = ("action", "as_of", "all", "filters", "task")


@dataclass
class ActionView:
    """Applies one action to the selected tasks, logs it and tells the user what happened."""

    admin: BaseAdmin
    request: HttpRequest
    action: Action
    selection: Selection

    @property
    def tasks(self) -> QuerySet[Task]:
        return self.selection.eligible_for(self.action)[:MAX_TASKS_PER_CLICK]

    def post(self) -> HttpResponse:
        """Apply the action, or redirect to the question. A page from a POST would break Back."""
        posted, ticked_ids = self.request.POST, self.selection.ticked_ids
        next_url = self.admin.next_url(self.request)
        if ticked_ids == []:
            messages.warning(self.request, _("Tick at least one task first."))
        elif "confirmed" not in posted and self._needs_confirmation():
            fields = {name: posted.getlist(name) for name in _FORM_FIELDS}
            query = urlencode(fields | {"next": [next_url]}, doseq=True)
            next_url = f"{self.admin.url('task_confirm')}?{query}"
        elif ticked_ids is None:
            self._apply_to_all()
        else:
            self._apply_to_ticked(ticked_ids)
            came_from_task = next_url == self.admin.url("task_change", ticked_ids[0])
            if came_from_task and not Task.objects.filter(pk=ticked_ids[0]).exists():
                next_url = self.admin.url("task_changelist")
        return HttpResponseRedirect(next_url)

    def ask(self) -> HttpResponse:
        """Show how many tasks the action would change, and how many of their dependants."""
        ids = list(self.tasks.values_list("pk", flat=True))
        dependants = self.action.dependants(ids)
        title = ngettext("%(action)s: %(count)s task?", "%(action)s: %(count)s tasks?", len(ids))
        return self.admin.render(
            self.request,
            "confirm.html",
            title=title % {"action": self.action.label, "count": formatting.number(len(ids))},
            action=self.action,
            filters=self.selection.filters,
            selected=_sample(ids),
            dependants=_sample(dependants),
            next_url=self.admin.next_url(self.request),
        )

    def _needs_confirmation(self) -> bool:
        if self.action is DELETE or self.selection.ticked_ids is None:
            return self.tasks.exists()
        return bool(self.action.dependants(list(self.tasks.values_list("pk", flat=True))))

    def _apply_to_all(self) -> None:
        # The admin's log gets one entry for them all, so each task records who it was.
        count = self._apply(by=str(self.request.user))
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

    def _apply_to_ticked(self, ticked_ids: list[int]) -> None:
        eligible = list(self.tasks.only("name", "title", "status"))
        if self._apply(by=None):
            names = {str(task.pk): str(task) for task in eligible}
            self.admin.log(self.request, names, f"{self.action.log_message}.", self.action.log_flag)
            if any(task.status == Status.RUNNING for task in eligible):
                text = _("A running task shows as cancelled once it has stopped.")
                messages.info(self.request, text)
        if skipped := set(ticked_ids) - {task.pk for task in eligible}:
            messages.warning(self.request, _describe_skipped(skipped))

    def _apply(self, by: str | None) -> int:
        dependants = []
        if self.action is not RETRY or self.request.POST.get("confirmed") == "with dependants":
            dependants = self.action.dependants(list(self.tasks.values_list("pk", flat=True)))
        # Counted by the batch, as the batches before an error stay committed.
        batch_sizes: list[int] = []
        try:
            self.action.apply(self.tasks, batch_sizes.append, by)
        except (ProtectedError, RestrictedError) as error:
            model_name = next(iter(error.args[1]))._meta.verbose_name
            text = _("Deleting stopped at a task that a “%s” refers to.")
            messages.error(self.request, text % model_name)
            dependants = []
        if count := sum(batch_sizes):
            sentences = [self.action.success_message % _counted(count)]
            if dependants:
                if self.action is RETRY:
                    actions.retry(_rows(dependants), by=str(self.request.user))
                sentences.append(self.action.dependants_message % _counted(len(dependants)))
            messages.success(self.request, " ".join(sentences))
        return count


def _counted(count: int) -> dict[str, object]:
    return {"n": count, "count": formatting.number(count)}


def _rows(ids: list[int]) -> QuerySet[Task]:
    return Task.objects.filter(pk__in=among(ids))


def _sample(ids: list[int]) -> dict[str, object]:
    """Return a few of the tasks to show, with the number of all and of the rest."""
    tasks = _rows(ids[:_MAX_LISTED]).only("name", "title", "status").order_by("pk")
    return {"tasks": tasks, "count": len(ids), "unlisted": max(0, len(ids) - _MAX_LISTED)}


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
