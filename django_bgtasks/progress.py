"""Serves a task's progress to the site's own users, at a signed URL that expires."""

from datetime import timedelta
from typing import TYPE_CHECKING

from django.core import signing
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, JsonResponse
from django.urls import NoReverseMatch, reverse
from django.utils.translation import gettext_lazy as _
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from django_bgtasks import validators
from django_bgtasks.models import Task
from django_bgtasks.status import Status, WaitingFor
from django_bgtasks.store.reports.failed_parents import waits_for_failed_task

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

DEFAULT_EXPIRY = timedelta(hours=12)
_SALT = "django_bgtasks.progress"
_LABELS = {
    Status.RUNNING: _("In progress"),
    Status.SUCCEEDED: _("Done"),
    Status.FAILED: _("Failed"),
    Status.CANCELLED: _("Cancelled"),
}


def progress_url(task: Task, expires: float | timedelta = DEFAULT_EXPIRY) -> str:
    """Return a path at which anyone who has it can read the task's status and progress."""
    if not isinstance(task, Task):
        raise TypeError(f"Progress is shown for a Task, as enqueue() returns, not {task!r:.100}.")
    token = signing.dumps([task.pk, validators.positive_seconds(expires, "expires")], salt=_SALT)
    try:
        return reverse("bgtasks:progress", args=[token])
    except NoReverseMatch:
        raise ImproperlyConfigured(
            'A progress bar needs path("bgtasks/", include("django_bgtasks.urls")) in the URLconf.'
        ) from None


def progress_data(task: Task) -> dict[str, object]:
    """Return the status and progress, which is all that the URL reveals."""
    progress = task.progress if task.attempts else None
    percent = progress.percent if progress else None
    return {
        "status": task.status,
        "label": str(_label(task)),
        "ended": task.has_ended,
        "done": progress.done if progress else None,
        "total": progress.total if progress else None,
        "percent": 100.0 if task.status == Status.SUCCEEDED else percent,
        "message": progress.message if progress else "",
    }


def _label(task: Task) -> "StrOrPromise":
    if task.waiting_for == WaitingFor.TASKS and waits_for_failed_task(task.pk):
        return _("Held up: an earlier step failed")
    return _LABELS.get(Status(task.status), _("Waiting"))


@require_safe
@never_cache
def progress_view(request: HttpRequest, token: str) -> JsonResponse:
    """Return the progress of the task that `token` was signed for, as JSON."""
    try:
        # The token holds its own lifetime, so it must be read before that can be checked.
        task_id, max_age = signing.loads(token, salt=_SALT)
        signing.loads(token, salt=_SALT, max_age=max_age)
    except signing.SignatureExpired:
        return JsonResponse({"error": "expired"}, status=410)
    except signing.BadSignature:
        return JsonResponse({"error": "not_found"}, status=404)
    fields = ("status", "waiting_for", "attempts", "progress_row")
    tasks = Task.objects.select_related("progress_row").only(*fields)
    if (task := tasks.filter(pk=task_id).first()) is None:
        return JsonResponse({"error": "not_found"}, status=404)
    return JsonResponse(progress_data(task))


# For LoginRequiredMiddleware: the signature is the credential. Django's decorator for this would
# make the auth app a requirement.
progress_view.login_required = False  # type: ignore[attr-defined]
