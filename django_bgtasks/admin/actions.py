"""What an operator can do to tasks, and to which ones a posted form applies it."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple, Self

from django.contrib.admin.models import CHANGE, DELETION
from django.db.models import Q, QuerySet
from django.http import QueryDict
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from django_bgtasks import options
from django_bgtasks.admin.access import Access
from django_bgtasks.models import Task
from django_bgtasks.presentation import filters
from django_bgtasks.scheduling import times
from django_bgtasks.status import Status, status_in
from django_bgtasks.store import actions
from django_bgtasks.store.reports import listing

# One click changes no more than this, so that the request ends in seconds.
MOST_AT_ONCE = 200_000


class Action(NamedTuple):
    name: str
    label: Any
    permission: str
    statuses: tuple[Status, ...]
    apply: Callable[[QuerySet[Task], actions.OnBatch], int]
    # For the admin's log.
    past: str
    # Takes the number as `n`, and its text as `count`.
    report: Any
    # Shown for confirmation before it is applied to all that match.
    warning: Any = None
    log_flag: int = CHANGE


ACTIONS = {
    action.name: action
    for action in [
        Action(
            "retry",
            _("Retry"),
            "retry_task",
            actions.RETRYABLE,
            actions.retry,
            "Retried",
            ngettext_lazy("Retried %(count)s task.", "Retried %(count)s tasks.", "n"),
        ),
        Action(
            "run_now",
            _("Run now"),
            "retry_task",
            (Status.SCHEDULED,),
            actions.run_now,
            "Made due",
            ngettext_lazy("%(count)s task is due now.", "%(count)s tasks are due now.", "n"),
            _("They will stop waiting for their time. Limits still hold."),
        ),
        Action(
            "cancel",
            _("Cancel"),
            "cancel_task",
            actions.CANCELLABLE,
            actions.cancel,
            "Cancelled",
            ngettext_lazy("Cancelled %(count)s task.", "Cancelled %(count)s tasks.", "n"),
            _("Tasks that depend on them are cancelled too. Running ones are asked to stop."),
        ),
        Action(
            "delete",
            _("Delete"),
            "delete_task",
            actions.DELETABLE,
            actions.delete,
            "Deleted",
            ngettext_lazy("Deleted %(count)s task.", "Deleted %(count)s tasks.", "n"),
            _(
                "Arguments, results and errors go for good, and tasks that still wait for "
                "these are cancelled."
            ),
            DELETION,
        ),
    ]
}


def offered(access: Access, statuses: set[str]) -> list[Action]:
    return [
        action
        for action in ACTIONS.values()
        if access.may[action.permission] and statuses.intersection(action.statuses)
    ]


def token(task: Task) -> str:
    """Name a task in a form, together with whether the page shows it as ended."""
    return f"{task.pk}:ended" if task.has_ended else str(task.pk)


class Target(NamedTuple):
    """The tasks that a form means: those ticked, or all that match a list's filters.

    A task that has ended or been retried since the page was made is left alone: the operator
    decided without knowing that.
    """

    tasks: QuerySet[Task]
    # None for all that match.
    ids: list[int] | None
    filters: dict[str, str]

    @classmethod
    def read(cls, data: QueryDict) -> Self:
        """Raise `ValueError` if the form is not one of ours."""
        as_of = options.moment(times.instant(data.get("as_of"), "as_of"), "as_of")
        assert isinstance(as_of, datetime)
        was_ended, is_open = Q(finished_at__lte=as_of), Q(finished_at=None)
        if "all" in data:
            given = QueryDict(data.get("filters", "")).dict()
            tasks = listing.matching(filters.read(given, "The list"))
            return cls(tasks.filter(was_ended | is_open, created_at__lte=as_of), None, given)
        ended: list[int] = []
        unended: list[int] = []
        for text in data.getlist("task"):
            number, _colon, mark = text.partition(":")
            (ended if mark else unended).append(filters.row_id(number, "A task's id"))
        unchanged = (Q(pk__in=ended) & was_ended) | (Q(pk__in=unended) & is_open)
        return cls(Task.objects.filter(unchanged), sorted({*ended, *unended}), {})

    def open_to(self, action: Action) -> QuerySet[Task]:
        return self.tasks.filter(status_in(*action.statuses), cancel_requested=False)

    def describe(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.filters.items())
