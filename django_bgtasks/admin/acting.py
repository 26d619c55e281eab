"""Carrying out an action: confirm it if it is grave, log it, and say what happened."""

from collections import Counter

from django.contrib import messages
from django.db.models import ProtectedError, QuerySet, RestrictedError
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_bgtasks.admin import actions
from django_bgtasks.admin.actions import ACTIONS, Action, Target
from django_bgtasks.admin.base import PageAdmin
from django_bgtasks.models import Task
from django_bgtasks.presentation import formatting
from django_bgtasks.status import Status

_LISTED = 10
_REPEATED = ("action", "as_of", "next", "all", "filters", "task")


def respond(admin: PageAdmin, request: HttpRequest) -> HttpResponse:
    access = admin.access(request)
    back = admin.go_back(request, access.url("task_changelist"))
    try:
        action, target = ACTIONS[request.POST["action"]], Target.read(request.POST)
    except (KeyError, ValueError):
        messages.error(request, _("That form could not be read. Reload the page and try again."))
        return back
    access.require(action.permission)
    is_grave = action.name == "delete" or (target.ids is None and action.warning)
    if target.ids == []:
        messages.warning(request, _("Tick at least one task first."))
    elif is_grave and "confirmed" not in request.POST and target.open_to(action).exists():
        return _ask(admin, request, action, target, back["Location"])
    elif target.ids is None:
        _apply_to_all(admin, request, action, target)
    else:
        _apply_to_ticked(admin, request, action, target.open_to(action), target.ids)
        if len(target.ids) == 1 and not Task.objects.filter(pk=target.ids[0]).exists():
            if back["Location"] == access.url("task_change", target.ids[0]):
                back["Location"] = access.url("task_changelist")
    return back


def _ask(
    admin: PageAdmin, request: HttpRequest, action: Action, target: Target, back: str
) -> HttpResponse:
    tasks = target.open_to(action)
    count = tasks[: actions.MOST_AT_ONCE].count()
    question = ngettext("%(action)s: %(count)s task?", "%(action)s: %(count)s tasks?", count)
    return admin.render(
        request,
        "confirm",
        title=question % {"action": action.label, "count": formatting.number(count)},
        action=action,
        filters=target.filters,
        tasks=list(tasks.only("name", "title", "status")[:_LISTED]),
        unlisted=max(0, count - _LISTED),
        fields=[(name, value) for name in _REPEATED for value in request.POST.getlist(name)],
        back=back,
    )


def _apply_to_all(admin: PageAdmin, request: HttpRequest, action: Action, target: Target) -> None:
    count = _apply(request, action, target.open_to(action)[: actions.MOST_AT_ONCE])
    if count:
        subject = f"{count:,} of {target.describe() or 'all tasks'}"
        admin.log(request, [("", subject)], f"{action.past} {subject}.", action.log_flag)
    if count == actions.MOST_AT_ONCE:
        messages.warning(request, _("That is the most for one click. Repeat it for the rest."))
    elif count == 0:
        messages.warning(request, _("Nothing was changed: no such task is left."))


def _apply_to_ticked(
    admin: PageAdmin, request: HttpRequest, action: Action, tasks: QuerySet[Task], ids: list[int]
) -> None:
    chosen = list(tasks.only("name", "title", "status"))
    if _apply(request, action, tasks):
        subjects = [(task.pk, str(task)) for task in chosen]
        admin.log(request, subjects, f"{action.past}.", action.log_flag)
        if any(task.status == Status.RUNNING for task in chosen):
            messages.info(request, _("A running task shows as cancelled once it has stopped."))
    if left := set(ids) - {task.pk for task in chosen}:
        messages.warning(request, _explain(left))


def _apply(request: HttpRequest, action: Action, tasks: QuerySet[Task]) -> int:
    batches: list[int] = []
    try:
        action.apply(tasks, batches.append)
    except (ProtectedError, RestrictedError) as error:
        kind = next(iter(error.args[1]))._meta.verbose_name
        messages.error(request, _("Deleting stopped at a task that a “%s” refers to.") % kind)
    if count := sum(batches):
        messages.success(request, action.report % {"n": count, "count": formatting.number(count)})
    return count


def _explain(ids: set[int]) -> str:
    """Say how the tasks stand that an action passed over."""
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
