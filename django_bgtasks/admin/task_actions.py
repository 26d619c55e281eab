"""Declares the actions that the admin offers on tasks, and reads which tasks a form selects."""

from collections.abc import Callable, Iterable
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
from django_bgtasks.status import CANCELLABLE, DELETABLE, RETRYABLE, Status, WaitingFor, status_in
from django_bgtasks.store import actions, waits
from django_bgtasks.store.reports import listing

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


class Action(NamedTuple):
    """Describes a button that changes tasks, with its permission and its messages."""

    name: str
    label: "StrOrPromise"
    permission: str
    statuses: tuple[Status, ...]
    apply: Callable[[QuerySet[Task], actions.OnBatch, str | None], int]
    log_message: str
    # Takes the number of tasks as `n`, and formatted as `count`.
    success_message: "StrOrPromise"
    # What the page that asks for confirmation says.
    warning: "StrOrPromise"
    # Finds the other tasks that go with those of some ids. If there are any, the user is asked.
    dependants: Callable[[list[int]], list[int]] = lambda ids: []
    dependants_message: "StrOrPromise" = ""
    log_flag: int = CHANGE

    @property
    def runs_tasks(self) -> bool:
        return self.permission in ("retry_task", "wake_task")


_CANCELS_DEPENDANTS = ngettext_lazy(
    "That also cancels %(count)s dependant task.",
    "That also cancels %(count)s dependant tasks.",
    "n",
)
RETRY = Action(
    name="retry",
    label=_("Retry"),
    permission="retry_task",
    statuses=RETRYABLE,
    apply=actions.retry,
    log_message="Retried",
    success_message=ngettext_lazy("Retried %(count)s task.", "Retried %(count)s tasks.", "n"),
    warning=_("They will run again, with all their retries. Their limits still apply."),
    dependants=actions.dependants_to_retry,
    dependants_message=ngettext_lazy(
        "Brought back %(count)s dependant task.", "Brought back %(count)s dependant tasks.", "n"
    ),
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
WAKE = Action(
    name="wake",
    label=_("End the sleep"),
    permission="wake_task",
    statuses=(Status.WAITING,),
    apply=waits.end_sleeps,
    log_message="Woken",
    success_message=ngettext_lazy("Woke %(count)s task.", "Woke %(count)s tasks.", "n"),
    warning=_("They will go on as if their sleep had run its time. Their limits still apply."),
)
CANCEL = Action(
    name="cancel",
    label=_("Cancel"),
    permission="cancel_task",
    statuses=CANCELLABLE,
    apply=actions.cancel,
    log_message="Cancelled",
    success_message=ngettext_lazy("Cancelled %(count)s task.", "Cancelled %(count)s tasks.", "n"),
    warning=_("They will not run unless they are retried. Running tasks are asked to stop."),
    dependants=actions.dependants_to_cancel,
    dependants_message=_CANCELS_DEPENDANTS,
)
DELETE = Action(
    name="delete",
    label=_("Delete"),
    permission="delete_task",
    statuses=DELETABLE,
    apply=lambda tasks, on_batch, by: actions.delete(tasks, on_batch),
    log_message="Deleted",
    success_message=ngettext_lazy("Deleted %(count)s task.", "Deleted %(count)s tasks.", "n"),
    warning=_("This permanently deletes their arguments, results and errors."),
    dependants=actions.dependants_to_cancel,
    dependants_message=_CANCELS_DEPENDANTS,
    log_flag=DELETION,
)
ACTIONS = {action.name: action for action in (RETRY, RUN_NOW, WAKE, CANCEL, DELETE)}


def available_actions(
    request: HttpRequest, statuses: set[str], shown: Iterable[Task]
) -> list[Action]:
    """Return the actions that the user may apply to a task with one of `statuses`."""
    is_any_asleep = any(task.waiting_for == WaitingFor.SLEEP for task in shown)
    return [
        action
        for action in ACTIONS.values()
        if statuses.intersection(action.statuses)
        and (action is not WAKE or is_any_asleep)
        and request.user.has_perm(f"django_bgtasks.{action.permission}")
    ]


class Selection(NamedTuple):
    """Holds the tasks that a form selects: those ticked, or all that match the list's filters.

    It leaves out any task that was created, ended or was retried after the page was loaded, as
    the user decided without knowing that.
    """

    tasks: QuerySet[Task]
    # None if the form selects all that match.
    ticked_ids: list[int] | None
    filters: dict[str, str]
    loaded_at: datetime

    @classmethod
    def from_form(cls, data: QueryDict) -> Self:
        """Read the form, or raise `ValueError` if it is malformed."""
        loaded_at = validators.moment(times.instant(data.get("as_of"), "as_of"), "as_of")
        assert isinstance(loaded_at, datetime)
        had_ended, is_unfinished = Q(finished_at__lte=loaded_at), Q(finished_at=None)
        if "all" in data:
            query = QueryDict(data.get("filters", "")).dict()
            tasks = listing.matching(filters.read(query, "The list"))
            unchanged = (had_ended | is_unfinished) & Q(created_at__lte=loaded_at)
            return cls(tasks.filter(unchanged), None, query, loaded_at)
        ended: list[int] = []
        unfinished: list[int] = []
        # Each value is "7", or "7:ended" if the page showed the task as ended.
        for value in data.getlist("task"):
            task_id, _colon, suffix = value.partition(":")
            (ended if suffix else unfinished).append(filters.row_id(task_id, "A task's id"))
        unchanged = (Q(pk__in=ended) & had_ended) | (Q(pk__in=unfinished) & is_unfinished)
        return cls(Task.objects.filter(unchanged), sorted({*ended, *unfinished}), {}, loaded_at)

    def eligible_for(self, action: Action) -> QuerySet[Task]:
        tasks = self.tasks.filter(status_in(*action.statuses), cancel_requested=False)
        if action is WAKE:
            # A task that has run since is in a sleep that the user has not seen.
            return tasks.filter(waiting_for=WaitingFor.SLEEP, started_at__lte=self.loaded_at)
        return tasks
