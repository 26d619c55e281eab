"""Declares the actions that the admin offers on tasks, and reads which tasks a form selects."""

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, Self

from django.contrib.admin.models import CHANGE, DELETION
from django.db.models import Q, QuerySet
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from django_bgtasks import validators
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters
from django_bgtasks.scheduling import times
from django_bgtasks.status import CANCELLABLE, DELETABLE, RETRYABLE, Status, status_in
from django_bgtasks.store import actions
from django_bgtasks.store.reports import listing

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


class Action(NamedTuple):
    """A button that changes tasks, with its permission and its messages."""

    name: str
    label: "StrOrPromise"
    permission: str
    statuses: tuple[Status, ...]
    apply: Callable[[QuerySet[Task], actions.OnBatch], int]
    log_message: str
    # Takes the number of tasks as `n`, and formatted as `count`.
    success_message: "StrOrPromise"
    # If there is one, the user must confirm before the action is applied to all that match.
    warning: "StrOrPromise" = ""
    log_flag: int = CHANGE


RETRY = Action(
    name="retry",
    label=_("Retry"),
    permission="retry_task",
    statuses=RETRYABLE,
    apply=actions.retry,
    log_message="Retried",
    success_message=ngettext_lazy("Retried %(count)s task.", "Retried %(count)s tasks.", "n"),
)
RUN_NOW = Action(
    name="run_now",
    label=_("Run now"),
    permission="retry_task",
    statuses=(Status.SCHEDULED,),
    apply=actions.run_now,
    log_message="Made due",
    success_message=ngettext_lazy(
        "%(count)s task is due now.", "%(count)s tasks are due now.", "n"
    ),
    warning=_("They will run ahead of their scheduled time. Their limits still apply."),
)
CANCEL = Action(
    name="cancel",
    label=_("Cancel"),
    permission="cancel_task",
    statuses=CANCELLABLE,
    apply=actions.cancel,
    log_message="Cancelled",
    success_message=ngettext_lazy("Cancelled %(count)s task.", "Cancelled %(count)s tasks.", "n"),
    warning=_("Tasks that depend on them are cancelled too. Running tasks are asked to stop."),
)
DELETE = Action(
    name="delete",
    label=_("Delete"),
    permission="delete_task",
    statuses=DELETABLE,
    apply=actions.delete,
    log_message="Deleted",
    success_message=ngettext_lazy("Deleted %(count)s task.", "Deleted %(count)s tasks.", "n"),
    warning=_(
        "This permanently deletes their arguments, results and errors. "
        "Tasks that are still waiting for them are cancelled."
    ),
    log_flag=DELETION,
)
ACTIONS = {action.name: action for action in (RETRY, RUN_NOW, CANCEL, DELETE)}


def available_actions(request: HttpRequest, statuses: set[str]) -> list[Action]:
    """Return the actions that the user may apply to a task with one of `statuses`."""
    return [
        action
        for action in ACTIONS.values()
        if statuses.intersection(action.statuses)
        and request.user.has_perm(f"django_bgtasks.{action.permission}")
    ]


class Selection(NamedTuple):
    """The tasks that a posted form selects: those ticked, or all that match the list's filters.

    It leaves out any task that was created, ended or was retried after the page was loaded, as
    the user decided without knowing that.
    """

    tasks: QuerySet[Task]
    # None if the form selects all that match.
    ticked_ids: list[int] | None
    filters: dict[str, str]

    @classmethod
    def from_post(cls, data: QueryDict) -> Self:
        """Read the form, or raise `ValueError` if it is malformed."""
        loaded_at = validators.moment(times.instant(data.get("as_of"), "as_of"), "as_of")
        assert isinstance(loaded_at, datetime)
        had_ended, is_unfinished = Q(finished_at__lte=loaded_at), Q(finished_at=None)
        if "all" in data:
            query = QueryDict(data.get("filters", "")).dict()
            tasks = listing.matching(filters.read(query, "The list"))
            unchanged = (had_ended | is_unfinished) & Q(created_at__lte=loaded_at)
            return cls(tasks.filter(unchanged), None, query)
        ended: list[int] = []
        unfinished: list[int] = []
        # Each value is "7", or "7:ended" if the page showed the task as ended.
        for value in data.getlist("task"):
            task_id, _colon, suffix = value.partition(":")
            (ended if suffix else unfinished).append(filters.row_id(task_id, "A task's id"))
        unchanged = (Q(pk__in=ended) & had_ended) | (Q(pk__in=unfinished) & is_unfinished)
        return cls(Task.objects.filter(unchanged), sorted({*ended, *unfinished}), {})

    def eligible_for(self, action: Action) -> QuerySet[Task]:
        return self.tasks.filter(status_in(*action.statuses), cancel_requested=False)
